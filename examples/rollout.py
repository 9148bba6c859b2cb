"""A group rollout: set a repository up once, fork it 16 times, try one patch in each, and collect rewards.

Run `aenv template base` and `eval "$(aenv env)"` first.
"""

import json
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from statistics import mean
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from e2b import Sandbox

JOB = uuid.uuid4().hex
REPOSITORY = "/home/user/calendar"
BUG = "year % 4 == 0"
FILES = {
    "leap.py": f"def is_leap(year):\n    return {BUG}\n",
    "check.py": """\
from leap import is_leap

CASES = {1900: False, 2000: True, 2023: False, 2024: True, 2100: False, 2200: False, 2400: True, 3000: False}
print(sum(is_leap(year) == answer for year, answer in CASES.items()) / len(CASES))
""",
}
# These stand in for what a policy would sample.
ATTEMPTS = [
    f"year % 4 == 0 and (year % {skipped} != 0 or year % {kept} == 0)"
    for skipped, kept in product((100, 200, 400, 1000), (200, 400, 800, 1000))
]


def set_up() -> Sandbox:
    """The costly part of an episode, which the forks share."""
    sandbox = Sandbox.create(timeout=3600, metadata={"job": JOB})
    for name, content in FILES.items():
        sandbox.files.write(f"{REPOSITORY}/{name}", content)
    commit = "git -c user.name=Example -c user.email=example@example.com commit --quiet --message Start"
    sandbox.commands.run(f"git init --quiet && git add . && {commit} && python3 -B check.py", cwd=REPOSITORY)
    return sandbox


def patch(attempt: str) -> str:
    return f"--- a/leap.py\n+++ b/leap.py\n@@ -2 +2 @@\n-    return {BUG}\n+    return {attempt}\n"


def reward(fork: Sandbox | Exception, attempt: str) -> float:
    """The share of the checks that pass. The patch would not apply on top of a sibling's."""
    if isinstance(fork, Exception):
        return 0
    with fork:
        try:
            fork.files.write("/tmp/attempt.patch", patch(attempt))
            command = "git apply --unidiff-zero /tmp/attempt.patch && python3 -B check.py"
            return float(fork.commands.run(command, cwd=REPOSITORY, timeout=600).stdout)
        # A sandbox that ends under a call makes the SDK raise its transport's errors too.
        except Exception:
            return 0


def lost() -> set[str]:
    """The job's sandboxes that the infrastructure failed. Their rewards say nothing about the policy."""
    query = urlencode({"reason": "lost", "metadata": f"job={JOB}"})
    url = f"{os.environ['E2B_API_URL']}/aenv/v1/sandboxes?{query}"
    with urlopen(Request(url, headers={"X-API-KEY": os.environ["E2B_API_KEY"]})) as reply:
        return {sandbox["sandboxID"] for sandbox in json.load(reply)}


with set_up() as parent, ThreadPoolExecutor(len(ATTEMPTS)) as pool:
    forks = parent.fork(count=len(ATTEMPTS), timeout=900)
    results = list(zip(forks, ATTEMPTS, pool.map(reward, forks, ATTEMPTS), strict=True))

discarded = lost()
rewards = {
    attempt: earned
    for fork, attempt, earned in results
    if isinstance(fork, Sandbox) and fork.sandbox_id not in discarded
}
print("reward  advantage  attempt")
for attempt, earned in rewards.items():
    print(f"{earned:6.3f}  {earned - mean(rewards.values()):+9.3f}  {attempt}")
print(f"{len(ATTEMPTS) - len(rewards)} discarded")
