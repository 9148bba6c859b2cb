"""Commands with keys, and output that a client has missed."""

import contextlib
import random
import signal
import socket
import threading
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor

import aenv
import pytest
from e2b import CommandExitException
from harness import fork, run, start, wait_until

MIB = 1 << 20
# It goes on when /go is there.
GATE = "until [ -e /go ]; do sleep 0.1; done"


@contextlib.contextmanager
def cutting(server, seed):
    """A relay that breaks connections after random numbers of bytes. Yields its URL and its cuts."""

    def pump(source, sink, budget):
        with contextlib.suppress(OSError):
            while chunk := source.recv(1 << 16):
                sink.sendall(chunk[:budget])
                if (budget := budget - len(chunk)) < 0:
                    cuts.append(None)
                    break
        for end in source, sink:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()

    def serve():
        with contextlib.suppress(OSError):
            while True:
                client, upstream = listener.accept()[0], socket.create_connection((server.host, server.port))
                for ends, usual in ((client, upstream), 500), ((upstream, client), 3000):
                    budget = dice.choice([dice.randrange(usual), MIB << 4])
                    threading.Thread(target=pump, args=(*ends, budget), daemon=True).start()

    dice, cuts = random.Random(seed), []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", cuts
        listener.shutdown(socket.SHUT_RDWR)


def once(server, sandbox, key, script, *flags, **options):
    return server.try_cli("exec", "--key", key, *flags, sandbox.sandbox_id, "sh", "-c", script, **options)


@pytest.mark.heavy
def test_a_hundred_tries_over_broken_connections_append_once_and_each_sees_all(server, sandbox):
    script = "echo line >> /log; for part in 1 2 3; do seq 200; echo $part >&2; sleep 0.3; done; exit 7"
    lines = "".join(f"{number}\n" for number in range(1, 201)) * 3
    with cutting(server, seed=1) as (url, cuts), ThreadPoolExecutor(4) as pool:
        client = aenv.Client(url, server.key)
        results = set(pool.map(lambda _: client.run(sandbox, ["sh", "-c", script], key="k"), range(100)))
        told = once(server, sandbox, "k", script, env={"AENV_URL": url, "AENV_API_KEY": server.key})
    assert results == {aenv.Result(lines, "1\n2\n3\n", 7, "exit status 7", False, 0)}
    assert (told.returncode, told.stdout, told.stderr) == (7, lines, "1\n2\n3\n")
    assert run(sandbox, "cat /log") == "line"
    assert len(cuts) > 100


@pytest.mark.heavy
def test_a_key_outlasts_a_pause_and_the_server(server, sandbox):
    script = f"echo first; echo line >> /log; {GATE}; echo second; exit 3"
    path, request = (
        f"/aenv/v1/sandboxes/{sandbox.sandbox_id}/commands",
        {"key": "k", "argv": ["sh", "-c", script]},
    )
    reply = wait_until(lambda: (seen := server.api("POST", path, request).json)["output"] and seen)
    assert (b64decode(reply["output"][0]["stdout"]), reply["offset"], reply["exit"]) == (b"first\n", 6, None)

    sandbox.pause()
    assert "is paused" in once(server, sandbox, "k", script).stderr
    sandbox.connect()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.client.run, sandbox, request["argv"], key="k")
        if len(server.nodes) == 1:
            server.stop(signal.SIGKILL)
            server.start()
        server.reload()
        run(sandbox, "touch /go")
        assert (waiting.result().stdout, waiting.result().exit_code) == ("first\nsecond\n", 3)
    assert once(server, sandbox, "k", script, "--offset", "8").stdout == "cond\n"
    assert run(sandbox, "cat /log") == "line"


@pytest.mark.vmm_neutral
def test_a_key_goes_wherever_its_commands_effects_go(server, sandbox):
    def append(box, key):
        return server.client.run(box, f"echo {key} >> /log; echo said", key=key)

    append(sandbox, "a")
    snapshot = sandbox.create_snapshot()
    append(sandbox, "b")
    (child,) = fork(sandbox)
    server.client.rollback(sandbox, snapshot)
    assert "since a rollback" in once(server, sandbox, "b", "true", "--offset", "0").stderr
    for box in sandbox, child:
        assert {append(box, key).stdout for key in "ab"} == {"said\n"}
        assert run(box, "cat /log") == "a\nb"

    cut_short = ["sh", "-c", "echo c >> /log; echo begun; sleep 1000"]
    path = f"/aenv/v1/sandboxes/{sandbox.sandbox_id}/commands"
    wait_until(lambda: server.api("POST", path, {"key": "c", "argv": cut_short}).json["output"])
    assert "not written that much" in once(server, sandbox, "c", cut_short[-1], "--offset", "7").stderr
    server.cli("pause", sandbox.sandbox_id, "--no-memory")
    sandbox.connect()
    assert append(sandbox, "a") == aenv.Result("", "", 0, "exit status 0", False, len("said\n"))
    told = once(server, sandbox, "c", cut_short[-1])
    assert told.returncode == 255 and "from its disk alone" in told.stderr
    assert run(sandbox, "cat /log") == "a\nb\nc"


@pytest.mark.vmm_neutral
@pytest.mark.slow
def test_a_reader_misses_nothing_and_a_repeat_is_told_what_is_gone(server, sandbox):
    script = f"yes | head -c {9 * MIB}"
    first, repeat = (once(server, sandbox, "big", script) for _ in range(2))
    assert (first.stdout, first.stderr) == ("y\n" * (9 * MIB // 2), "")
    assert len(repeat.stdout) == 8 * MIB and f"{MIB} bytes of output are missing" in repeat.stderr

    # Together these are more than is kept of commands that have ended.
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda _: server.client.run(sandbox, f"yes | head -c {5 * MIB}"), range(3))
        assert {(len(result.stdout), result.dropped_bytes) for result in results} == {(5 * MIB, 0)}


@pytest.mark.vmm_neutral
def test_a_key_is_for_one_command_and_is_free_if_that_could_not_start(server, sandbox):
    client = server.client
    for status, words, options in [
        (400, "cannot run", {"command": ["nowhere"]}),
        (400, "no user", {"command": "true", "user": "nobody-at-all"}),
        (400, "1 to 255", {"command": "true", "key": "k" * 256}),
        (400, "argv is empty", {"command": []}),
    ]:
        with pytest.raises(aenv.Error, match=f"{status}.*{words}"):
            client.run(sandbox, **{"key": "../é\n"} | options)
    options = {"key": "../é\n", "user": "app", "cwd": "/tmp", "env": {"A": "b"}}
    assert client.run(sandbox, "echo $(id -un) $PWD $A; cat", **options).stdout == "app /tmp b\n"
    with pytest.raises(aenv.Error, match="409.*another command"):
        client.run(sandbox, "echo else", **options)
    late = client.run(sandbox, "sleep 1000", timeout=1)
    assert (late.timed_out, late.exit_code) == (True, 137)

    # E2B's SDK gives a key as a variable.
    for _ in range(2):
        with pytest.raises(CommandExitException) as failure:
            run(sandbox, "echo line >> /log; cat /log; exit 4", envs={"AENV_KEY": "stock"})
        assert (failure.value.stdout, failure.value.exit_code) == ("line\n", 4)


@pytest.mark.parametrize("parting", ["disconnect", "pause"])
@pytest.mark.heavy
def test_a_stock_client_that_reconnects_gets_what_it_missed(server, sandbox, parting):
    process, seen = start(sandbox, f"echo seen; {GATE}; echo missed; echo too >&2")
    # By now the guest has heard that this arrived.
    run(sandbox, "sleep 0.5")
    if parting == "pause":
        sandbox.pause()
        sandbox.connect()
    else:
        process.disconnect()
    run(sandbox, "touch /go")
    wait_until(lambda: not sandbox.commands.list())
    result = sandbox.commands.connect(process.pid).wait()
    assert (seen, result.stdout, result.stderr) == ("seen\n", "missed\n", "too\n")


@pytest.mark.vmm_neutral
def test_a_stock_client_is_told_what_is_gone(sandbox):
    process = sandbox.commands.run(f"{GATE}; yes | head -c {MIB + 10}", background=True, timeout=0)
    process.disconnect()
    run(sandbox, "sleep 0.5; touch /go")
    wait_until(lambda: not sandbox.commands.list())
    result = sandbox.commands.connect(process.pid).wait()
    assert len(result.stdout) == MIB and "10 bytes of output are missing" in result.stderr
