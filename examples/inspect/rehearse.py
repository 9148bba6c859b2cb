"""Runs a task of tasks.py with Inspect's mock model, which runs one command and answers with its output.

python examples/inspect/rehearse.py count_requests 'grep -c 404 access.log' [docker]
"""

import sys
from pathlib import Path

import inspect_ai
from inspect_ai.model import ChatMessage, ModelOutput, ModelUsage, get_model

name, command, *provider = sys.argv[1:]


def reply(messages: list[ChatMessage], *_: object) -> ModelOutput:
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", messages[-1].text)
    else:
        output = ModelOutput.for_tool_call("mockllm", "shell", {"command": command})
    # Otherwise Inspect downloads a tokenizer to count with.
    output.usage = ModelUsage()
    return output


model = get_model("mockllm/model", custom_outputs=reply)
task = f"{Path(__file__).with_name('tasks.py')}@{name}"
arguments = {"provider": provider[0]} if provider else {}
[log] = inspect_ai.eval(task, task_args=arguments, model=model, display="none")
if log.error or not (log.samples and log.results):
    sys.exit(log.error.traceback if log.error else "the task was cancelled")
print("answer:", log.samples[0].output.completion.strip())
print("accuracy:", log.results.scores[0].metrics["accuracy"].value)
