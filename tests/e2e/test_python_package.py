"""The Python package as a trainer's only client."""

import asyncio
import inspect
import io
import pickle
import signal
import tarfile

import aenv
import pytest
from aenv import archive
from harness import wait_until
from images import directory, entry, hard_link, layer, symlink
from projects import project

pytestmark = pytest.mark.vmm_neutral


def test_both_clients_have_the_same_methods(server):
    def methods(client):
        return {
            name: inspect.signature(method) for name, method in inspect.getmembers(client, inspect.ismethod)
        }

    blocking, waiting = (
        pickle.loads(pickle.dumps(kind(server.url, "key"))) for kind in (aenv.Client, aenv.AsyncClient)
    )
    assert methods(blocking) == methods(waiting)
    assert next(iter(methods(waiting)["run"].parameters)) == "sandbox"
    assert inspect.iscoroutinefunction(waiting.grade)
    shown = inspect.signature(aenv.Client.run)
    assert (next(iter(shown.parameters)), shown.return_annotation) == ("self", aenv.Result)


def test_the_client_takes_the_key_that_the_command_line_takes(server, tools, monkeypatch):
    with project(server, tools) as team, monkeypatch.context() as patch:
        patch.setenv("AENV_API_KEY", team.key)
        assert [aenv.Client().create("tools").sandbox_id] == team.sandboxes()
        with pytest.raises(ValueError, match="api_key"):
            aenv.Client("http://127.0.0.1:1")


def test_files_go_both_ways_and_cancelling_ends_commands_and_creates(server, tmp_path):
    async def main():
        sandbox = await client.create("tools")
        await client.upload(sandbox, tmp_path / "tree", "/work/tree", user="app")
        await client.write_file(sandbox, "/work/tree/é & ?", "text")
        assert await client.read_file(sandbox, "/work/tree/link") == bytes(range(256)) * 4096
        await client.download(sandbox, "/work/tree", tmp_path / "copy")
        with pytest.raises(aenv.Error, match="404.*nowhere"):
            await client.read_file(sandbox, "/nowhere")

        calls = [asyncio.create_task(client.run(sandbox, ["sleep", "999"])) for _ in range(6)]
        while await sleepers(sandbox) != 6:
            await asyncio.sleep(0.1)
        calls.append(asyncio.create_task(client.create("tools")))
        await asyncio.sleep(0.05)
        for call in calls:
            call.cancel()
        *commands, created = await asyncio.gather(*calls, return_exceptions=True)
        assert all(isinstance(outcome, asyncio.CancelledError) for outcome in commands)
        if isinstance(created, aenv.Sandbox):
            await client.kill(created)
        # A cleanup that is slow goes on by itself.
        while await sleepers(sandbox) or len(server.api("GET", "/v2/sandboxes").json) > 1:
            await asyncio.sleep(0.1)

        await client.pause(sandbox)
        with pytest.raises(aenv.Error, match="is paused"):
            await client.read_file(sandbox, "/work/tree/link")

    async def sleepers(sandbox):
        return len((await client.run(sandbox, ["pidof", "sleep"])).stdout.split())

    client = aenv.AsyncClient(server.url, server.key)
    (tree := tmp_path / "tree/bin").mkdir(parents=True)
    (tree / "program").write_bytes(bytes(range(256)) * 4096)
    (tree / "program").chmod(0o750)
    (tmp_path / "tree/link").symlink_to("bin/program")
    asyncio.run(main())
    copy = tmp_path / "copy"
    assert ((copy / "link").is_symlink(), (copy / "link").stat().st_mode & 0o777) == (True, 0o750)
    assert (copy / "link").read_bytes() == (tree / "program").read_bytes()
    assert (copy / "é & ?").read_text() == "text"


@pytest.mark.one_node
def test_calls_outlast_a_reload_and_a_kill_of_the_server(server, sandbox):
    async def through(fault, call):
        task = asyncio.create_task(call)
        # By then the call's own VMs are starting.
        await asyncio.to_thread(wait_until, lambda: task.done() or len(server.slots()) > 1)
        await asyncio.to_thread(fault)
        return await task

    def kill():
        server.stop(signal.SIGKILL)
        server.start()

    async def main():
        await client.write_file(sandbox, "/work", "done")
        snapshot = await client.snapshot(sandbox, memory=False, ttl=600)
        server.drop_spares()
        assert [change.path for change in await through(server.reload, client.diff(snapshot))] == ["/work"]
        server.drop_spares()
        grade = await through(kill, client.grade(snapshot, "tools", "cat /work", include="/work"))
        assert grade.result.stdout == "done"
        await client.delete_snapshot(snapshot)

    client = aenv.AsyncClient(server.url, server.key)
    asyncio.run(main())


@pytest.mark.parametrize(
    "entries",
    [
        [entry("../victim")],
        [symlink("up", ".."), entry("up/victim")],
        [directory("up"), symlink("up", ".."), entry("up/victim")],
        [hard_link("same", "../victim")],
        [entry("a"), symlink("a", "../victim"), hard_link("same", "a")],
        [symlink(".", "..")],
        [entry("pipe", kind=tarfile.FIFOTYPE)],
    ],
)
def test_a_hostile_download_stays_inside(entries, tmp_path):
    (victim := tmp_path / "victim").write_text("whole")
    with pytest.raises((ValueError, FileExistsError)):
        archive.unpack(io.BytesIO(layer(directory("."), *entries)), tmp_path / "root")
    assert (victim.read_text(), victim.stat().st_nlink) == ("whole", 1)
