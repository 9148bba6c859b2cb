"""What an earlier release stored, or still runs, goes on working.

`scripts/upgrades.sh` builds that release from git's history. A checkout with no history still has `stored/`.
"""

import contextlib
import json
import os
import shutil
import sqlite3
from pathlib import Path

import pytest
from e2b import Sandbox
from harness import Server, edit, fork, hold, run, wait_until

pytestmark = pytest.mark.one_node
RELEASE = "dec234d"
STORED = Path(__file__).parent / "stored" / RELEASE
LOOK = "echo 3 > /proc/sys/vm/drop_caches; probe ask notes; echo; probe ask sum; echo; cat /file"


@pytest.fixture
def own(server, tmp_path):
    """A server that is not started yet, whose program `install` puts in place."""
    own = Server(tmp_path / "aenv", tmp_path / "home", server.vmm, server.disk_export)
    yield own
    if own.process and own.process.poll() is None:
        own.kill_all()
        own.stop()


@pytest.fixture
def earlier(target):
    if not (program := target / "releases" / RELEASE / "aenv").exists():
        pytest.skip(f"the release {RELEASE} was not built, because git's history lacks it")
    return program


def install(program, server):
    """As a package manager does: a process that runs keeps the old file."""
    os.replace(shutil.copy(program, server.program.with_suffix(".new")), server.program)


def store(server, *arguments):
    return json.loads(server.cli("store", *arguments))


def collect(server):
    for _ in range(2):
        store(server, "gc", "--grace", "0")


def work_in(sandbox):
    """Leaves state in its memory and on its disk, and returns what LOOK shows of that."""
    hold(sandbox, 4)
    run(sandbox, "probe ask before; echo kept > /file")
    return run(sandbox, LOOK)


def expire_blanks(server, roots):
    """As if their time to be renewed had passed."""
    for root in roots:
        edit(root, lambda root: root.update(until={"secs_since_epoch": 0, "nanos_since_epoch": 0}))
    collect(server)
    assert roots and not any(root.exists() for root in roots)


def blank_roots(server):
    server.settle()
    roots = (server.home / "store/roots").glob("?" * 48)
    return {root for root in roots if json.loads(root.read_text())["holder"] == "blank"}


@pytest.mark.heavy
def test_a_template_a_snapshot_and_a_paused_sandbox_of_the_earlier_release_run(server, own, earlier, tools):
    install(earlier, own)
    own.start()
    own.cli("pull", f"oci:{tools}", "--name", "tools")
    sandbox = own.create("tools", envs={"WHO": "old"}, metadata={"job": "x"})
    expected = work_in(sandbox)
    sandbox.create_snapshot(name="saved")
    sandbox.pause()
    key = own.cli("key", "create", "old")
    own.stop()

    install(server.program, own)
    own.start()
    collect(own)
    assert store(own, "check", "--deep")["notInCatalog"] == 0
    assert [found["metadata"] for found in own.api("GET", "/v2/sandboxes", key=key).json] == [{"job": "x"}]
    assert run(own.create("tools"), "echo hello") == "hello"
    # The agent in each of these memories is the earlier release's.
    for box in own.create("saved"), sandbox.connect(), *fork(sandbox):
        assert run(box, LOOK) == expected and run(box, "echo $WHO") == "old"
        box.files.write("/new", "written")
        assert "start from its disk alone" in own.refusal("mount", box.sandbox_id, "tools:/kit")
        box.pause()
        assert box.connect().files.read("/new") == "written"
        box.kill()


@pytest.mark.heavy
def test_a_sandbox_runs_on_through_an_upgrade_in_place(server, own, earlier, tools):
    install(earlier, own)
    own.start()
    own.cli("pull", f"oci:{tools}", "--name", "tools")
    default_blanks = blank_roots(own)
    sandbox_id = own.cli("start", "-d", "tools", "--memory", "256", "--disk", "64")
    sandbox = Sandbox.connect(sandbox_id, timeout=3600, **own.sdk_options())
    expected = work_in(sandbox)
    its_blanks, before = blank_roots(own) - default_blanks, own.processes()

    install(server.program, own)
    own.reload()
    wait_until(lambda: os.path.samefile(f"/proc/{own.processes()['serve']}/exe", own.program))
    assert all(own.processes()[role] == before[role] for role in ("volume-server", sandbox_id))
    assert run(sandbox, LOOK) == expected
    assert run(own.create("tools"), "echo hello") == "hello", "the old volume server serves new VMs too"

    # No manifest names the layers that it started from, and today's server has not made them.
    expire_blanks(own, its_blanks)
    sandbox.pause()
    store(own, "check", "--deep")
    own.stop()
    own.start()
    assert run(sandbox.connect(), LOOK) == expected


@pytest.mark.vmm_neutral
@pytest.mark.parametrize(
    "has_catalog",
    [True, pytest.param(False, marks=pytest.mark.long)],
    ids=["with its catalog", "by a reindex"],
)
def test_the_earlier_releases_records_open_on_any_host(server, own, tools, has_catalog):
    def has_all(found, wanted):
        """Later releases may add fields."""
        return len(found) == len(wanted) and all(
            old.items() <= new.items() for old, new in zip(wanted, found, strict=True)
        )

    def kept():
        return {path for path in needed if (own.home / "store" / path).exists()}

    shutil.copytree(STORED / "store", own.home / "store")
    needed = {path.relative_to(STORED / "store") for path in (STORED / "store").glob("*/*")}
    if has_catalog:
        (own.home / "catalog").mkdir()
        with contextlib.closing(sqlite3.connect(own.home / "catalog/catalog.db")) as catalog:
            catalog.executescript((STORED / "catalog.sql").read_text())
    install(server.program, own)
    own.start()
    if not has_catalog:
        assert store(own, "reindex") == {"templates": 3, "sandboxes": 1, "damaged": 0}
    replies = json.loads((STORED / "replies.json").read_text())
    for path, wanted in replies.items():
        assert has_all(own.api("GET", path).json, wanted), path
    collect(own)
    assert kept() == needed

    own.cli("pull", f"oci:{tools}", "--name", "host")
    sandbox = own.create("host", metadata={"aenv.layers": "note:/old"})
    assert run(sandbox, "cat /old/note") == "stored long ago"

    own.kill_all()
    for name in "tools", "saved", "note", "host":
        own.cli("template", "rm", name)
    if not has_catalog:
        collect(own)
        assert kept() == needed, "its first server may only be stopped"
        assert store(own, "forget") == {"released": 4}
    collect(own)
    assert kept() == set()
