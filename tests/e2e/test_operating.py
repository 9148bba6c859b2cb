"""What an operator sees: metrics, the log, the doctor, and systemd's notice."""

import json
import re
import socket
from pathlib import Path
from urllib.request import Request, urlopen

import pytest
from harness import Server, wait_until
from prometheus_client.parser import text_string_to_metric_families

pytestmark = [pytest.mark.vmm_neutral, pytest.mark.one_node]

DASHBOARD = Path(__file__).parents[2] / "deploy/grafana.json"


def scrape(server):
    request = Request(f"{server.url}/metrics", headers={"Authorization": f"Bearer {server.key}"})
    families = text_string_to_metric_families(urlopen(request).read().decode())
    return {(it.name, *it.labels.values()): it.value for family in families for it in family.samples}


def test_metrics_count_what_has_happened_and_have_all_that_the_dashboard_shows(server):
    before = scrape(server)
    server.create("tools").kill()
    server.create("tools")
    server.api("GET", "/sandboxes/nowhere")
    # A machine that warms the template up counts too, while it runs.
    after = wait_until(lambda: (now := scrape(server))["aenv_vms",] == 1 and now)
    for key, growth in {
        ("aenv_vms",): 1,
        ("aenv_memory_promised_bytes",): 1 << 30,
        ("aenv_sandboxes_ended_total", "killed"): 1,
        ("aenv_sandboxes_ended_total", "lost"): 0,
        ("aenv_requests_total", "404"): 1,
        ("aenv_operation_seconds_count", "create", "total"): 2,
        ("aenv_operation_seconds_bucket", "create", "total", "+Inf"): 2,
    }.items():
        assert after[key] - before.get(key, 0) == growth, key
    assert {*re.findall(r"aenv_\w+", json.dumps(json.loads(DASHBOARD.read_text())))} <= {
        name for name, *_ in after
    }

    bearer = {"Authorization": f"Bearer {server.key}"}
    assert server.api("GET", "/metrics", key="").status == 401
    with pytest.raises(OSError, match="401"):
        urlopen(Request(f"{server.url}/v2/sandboxes", headers=bearer))


def test_the_log_is_json_with_each_requests_id_and_systemd_hears_when_it_is_ready(server, tmp_path):
    env = {"AENV_LOG_FORMAT": "JSON", "NOTIFY_SOCKET": "@aenv-notice"}
    own = Server(server.program, tmp_path / "home", server.vmm, server.disk_export, env)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd, (tmp_path / "log").open("w") as log:
        systemd.bind("\0aenv-notice")
        own.start(stderr=log)
        try:
            assert systemd.recv(100) == b"READY=1"
            given = own.api("POST", "/aenv/v1/keys", {"name": "a"}, headers={"X-Request-ID": "mine-1"})
            made = own.api("DELETE", '/sandboxes/"?secret=1', headers={"X-Request-ID": 'not "plain"'})
        finally:
            own.stop()
    assert given.headers["X-Request-ID"] == "mine-1" and re.fullmatch(
        "[0-9a-f]{16}", made.headers["X-Request-ID"]
    )
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    told = [(it["span"]["id"], it.get("path"), it.get("status")) for it in lines if "span" in it]
    assert told == [
        ("mine-1", None, None),
        ("mine-1", "/aenv/v1/keys", 201),
        (made.headers["X-Request-ID"], '/sandboxes/"', 404),
    ]


def test_the_doctor_looks_at_the_store_and_the_catalog_that_the_server_would_use(server, tmp_path):
    def checks(**env):
        result = server.try_cli("doctor", env=env)
        return {it["name"]: (it["status"], it["detail"]) for it in json.loads(result.stdout)}

    found = checks(AENV_LISTEN="0.0.0.0:9")
    assert [found[name][0] for name in ("store", "catalog", "kernel")] == ["ok"] * 3
    assert found["config"][1] == "listens on 0.0.0.0:9" and found["catalog"][1].startswith("version ")
    assert (found["pvm"][1] == "this host does not use it") != Path("/sys/module/kvm_pvm").exists()

    named = checks(AENV_VMM="firecracker", AENV_DISK_EXPORT="ublk")
    for name in "kvm", "firecracker", "ublk":
        assert named[name][0] == found[name][0].replace("warning", "missing")

    (tmp_path / "file").touch()
    found = checks(
        AENV_STORE=str(tmp_path / "file/store"), AENV_CATALOG="postgres://me:secret@127.0.0.1:1/aenv"
    )
    assert found["store"][0] == found["catalog"][0] == "missing" and "is no directory" in found["store"][1]
    assert "secret" not in str(found)
