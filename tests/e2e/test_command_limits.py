"""Limits on one command, and ending it early."""

from concurrent.futures import ThreadPoolExecutor

import aenv
import pytest
import stacks
from harness import run, wait_until

pytestmark = pytest.mark.vmm_neutral

SPIN = "while :; do :; done"


def test_a_command_is_killed_at_its_limit_and_keeps_what_it_printed(server, sandbox):
    def outcome(script, **limits):
        result = server.client.run(sandbox, ["sh", "-c", f"echo first; {script}; exit 0"], **limits)
        return result.exit_code, result.exceeded, result.timed_out, result.stdout

    generous = {"max_memory_mb": 64, "max_cpu_seconds": 100, "max_output_bytes": 6, "timeout": 300}
    assert outcome("true", **generous) == (0, None, False, "first\n")
    assert outcome("echo", max_output_bytes=6) == (137, "output", False, "first\n")
    assert outcome("yes", max_output_bytes=9) == (137, "output", False, "first\ny\ny")
    assert outcome("probe hold 100 > /dev/null", max_memory_mb=32) == (137, "memory", False, "first\n")
    # The time of a daemon counts too, and it is killed with the rest.
    assert outcome(f"(setsid sh -c '{SPIN}' &); sleep 999", max_cpu_seconds=1) == (
        137,
        "cpu",
        False,
        "first\n",
    )
    assert outcome("sleep 999 | sleep 999", timeout=3) == (137, None, True, "first\n")
    wait_until(
        lambda: (
            run(sandbox, "ps | grep -c '[s]leep\\|[w]hile'; ls /sys/fs/cgroup | grep command-; true") == "0"
        )
    )

    spun = server.client.run(sandbox, ["sh", "-c", f"sh -c '{SPIN}'; true"], timeout=2)
    assert spun.cpu_seconds > 0.1 and spun.seconds >= 2
    told = server.try_cli("exec", "--max-output=2", sandbox.sandbox_id, "yes")
    assert (told.returncode, told.stdout) == (137, "y\n") and "limit on output" in told.stderr


def test_a_limit_holds_in_a_service_and_frees_it_of_no_restriction(server, tmp_path):
    sandbox = stacks.start(server, tmp_path, "services: {main: {image: tools, command: sleep 999}}")
    script = "mknod /disk b 254 0; head -c 1 /disk; probe hold 100"
    result = server.client.run(sandbox, script, max_memory_mb=32)
    assert (result.exceeded, "not permitted" in result.stderr) == ("memory", True)


def test_a_key_kills_its_command_even_before_it_arrives(server, sandbox):
    client = server.client
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.run, sandbox, "echo begun; touch /begun; sleep 999; true", key="../a b")
        wait_until(lambda: sandbox.files.exists("/begun"))
        assert client.kill_command(sandbox, "../a b")
        assert (waiting.result().exit_code, waiting.result().stdout) == (137, "begun\n")
    assert "No program" in server.try_cli("cancel", sandbox.sandbox_id, "late").stderr
    assert client.run(sandbox, "touch /ran", key="late").exit_code == 137
    assert not sandbox.files.exists("/ran")


def test_a_sandboxs_deadline_discards_nothing_that_was_printed(server, sandbox):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.client.run, sandbox, "echo out; echo err >&2; touch /begun; sleep 999")
        wait_until(lambda: sandbox.files.exists("/begun"))
        sandbox.set_timeout(2)
        error = waiting.exception()
    assert (type(error), error.reason, error.stdout, error.stderr) == (
        aenv.SandboxEnded,
        "timeout",
        "out\n",
        "err\n",
    )
    assert sorted(server.client.record(sandbox)["commands"][0]["output"].split()) == ["err", "out"]
