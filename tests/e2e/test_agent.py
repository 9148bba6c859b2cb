"""Commands and files, through E2B's SDK."""

import os
import random
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    FileType,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxException,
    TimeoutException,
)
from harness import SERVERS, fork, run, start, wait_until
from world import HOST, PORT


@pytest.mark.vmm_neutral
def test_output_streams_while_the_command_runs(sandbox):
    command = sandbox.commands.run(
        "echo first; read line; echo $line >&2; exit 3", background=True, stdin=True
    )
    # The command cannot end before it is answered, so this line was not held back.
    assert next(iter(command))[0] == "first\n"
    assert [process.pid for process in sandbox.commands.list()] == [command.pid]
    sandbox.commands.send_stdin(command.pid, "sécond\n")
    with pytest.raises(CommandExitException) as failure:
        command.wait()
    assert (failure.value.exit_code, failure.value.stderr) == (3, "sécond\n")


@pytest.mark.heavy
def test_long_output_arrives_whole(sandbox):
    assert run(sandbox, "seq 30000").split() == [str(number) for number in range(1, 30001)]


@pytest.mark.vmm_neutral
def test_user_directory_and_environment():
    sandbox = Sandbox.create("tools", envs={"A": "sandbox", "B": "sandbox"})
    seen = run(sandbox, "echo $(id -G) $PWD $HOME $A $B > /dev/stdout", user="app", envs={"B": "it's $own"})
    assert seen == "1000 7 /srv /srv sandbox it's $own"
    assert run(sandbox, "echo $(id -u) $PWD", cwd="/tmp") == "0 /tmp"
    with pytest.raises(AuthenticationException, match="no user"):
        run(sandbox, "true", user="stranger")
    with pytest.raises(InvalidArgumentException, match="/missing"):
        run(sandbox, "true", cwd="/missing")


@pytest.mark.vmm_neutral
def test_a_kill_or_a_timeout_ends_a_command_with_its_children(sandbox):
    command = sandbox.commands.run("sleep 1000 & sleep 1000", background=True, timeout=0)
    assert command.kill()
    with pytest.raises(CommandExitException, match="code 137") as failure:
        command.wait()
    assert failure.value.error == "signal: killed"
    assert not command.kill()
    with pytest.raises(TimeoutException):
        run(sandbox, "setsid sleep 1000 & set -m; sleep 1000 & su app -c 'sleep 1000'; true", timeout=2)
    wait_until(lambda: run(sandbox, "cat /proc/[0-9]*/comm | grep -c sleep || true") == "0")


@pytest.mark.heavy
def test_nothing_that_a_task_does_to_its_network_cuts_the_agent_off(sandbox):
    waiting = sandbox.commands.run("read line; echo $line", background=True, stdin=True, timeout=0)
    for harm in "ip addr flush dev eth0", "ip link set lo down; ip link del eth0":
        run(sandbox, harm)
        assert run(sandbox, "ip route") == ""
    sandbox.commands.send_stdin(waiting.pid, "here\n")
    assert waiting.wait().stdout == "here\n"
    sandbox.pause()
    assert run(sandbox.connect(), "echo still") == "still"


@pytest.mark.vmm_neutral
def test_a_link_that_is_set_up_again_reaches_out(world, sandbox):
    run(sandbox, "ip link set eth0 down; ip link set eth0 up; ip route add default via 169.254.77.1")
    assert start(sandbox, f"probe follow one.test:{PORT}")[1].strip() == HOST


@pytest.mark.slow
@pytest.mark.vmm_neutral
def test_calls_to_an_agent_that_has_stopped_answering_fail_and_say_so(sandbox):
    waiting = sandbox.commands.run(
        "sleep 1; echo 1 >/sys/fs/cgroup/cgroup.freeze; sleep 9", background=True, timeout=0
    )
    for call in waiting.wait, lambda: sandbox.files.read("/etc/passwd", request_timeout=0):
        with pytest.raises(SandboxException, match="the agent of sandbox .* does not answer"):
            call()


@pytest.mark.vmm_neutral
def test_a_terminal(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=10, cols=40), timeout=0)
    sandbox.pty.resize(terminal.pid, PtySize(rows=20, cols=50))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    screen = []
    terminal.wait(on_pty=screen.append)
    assert b"20 50" in b"".join(screen)


def test_files_round_trip(sandbox):
    content, name = random.Random(1).randbytes(3 << 20), 'new dir/ü "q" & +%.bin'
    assert sandbox.files.write(name, content, user="app").path == f"/srv/{name}"
    assert sandbox.files.read(f"~/{name}", format="bytes", user="app") == content
    assert sandbox.files.get_info("/srv/new dir").owner == "app"

    sandbox.files.write_files([{"path": "/a/one", "data": "1"}, {"path": '/a/b/"two"', "data": ""}])
    sandbox.files.write("/a/one", "zipped", gzip=True, metadata={"k": "v"})
    moved = sandbox.files.rename("/a/one", "/a/c/one")
    assert (moved.size, moved.permissions, moved.metadata) == (6, "-rw-r--r--", {"k": "v"})
    listed = [(entry.path, entry.type) for entry in sandbox.files.list("/a", depth=2)]
    assert listed == [
        ("/a/b", FileType.DIR),
        ('/a/b/"two"', FileType.FILE),
        ("/a/c", FileType.DIR),
        ("/a/c/one", FileType.FILE),
    ]
    assert sandbox.files.make_dir("/a/d") and not sandbox.files.make_dir("/a/d")
    sandbox.files.remove("/a")
    assert not sandbox.files.exists("/a")

    with pytest.raises(NotFoundException, match="/a/one"):
        sandbox.files.read("/a/one")
    with pytest.raises(InvalidArgumentException, match="directory"):
        sandbox.files.write("/tmp", content)


def test_a_pause_breaks_open_streams_and_the_command_carries_on(sandbox):
    command = sandbox.commands.run("read line; echo $line", background=True, stdin=True, timeout=0)
    sandbox.pause()
    with pytest.raises(Exception) as failure:
        command.wait()
    assert not isinstance(failure.value, CommandExitException)

    command = sandbox.connect().commands.connect(command.pid)
    sandbox.commands.send_stdin(command.pid, "still here\n")
    assert command.wait().stdout == "still here\n"


@pytest.mark.vmm_neutral
def test_only_the_tokens_holder_reaches_the_agent(server, sandbox):
    def call(path, token):
        return server.api(
            "POST", path, {}, key="", headers={"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token}
        )

    token = server.api("GET", f"/sandboxes/{sandbox.sandbox_id}").json["envdAccessToken"]
    assert call("/process.Process/List", token).status == 200
    assert [call("/process.Process/List", wrong).status for wrong in ("", server.key)] == [401, 401]
    assert [call(path, token).status for path in ("/aenv/v1/wake", "/process.Process/../aenv/v1/wake")] == [
        501,
        501,
    ]
    inside = run(
        sandbox, "wget -O- http://169.254.77.2:49983/health 2>&1 && echo reached || true", user="app"
    )
    assert "Connecting" in inside and "reached" not in inside


@pytest.mark.vmm_neutral
def test_a_signed_url_opens_one_file_of_one_sandbox_for_a_time(sandbox):
    def status(url, content=None):
        try:
            return urlopen(Request(url, content, {"Content-Type": "application/octet-stream"})).status
        except HTTPError as error:
            return error.status, error.read().decode()

    (child,), path = fork(sandbox), "~/ü & +%.html"
    for box in sandbox, child:
        assert status(box.upload_url(path, "app", 600), box.sandbox_id.encode()) == 200
    for box in sandbox, child:
        response = urlopen(box.download_url(path, "app"))
        assert (response.read().decode(), response.headers["Content-Security-Policy"]) == (
            box.sandbox_id,
            "sandbox",
        )

    url = sandbox.download_url(path, "app", 600)
    forgeries = url.replace("html", "txt"), url.replace("=app", "=root"), url + "0", url + "&path=/etc/passwd"
    assert [status(forgery)[0] for forgery in forgeries] + [status(url, b"overwritten")[0]] == [401] * 5
    expired = sandbox.download_url(path, "app", -10)
    assert status(expired) == (401, '{"code":401,"message":"signature is already expired"}')


@pytest.mark.vmm_neutral
def test_a_watch_sees_what_commands_do_and_outlives_a_pause(sandbox):
    watch = sandbox.files.watch_dir("/srv", recursive=True, include_entry=True)
    run(sandbox, "mkdir /srv/new")
    sandbox.pause()
    run(sandbox.connect(), "cd /srv/new; echo x > a; chmod 600 a; mv a b")
    events = watch.get_new_events()
    seen = ", ".join(f"{event.type.value} {event.name}" for event in events)
    assert seen == "create new, create new/a, write new/a, chmod new/a, rename new/a, create new/b"
    assert (events[-1].entry.mode, events[-2].entry) == (0o600, None)
    with pytest.raises(NotFoundException):
        sandbox.files.watch_dir("/missing")
    with pytest.raises(InvalidArgumentException, match="not a directory"):
        sandbox.files.watch_dir("/srv/new/b")


@pytest.mark.heavy
def test_each_vm_has_its_own_network_namespace(server, sandbox):
    Sandbox.create("tools")
    roles = {role: os.readlink(f"/proc/{pid}/ns/net") for role, pid in server.processes().items()}
    assert len(set(roles.values())) == len(roles.keys() - SERVERS) + 1 == 3


@pytest.mark.vmm_neutral
def test_the_base_template(server, target):
    server.cli("pull", f"docker-archive:{target}/base.tar", "--name", "base")
    script = "echo $USER $PWD ${BASH_VERSION:+bash}; sudo whoami; python -c 'print(6*7)'"
    script += "; tput -T xterm-256color colors; type python3 git curl ps ip > /dev/null"
    result = Sandbox.create().commands.run(script, timeout=0)
    assert (result.stdout.split(), result.stderr) == (["user", "/home/user", "bash", "root", "42", "256"], "")
