"""The command line on a real terminal."""

import fcntl
import os
import signal
import subprocess
import termios

import pytest
from harness import run, wait_until

pytestmark = pytest.mark.vmm_neutral


class Terminal:
    def __init__(self, server, *arguments):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.master, (31, 97))
        self.modes, self.screen = termios.tcgetattr(self.slave), b""
        self.process = subprocess.Popen(
            [server.program, "--home", server.home, *arguments],
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
            env=os.environ | {"TERM": "xterm"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, text):
        while text.encode() not in self.screen:
            self.screen += os.read(self.master, 4096)
        self.screen = self.screen.split(text.encode(), 1)[1]

    def is_raw(self):
        return not termios.tcgetattr(self.slave)[3] & (termios.ICANON | termios.ISIG | termios.ECHO)


def test_start_gives_a_raw_shell_that_follows_the_window_and_exits_with_its_status(server):
    terminal = Terminal(server, "start", "tools")
    terminal.expect("# ")
    wait_until(terminal.is_raw)
    terminal.type("stty size\r")
    terminal.expect("31 97")

    terminal.type("sh -c 'until stty size | grep 40; do usleep 100000; done; exec cat'\r")
    termios.tcsetwinsize(terminal.master, (40, 120))
    terminal.expect("40 120")
    # It reaches the guest's foreground program, and not the command line.
    terminal.type("\x03")
    terminal.expect("# ")
    terminal.type("exit $((6 * 7))\r")

    assert terminal.process.wait() == 42
    assert termios.tcgetattr(terminal.slave) == terminal.modes
    assert server.cli("ls") == "[]"


def test_cn_resumes_a_sandbox_and_leaves_it_running(server, sandbox):
    sandbox.pause()
    terminal = Terminal(server, "cn", "--user", "app", sandbox.sandbox_id[:8])
    terminal.expect("$ ")
    terminal.type("id -un > /tmp/who\r")
    terminal.expect("$ ")
    terminal.type("\x04")
    assert terminal.process.wait() == 0
    assert run(sandbox, "cat /tmp/who") == "app"


def test_closing_the_terminal_ends_the_sandbox_that_start_made(server):
    terminal = Terminal(server, "start", "tools")
    terminal.expect("# ")
    terminal.process.send_signal(signal.SIGHUP)
    terminal.process.wait()
    assert server.cli("ls") == "[]"


def test_a_transfer_shows_its_progress_only_on_a_terminal(server, sandbox, probe):
    terminal = Terminal(server, "upload", sandbox.sandbox_id, probe, "/tmp")
    terminal.expect("Uploading")
    assert terminal.process.wait() == 0
    assert server.try_cli("upload", sandbox.sandbox_id, probe, "/tmp").stderr == ""
