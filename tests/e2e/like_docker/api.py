"""Runs the scripts and the calls before an engine, and puts what they show in a form that can be compared."""

import inspect
import re
import subprocess
import tempfile

from . import calls, scripts

QUICK = scripts.QUICK | {function.__name__: function for function in calls.QUICK}
CASES = QUICK | scripts.SLOW | {function.__name__: function for function in calls.SLOW}


def source(name):
    case = CASES[name]
    return scripts.PRELUDE + case if isinstance(case, str) else inspect.getsource(case)


def observe(engine, name):
    """Returns lines, in which every ID is the same."""
    try:
        if isinstance(CASES[name], str):
            env = engine.env | {"OLDER_DOCKER": str(engine.target / "dockerd/usr/bin/docker")}
            pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            directory = tempfile.mkdtemp(dir=engine.work)
            text = subprocess.run(
                ["bash", "-c", source(name)], env=env, cwd=directory, **pipes
            ).stdout.decode()
        else:
            text = "\n".join(repr(in_order(seen)) for seen in CASES[name](engine))
    finally:
        engine.clear()
    return re.sub(r"\b[0-9a-f]{64}\b", "ID", text).split("\n")


def in_order(value):
    if isinstance(value, dict):
        return {name: in_order(value[name]) for name in sorted(value)}
    return [in_order(item) for item in value] if isinstance(value, list | tuple) else value
