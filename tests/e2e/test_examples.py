"""The examples that need only E2B's SDK."""

import calendar
import sys
from pathlib import Path
from statistics import mean

import pytest
from test_clients import execute, need_base

pytestmark = [pytest.mark.slow, pytest.mark.vmm_neutral]

EXAMPLES = Path(__file__).parents[2] / "examples"
YEARS = 1900, 2000, 2023, 2024, 2100, 2200, 2400, 3000


def test_each_fork_of_a_rollout_earns_the_reward_of_its_own_patch(server, target):
    need_base(server, target)
    _, *lines = execute(sys.executable, EXAMPLES / "rollout.py").stdout.splitlines()
    rewards = {attempt: float(reward) for reward, _, attempt in (line.split(maxsplit=2) for line in lines)}
    assert len(rewards) == 16 and list(rewards.values()).count(1) == 1
    for attempt, reward in rewards.items():
        assert reward == mean(eval(attempt, {"year": year}) == calendar.isleap(year) for year in YEARS)
    assert server.api("GET", "/v2/sandboxes").json == []
