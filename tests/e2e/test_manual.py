"""The commands and the code in the manual's guides run, and do what they say."""

import os
import re
import subprocess
import sys

import manual
import pytest
from test_clients import need_base

pytestmark = pytest.mark.vmm_neutral
RUNNABLE = [page for page, cases in manual.PAGES.items() if any(isinstance(it, manual.Run) for it in cases)]


def test_every_block_of_a_guide_is_run_or_says_why_not():
    found = {page: count for page in manual.guides() if (count := len(manual.blocks(page)))}
    assert found == {page: len(cases) for page, cases in manual.PAGES.items()}


@pytest.fixture
def base(server, target):
    need_base(server, target)


@pytest.mark.slow
@pytest.mark.usefixtures("base", "tidied")
@pytest.mark.parametrize("page", RUNNABLE)
def test_a_page_runs_as_written(server, target, tools, tmp_path, page):
    env = os.environ | {
        "PATH": f"{server.program.parent}:{target}/docker-clients/bin:{os.environ['PATH']}",
        "PYTHONPATH": str(manual.ROOT / "python"),
        "AENV_HOME": str(server.home),
        "PORT": str(server.port),
        "TOOLS": str(tools),
        "BASE": str(target / "base.tar"),
    }
    for (language, code), case in zip(manual.blocks(page), manual.PAGES[page], strict=True):
        if not isinstance(case, manual.Run):
            continue
        for old, new in case.replace.items():
            code = code.replace(old, new)
        script = "\n".join([case.before, code, case.after])
        # The suite is root already.
        shell = ["bash", "-eo", "pipefail", "-c", f'sudo() {{ "$@"; }}\n{script}']
        command = shell if language == "sh" else [sys.executable, "-c", script]
        result = subprocess.run(
            command, cwd=tmp_path, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert result.returncode == 0, f"{script}\n{result.stderr}"
        assert re.search(case.prints, result.stdout, re.MULTILINE), f"{script}\n{result.stdout}"
