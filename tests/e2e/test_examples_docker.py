"""Five frameworks as published, with their Docker back ends, before a real engine and before aenv.

Each scores a right solution and a wrong one. `make examples` installs them.
"""

import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from like_docker.judge import Judge

pytestmark = [pytest.mark.slow, pytest.mark.vmm_neutral, pytest.mark.timeout(3600)]

EXAMPLES = Path(__file__).parents[2] / "examples"
RIGHT = "sed -i '$ s|.*|    return (ordered[middle] + ordered[~middle]) / 2|' median.py"
WRONG = "sed -i '$ s|.*|    return 0|' median.py"
# There is no route out, so the tests' own image stands in for those of Docker Hub.
STAND_IN = """
FROM tasks
COPY . /opt/swe-rex
RUN printf '#!/bin/sh\\nPYTHONPATH=/opt/swe-rex exec python3 -m swerex "$@"' >/bin/swerex-remote
RUN chmod +x /bin/swerex-remote
"""


@pytest.fixture(scope="module")
def judge(target):
    if (reason := target / "frameworks/missing").exists():
        pytest.skip(reason.read_text().strip())
    with Judge(target) as judge:
        judge.start()
        yield judge


@pytest.fixture(params=["docker", "aenv"])
def execute(request, judge, server, docker, target, tmp_path):
    engine = judge.engine if request.param == "docker" else docker
    if engine.call("GET", "/images/median/json").status == 404:
        engine.cli("load", "--input", target / "tasks.tar")
        engine.cli("tag", "tasks", "ubuntu:24.04")
        engine.cli("build", "--tag=python:3.11", "--file=-", target / "frameworks/swe-rex", input=STAND_IN)
        engine.cli("build", "--tag=median", EXAMPLES / "median")

    def execute(program, *arguments, **variables):
        env = (
            engine.env
            | variables
            | {
                "HARBOR_TELEMETRY": "0",
                "HF_HUB_OFFLINE": "1",
                "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            }
        )
        wrapper = judge.enter_network
        if engine is docker:
            wrapper = [server.program, "with-docker"]
            env |= {"AENV_URL": server.url, "AENV_API_KEY": server.key, "DOCKER_HOST": "unix:///missing"}
        command = [*wrapper, target / "frameworks/python/bin" / program, *arguments]
        # A cleanup that runs in the background would keep a pipe open.
        with tempfile.TemporaryFile("w+") as output:
            status = subprocess.run(command, cwd=tmp_path, env=env, stdout=output, stderr=output).returncode
            output.seek(0)
            assert status == 0, output.read()
            if engine is docker:
                assert engine.cli("ps", "--quiet") == "", "it has cleaned up"
            return output.read()

    return execute


def test_swe_bench(execute, tmp_path):
    def evaluate(predictions, run):
        dataset = EXAMPLES / "swe-bench/dataset.json"
        execute(
            "python", "-m", "swebench.harness.run_evaluation", "-d", dataset, "-p", predictions, "-id", run
        )
        [report] = [json.loads(path.read_text()) for path in tmp_path.glob(f"*.{run}.json")]
        return [report[f"{outcome}_instances"] for outcome in ("resolved", "unresolved", "error")]

    assert evaluate("gold", "right") == [1, 0, 0]
    assert evaluate(EXAMPLES / "swe-bench/wrong.json", "wrong") == [0, 1, 0]


@pytest.mark.parametrize("framework", ["mini-swe-agent", "swe-rex"])
def test_a_scripted_agent(execute, framework):
    for command, reward in (RIGHT, "1"), (WRONG, "0"):
        printed = execute("python", EXAMPLES / framework / "rehearse.py", command)
        assert re.findall("^reward: (.*)", printed, re.MULTILINE) == [reward], printed


def test_harbor(execute, tmp_path):
    def trial(task, job):
        execute("harbor", "run", "--path", task, "--agent", "oracle", "--job-name", job)
        [directory] = (tmp_path / "jobs" / job).glob("sum-orders*")
        result = json.loads((directory / "result.json").read_text())
        assert not result["exception_info"], result["exception_info"]["exception_traceback"]
        return (directory / "verifier/test-stdout.txt").read_text(), result["verifier_result"]["rewards"]

    task = EXAMPLES / "harbor/sum-orders"
    assert trial(task, "right") == ("totals: 42 100\n", {"reward": 1})

    wrong = shutil.copytree(task, tmp_path / task.name)
    (wrong / "solution/solve.sh").write_text("#!/bin/bash\nsed -i '2c echo 42' /app/bin/total\n")
    assert trial(wrong, "wrong") == ("totals: 42 42\n", {"reward": 0})


def test_inspect(execute, target, tmp_path):
    # Inspect checks Compose's version, which conda-forge's build does not tell.
    if not (compose := target / "dockerd/usr/libexec/docker/cli-plugins/docker-compose").exists():
        pytest.skip("`make examples` has not installed Debian's Compose")
    (plugins := tmp_path / "inspect/cli-plugins").mkdir(parents=True)
    (plugins / compose.name).symlink_to(compose)

    def rehearse(command):
        script = EXAMPLES / "inspect/rehearse.py"
        return execute(
            "python", script, "count_requests", command, "docker", DOCKER_CONFIG=str(plugins.parent)
        )

    assert rehearse("grep -c 404 access.log").endswith("answer: 2\naccuracy: 1.0\n")
    assert rehearse("grep -c 200 access.log").endswith("answer: 3\naccuracy: 0.0\n")
