"""Harbor and Inspect as they are published, on the tasks in examples/. `make examples` installs them."""

import functools
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import harbor_trials
import pytest
import upstreams
from projects import project

pytestmark = [pytest.mark.slow, pytest.mark.vmm_neutral, pytest.mark.timeout(3600)]

EXAMPLES = Path(__file__).parents[2] / "examples"
# Inspect gives `docker info` 10 seconds. An emulated guest can need more while its engine starts.
LONGER_TIMEOUTS = """
from e2b.sandbox_async.commands.command import Commands

def run(*arguments, timeout=60, run=Commands.run, **options):
    return run(*arguments, timeout=timeout and 10 * timeout, **options)

Commands.run = run
"""


@pytest.fixture(scope="module")
def programs(server, world, target, tmp_path_factory):
    if (reason := target / "frameworks/missing").exists():
        pytest.skip(reason.read_text().strip())
    with (
        upstreams.running(world, target, tmp_path_factory.mktemp("upstreams")) as mirror,
        server.restarted_with("--registry-mirror", f"http://{mirror}"),
    ):
        yield target / "frameworks/python/bin"


@pytest.fixture
def execute(programs, server, tmp_path):
    def execute(program, *arguments, key=server.key, **variables):
        # Inspect sends no telemetry unless a variable tells it to.
        env = {"PATH": os.defpath, "HOME": str(tmp_path), "HARBOR_TELEMETRY": "0", **server.e2b_environment()}
        env |= {"E2B_API_KEY": key, **variables}
        result = subprocess.run(
            [programs / program, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert server.api("GET", "/v2/sandboxes", key=key).json == []
        return result.stdout

    return execute


def test_harbor_rewards_only_the_right_solution(execute, tmp_path):
    harbor_trials.sum_orders(execute, tmp_path, "--env", "e2b")


def test_harbor_at_four_times_the_capacity_finishes_every_trial(server, execute, tmp_path):
    capacity, trials, running = 2, 8, set()
    options = (
        f"--agent oracle --env e2b --job-name crowd --n-attempts {trials} --n-concurrent {trials}".split()
    )
    with project(server) as team, ThreadPoolExecutor() as pool:
        team.limit("--running", str(capacity))
        job = pool.submit(
            execute, "harbor", "run", "--path", EXAMPLES / "harbor/sum-orders", *options, key=team.key
        )
        while not wait([job], timeout=0.2).done:
            running.add(len(team.api("GET", "/sandboxes").json))
        job.result()
    results = [json.loads(path.read_text()) for path in tmp_path.glob("jobs/crowd/sum-orders*/result.json")]
    assert [result["exception_info"] for result in results] == [None] * trials
    assert [result["verifier_result"]["rewards"] for result in results] == [{"reward": 1}] * trials
    assert max(running) == capacity


@pytest.fixture
def rehearse(execute):
    return functools.partial(execute, "python", EXAMPLES / "inspect/rehearse.py")


def test_inspect_scores_a_task_with_a_dockerfile(rehearse):
    assert rehearse("count_requests", "grep -c 404 access.log") == "answer: 2\naccuracy: 1.0\n"
    assert rehearse("count_requests", "grep -c 200 access.log") == "answer: 3\naccuracy: 0.0\n"


def test_inspect_runs_two_compose_services(server, rehearse, tmp_path):
    if server.api("GET", "/aenv/v1/info").json["emulated"]:
        (tmp_path / "sitecustomize.py").write_text(LONGER_TIMEOUTS)
        rehearse = functools.partial(rehearse, PYTHONPATH=str(tmp_path))
    fetched = rehearse("fetch_token", "wget -q -O - http://web/token")
    assert re.fullmatch(r"answer: [0-9a-f]{32}\naccuracy: 1.0\n", fetched)
    # The token is in the other container.
    assert re.fullmatch(
        r"answer: .*No such file.*\naccuracy: 0.0\n", rehearse("fetch_token", "cat /tmp/token")
    )
