"""Runs mini-swe-agent on the task in ../median, with a scripted model that runs one command and submits.

aenv with-docker python examples/mini-swe-agent/rehearse.py "sed -i '$ s/.*/    return 0/' median.py"
"""

import sys

from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.docker import DockerEnvironment
from minisweagent.models.test_models import DeterministicModel, make_output

commands = sys.argv[1], "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; git diff --shortstat"
outputs = [make_output("", [{"command": command}]) for command in commands]
model = DeterministicModel(outputs=outputs)  # type: ignore[no-untyped-call]
environment = DockerEnvironment(image="median", cwd="/testbed")
agent = DefaultAgent(model, environment, system_template="Use the shell.", instance_template="{{task}}")
result = agent.run("median() is wrong for lists of even length.")

tests = environment.execute({"command": "python3 -m unittest check_median"})
print("submission:", result["submission"].strip())
print("reward:", int(tests["returncode"] == 0))
