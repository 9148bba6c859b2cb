"""The main methods of an older Python SDK, which creates and connects through the v1 routes."""

from datetime import UTC, datetime, timedelta
from urllib.request import urlopen

from e2b import (
    CommandExitException,
    FilesystemEventType,
    PtySize,
    Sandbox,
    SandboxException,
    SandboxQuery,
    SandboxState,
)

sandbox = Sandbox.create("tools", metadata={"sdk": "older"}, envs={"A": "set"})
commands, files = sandbox.commands, sandbox.files
sandbox.set_timeout(7200)
info = sandbox.get_info()
assert info.metadata == {"sdk": "older"} and info.end_at > datetime.now(UTC) + timedelta(hours=1)
listed = Sandbox.list(SandboxQuery(metadata=info.metadata)).next_items()
assert [each.sandbox_id for each in listed] == [sandbox.sandbox_id]

try:
    commands.run("echo $A $USER; exit 3", user="app")
    raise AssertionError("the command succeeded")
except CommandExitException as failure:
    assert (failure.exit_code, failure.stdout) == (3, "set app\n")

terminal, screen = sandbox.pty.create(PtySize(rows=10, cols=40)), []
sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
terminal.wait(on_pty=screen.append)
assert b"10 40" in b"".join(screen)

assert files.make_dir("/a")
files.write("/a/one", "téxt")
assert files.rename("/a/one", "/a/two").size == 5
assert [entry.name for entry in files.list("/a")] == ["two"]

cat = commands.run("cat", background=True, stdin=True, timeout=0)
cat.disconnect()
assert sandbox.pause() and sandbox.get_info().state == SandboxState.PAUSED
assert not sandbox.is_running()
assert [process.pid for process in Sandbox.connect(sandbox.sandbox_id).commands.list()] == [cat.pid]
cat = commands.connect(cat.pid)
commands.send_stdin(cat.pid, "resumed")
commands.close_stdin(cat.pid)
assert cat.wait().stdout == "resumed"

snapshot = sandbox.create_snapshot()
assert sandbox.list_snapshots().next_items() == [snapshot]
for copy in (*sandbox.fork(), Sandbox.create(snapshot.snapshot_id)):
    assert copy.files.read("/a/two") == "téxt"
    assert copy.kill()
assert Sandbox.delete_snapshot(snapshot.snapshot_id)

assert sandbox.get_metrics()[-1].mem_used > 0
assert urlopen(sandbox.download_url("/a/two")).read().decode() == "téxt"
sandbox.update_network({"deny_out": ["192.0.2.0/24"]})
assert sandbox.get_info().network["deny_out"] == ["192.0.2.0/24"]

watch = files.watch_dir("/a")
files.remove("/a/two")
assert (FilesystemEventType.REMOVE, "two") in [(event.type, event.name) for event in watch.get_new_events()]
watch.stop()
assert not files.exists("/a/two")

waiting = commands.run("sleep 999", background=True, timeout=0)
assert sandbox.kill() and not sandbox.kill()
try:
    waiting.wait()
except SandboxException as error:
    assert str(error).startswith(f"sandbox {sandbox.sandbox_id} was not found: ") and "killed" in str(
        error
    ), error
else:
    raise AssertionError("the command has outlived its sandbox")
