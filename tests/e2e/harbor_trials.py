"""Runs Harbor's oracle on the tasks in examples/."""

import json
import shutil
from pathlib import Path

TASKS = Path(__file__).parents[2] / "examples/harbor"


def trial(execute, work, name, *flags, solution=None, settings=""):
    """Returns what the verifier printed, and the reward. `solution` replaces the task's own."""
    job = f"job{len(list(work.glob('job*/*')))}"
    task = shutil.copytree(TASKS / name, work / "tasks" / job / name)
    if solution:
        (task / "solution/solve.sh").write_text(f"#!/bin/bash\n{solution}\n")
    with (task / "task.toml").open("a") as file:
        file.write(settings)
    execute("harbor", "run", "--path", task, "--agent", "oracle", "--job-name", job, *flags)
    [directory] = (work / "jobs" / job).glob(f"{name}*")
    result = json.loads((directory / "result.json").read_text())
    assert not result["exception_info"], result["exception_info"]["exception_traceback"]
    return (directory / "verifier/test-stdout.txt").read_text(), result["verifier_result"]["rewards"][
        "reward"
    ]


def sum_orders(execute, work, *flags):
    assert trial(execute, work, "sum-orders", *flags) == ("totals: 42 100\n", 1)
    wrong = "sed -i '2c echo 42' /app/bin/total"
    assert trial(execute, work, "sum-orders", *flags, solution=wrong) == ("totals: 42 42\n", 0)
