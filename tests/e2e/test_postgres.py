"""Databases as operators have them: with TLS, behind a pooler, and with a standby."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import certificates
import pytest
from harness import Server, run, wait_until
from postgres import Postgres, pooled

pytestmark = [pytest.mark.vmm_neutral, pytest.mark.one_node]


def test_tls_lets_in_what_psql_does(server, tmp_path):
    own, other = (certificates.self_signed(tmp_path, name, "DNS:localhost") for name in ("own", "other"))
    env = {"HOME": str(tmp_path), "AENV_HOME": str(tmp_path), "AENV_STORE": str(tmp_path)}

    def verdicts(case):
        host, query, variables = case
        url = f"postgres://aenv@{host}:{postgres.port}/postgres?{query}"
        psql = subprocess.run(["psql", url, "-c", ""], env=os.environ | env | variables, capture_output=True)
        checks = server.try_cli("doctor", env=env | variables | {"AENV_CATALOG": url}).stdout
        status = next(check["status"] for check in json.loads(checks) if check["name"] == "catalog")
        return psql.returncode == 0, status == "ok"

    allowed = [
        ("127.0.0.1", "sslmode=require", {}),
        ("127.0.0.1", f"sslmode=verify-ca&sslrootcert={own[0]}", {}),
        ("localhost", "sslmode=verify-full", {"PGSSLROOTCERT": str(own[0])}),
    ]
    refused = [
        ("localhost", f"sslmode=require&sslrootcert={other[0]}", {}),
        ("localhost", f"sslmode=verify-full&sslrootcert={other[0]}", {"SSL_CERT_FILE": str(own[0])}),
        ("127.0.0.1", f"sslmode=verify-full&sslrootcert={own[0]}", {}),
        ("localhost", "", {"PGSSLMODE": "verify_full"}),
    ]
    with Postgres("ssl=on", f"ssl_cert_file={own[0]}", f"ssl_key_file={own[1]}") as postgres:
        assert list(map(verdicts, allowed)) == [(True, True)] * len(allowed)
        assert list(map(verdicts, refused)) == [(False, False)] * len(refused)


@pytest.mark.parametrize("tracks_statements", [False, True])
def test_a_node_works_behind_pgbouncer_and_finds_the_host_that_takes_writes(
    server, target, tools, tmp_path, tracks_statements
):
    def live(_):
        run(sandbox := node.create("tools"), "touch /kept")
        sandbox.pause()
        assert run(node.attach(sandbox.sandbox_id), "ls /kept") == "/kept"
        sandbox.kill()

    with (
        Postgres() as primary,
        Postgres() as standby,
        pooled(target, primary, tmp_path, tracks_statements) as pooler,
    ):
        standby.ask("ALTER DATABASE postgres SET default_transaction_read_only = on")
        url = pooler.replace("@", f"@127.0.0.1:1,127.0.0.1:{standby.port},")
        env = {"AENV_CATALOG": url, "AENV_STORE": str(tmp_path / "store"), "AENV_SPARES": "0"}
        node = Server(server.program, tmp_path / "home", server.vmm, server.disk_export, env)
        node.start()
        try:
            node.cli("pull", f"oci:{tools}", "--name", "tools")
            node.cli("quota", "set", "default", "--running", "1000")
            with ThreadPoolExecutor(3) as threads:
                list(threads.map(live, range(3)))
            wait_until(lambda: primary.ask("SELECT COUNT(*) FROM reservations") == ["0"])
        finally:
            node.stop()
        assert primary.ask("SELECT COUNT(*) FROM endings") == ["3"]
        prepared = "SELECT COUNT(*) > 0 FROM pg_prepared_statements WHERE statement LIKE '%sandboxes%'"
        # Each query goes to the next of the pooler's connections.
        seen = subprocess.check_output(["psql", "-XqAt", pooler, *["-c", prepared] * 20], text=True)
        assert ("t" in seen) == tracks_statements
