"""A real PostgreSQL."""

import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from harness import free_port, wait_until

SCRIPT = Path(__file__).parents[2] / "scripts/postgres"


class Postgres:
    def __init__(self):
        # pytest's directories are too deep for a socket.
        self.directory, self.port = Path(tempfile.mkdtemp()), free_port()
        self.url = f"postgres://aenv@127.0.0.1:{self.port}/postgres"

    def __enter__(self):
        self.start()
        self.ask("CREATE EXTENSION pg_stat_statements")
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)

    def start(self):
        options = ["-h", "127.0.0.1", "-p", str(self.port), "-c", "log_min_messages=panic"]
        options += ["-c", "shared_preload_libraries=pg_stat_statements"]
        self.process = subprocess.Popen([SCRIPT, self.directory, *options])

        def is_ready():
            assert self.process.poll() is None, "PostgreSQL exited"
            return subprocess.run(["pg_isready", "--quiet", "--dbname", self.url]).returncode == 0

        wait_until(is_ready)

    def stop(self):
        """As in a crash: its next start replays its log."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def ask(self, query):
        return subprocess.check_output(["psql", "-XqAt", self.url, "-c", query], text=True).splitlines()
