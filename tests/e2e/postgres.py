"""A real PostgreSQL."""

import contextlib
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from harness import free_port, wait_until

SCRIPT = Path(__file__).parents[2] / "scripts/postgres"


class Postgres:
    def __init__(self, *settings):
        self.settings = [part for setting in settings for part in ("-c", setting)]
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
        options += ["-c", "shared_preload_libraries=pg_stat_statements", *self.settings]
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


@contextlib.contextmanager
def pooled(target, postgres, directory, tracks_statements):
    """Yields the URL of a PgBouncer in transaction mode, which gives each transaction another connection."""
    port = free_port()
    (directory / "pgbouncer.ini").write_text(
        f"[databases]\npostgres = host=127.0.0.1 port={postgres.port} user=aenv\n[pgbouncer]\n"
        f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
        "pool_mode = transaction\nserver_round_robin = 1\nmin_pool_size = 4\n"
        + ("max_prepared_statements = 200\n" if tracks_statements else "")
    )
    program, newer = [target / "pgbouncer/usr/sbin/pgbouncer"], target / "newer-pgbouncer"
    if tracks_statements:
        libraries = newer / "usr/lib/x86_64-linux-gnu"
        program = [newer / "pgbouncer", "--library-path", libraries, newer / "usr/sbin/pgbouncer"]
    # It refuses to run as root.
    command = ["unshare", "--map-user=65534", *program, "--quiet"]
    url = f"postgres://aenv@127.0.0.1:{port}/postgres"
    with subprocess.Popen([*command, directory / "pgbouncer.ini"]) as process:
        try:
            wait_until(lambda: subprocess.run(["pg_isready", "--quiet", "--dbname", url]).returncode == 0)
            yield url
        finally:
            process.kill()
