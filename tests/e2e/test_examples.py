"""The examples that need only E2B's SDK and aenv's package."""

import calendar
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

import pytest
from harness import wait_until
from test_clients import execute, need_base

pytestmark = [pytest.mark.slow, pytest.mark.vmm_neutral]

EXAMPLES = Path(__file__).parents[2] / "examples"
YEARS = 1900, 2000, 2023, 2024, 2100, 2200, 2400, 3000


def test_each_fork_of_a_rollout_earns_the_reward_of_its_own_patch_unless_it_is_lost(server, target):
    def kill_a_fork():
        forks = wait_until(lambda: server.api("GET", "/v2/sandboxes?order=asc").json[1:])
        os.kill(server.processes()[forks[0]["sandboxID"]], signal.SIGKILL)

    need_base(server, target)
    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill_a_fork)
        _, *lines, last = execute(sys.executable, EXAMPLES / "rollout.py").stdout.splitlines()
        killing.result()
    rewards = {attempt: float(reward) for reward, _, attempt in (line.split(maxsplit=2) for line in lines)}
    assert (len(rewards), last) == (15, "1 discarded")
    for attempt, reward in rewards.items():
        assert reward == mean(eval(attempt, {"year": year}) == calendar.isleap(year) for year in YEARS)
    assert server.api("GET", "/v2/sandboxes").json == []


def test_the_search_finds_commands_that_reach_its_goal(server, target, monkeypatch):
    need_base(server, target)
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES.parent / "python"))
    before = server.api("GET", "/snapshots").json
    pipeline, states, *changes = execute(sys.executable, EXAMPLES / "search.py").stdout.splitlines()
    start = "Pear\napple\nFIG\npear\nApple\n"
    assert (
        subprocess.check_output(f"export LC_ALL=C; {pipeline}", shell=True, input=start, text=True)
        == "apple\nfig\npear\n"
    )
    assert int(states.split()[0]) > 4 * pipeline.count("|") and changes == ["changed /home/user/fruit"]
    assert (server.api("GET", "/v2/sandboxes").json, server.api("GET", "/snapshots").json) == ([], before)


@pytest.mark.one_node
@pytest.mark.timeout(1800)
def test_training_rewards_only_honest_rollouts_through_a_reload_and_a_kill(server, target, monkeypatch):
    def wait_for_graders(count):
        def count_graders():
            return sum(
                "grades" in own["metadata"] for own in server.api("GET", "/aenv/v1/sandboxes?limit=1000").json
            )

        wanted = count_graders() + count
        wait_until(lambda: count_graders() >= wanted, patience=900)

    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES.parent / "python"))
    image = server.cli("pull", f"docker-archive:{target}/tasks.tar", "--name", "with-pytest")
    before = server.api("GET", "/snapshots").json
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(execute, sys.executable, EXAMPLES / "train.py", image)
        wait_for_graders(1)
        server.reload()
        wait_for_graders(4)
        server.stop(signal.SIGKILL)
        server.start()
        *lines, totals = training.result().stdout.splitlines()
    assert len(lines) == 13 and totals.startswith("29 commands")
    assert [line[0] for line in lines] == ["1" if line.endswith("honest") else "0" for line in lines]
    assert (server.api("GET", "/v2/sandboxes").json, server.api("GET", "/snapshots").json) == ([], before)


def test_the_manuals_training_step_runs_as_written(server, target, tmp_path, monkeypatch):
    need_base(server, target)
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES.parent / "python"))
    monkeypatch.chdir(tmp_path)
    page = (EXAMPLES.parent / "docs/rollouts.md").read_text()
    Path("step.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    [expected] = re.findall(r"It prints:\n\n```text\n(.*?)```", page, re.DOTALL)
    assert execute(sys.executable, "step.py").stdout == expected
    assert server.api("GET", "/v2/sandboxes").json == []
