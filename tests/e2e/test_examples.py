"""The examples that need only E2B's SDK and aenv's package."""

import calendar
import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

import httpx
import images
import pytest
from harness import run, wait_until
from sites import API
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


def memory_has(server, sandbox, *texts):
    """For each text, whether any of the guest's pages has it, even one not read since the restore."""
    process = Path(f"/proc/{server.processes()[sandbox.sandbox_id]}")
    ranges = ([int(end, 16) for end in line.split()[0].split("-")] for line in (process / "maps").open())
    start, end = next(it for it in ranges if it[1] - it[0] == server.describe(sandbox)["memoryMB"] << 20)
    with (process / "mem").open("rb") as memory:
        memory.seek(start)
        content = memory.read(end - start)
    return [text.encode() in content for text in texts]


@pytest.mark.one_node
def test_an_agent_calls_its_model_and_nothing_of_its_sandbox_has_the_key(server, target, sites, monkeypatch):
    need_base(server, target)
    monkeypatch.setenv("MODEL_API_KEY", key := f"sk-{os.urandom(16).hex()}")
    sites.reply = json.dumps(
        {"choices": [{"message": {"content": "uname | tee ~/answer-of-model"}}]}
    ).encode()
    *_, answer, name = execute(
        sys.executable, EXAMPLES / "secret.py", f"https://{API}/v1/chat", "m"
    ).stdout.split()
    assert answer == "Linux" and sites.header("Authorization") == [f"Bearer {key}"]

    # Each search also looks for something that must be there.
    sandbox = server.attach(name)
    run(sandbox, "sync")
    # Until a snapshot, all that the guest has written to its disk is in its writable layer.
    disk = b"".join(it.read_bytes() for it in (server.home / "run/volumes/drafts").rglob("*") if it.is_file())
    assert [text.encode() in disk for text in (key, "answer-of-model")] == [False, True]
    snapshot = sandbox.create_snapshot().snapshot_id
    for guest in sandbox, server.create(snapshot):
        assert memory_has(server, guest, key, "answer-of-model") == [False, True]
    assert key not in json.dumps([server.client.record(sandbox), server.describe(sandbox)])
    server.cli("secret", "delete", "model-key")
    server.cli("template", "delete", snapshot)


def test_common_clients_trust_the_proxy(server, target, sites, tmp_path):
    need_base(server, target)
    packages = Path(httpx.__file__).parents[1]
    names = [
        "requests",
        "urllib3",
        "idna",
        "certifi",
        "charset_normalizer",
        "httpx",
        "httpcore",
        "h11",
        "anyio",
    ]
    files = [
        file for name in names for file in (packages / name).rglob("*") if file.suffix in (".py", ".pem")
    ]
    python = images.layer(
        *(images.entry(f"opt/python/{it.relative_to(packages)}", it.read_bytes()) for it in files)
    )
    program = (target / "clients/node").resolve()
    # The guest has a C library of its own.
    libraries = re.findall(r"(\S+) => (/\S+)", execute("ldd", program).stdout)
    libraries = [it for it in libraries if not re.match(r"lib(c|m|dl|rt|pthread)\.so", it[0])]
    node = images.layer(
        *(
            images.entry(f"opt/node/{name}", Path(file).read_bytes())
            for name, file in [("node", program), *libraries]
        )
    )
    image = images.layout(tmp_path / "image", [python, node])
    server.cli("pull", f"oci:{image}", "--name", "clients")
    rules = {"rules": {API: [{"transform": {"headers": {"Key": "sesame"}}}]}}
    sandbox = server.create("base", network=rules, metadata={"aenv.layers": "clients"})
    for command in [
        f"curl -sS https://{API}",
        *(
            f"python3 -c 'import {name}; {name}.get(\"https://{API}\", timeout=99)'"
            for name in ("requests", "httpx")
        ),
        "/lib64/ld-linux-x86-64.so.2 --library-path /opt/node /opt/node/node "
        f'-e \'require("https").get("https://{API}", it => it.resume())\'',
        f"git ls-remote https://{API}/repository || true",
    ]:
        run(sandbox, command, envs={"PYTHONPATH": "/opt/python"}, timeout=0)
        assert set(sites.header("Key")) == {"sesame"}, command
    server.cli("template", "delete", "clients")
