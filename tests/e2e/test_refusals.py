"""Bad requests get E2B's form of error, which names the field or the limit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.vmm_neutral


def assert_refused(reply, status, cause):
    assert (reply.status, reply.json["code"], reply.headers["Should-Retry"]) == (status, status, "false"), (
        reply.json
    )
    assert cause in reply.json["message"]


def test_creates_that_are_wrong_or_ask_for_what_is_lacking(server):
    for options, cause in [
        ({"templateID": None}, "templateID"),
        ({"timeout": -1}, "timeout"),
        ({"timeout": 10**30}, "timeout"),
        ({"cpuCount": 0}, "1 to 32"),
        ({"diskSizeMB": 2**64}, "diskSizeMB"),
        ({"memoryMB": "much"}, "memoryMB"),
        ({"metadata": {"depth": 3}}, "metadata.depth"),
        ({"envVars": {"A=B": ""}}, "A=B"),
        ({"pausedRetentionSeconds": 0}, "pausedRetentionSeconds"),
        ({"autoPause": True, "autoPauseMemory": False, "autoResume": {"enabled": True}}, "choose one"),
        ({"volumeMounts": [{"name": "a", "path": "/a"}]}, "no volume named"),
        ({"volumeMounts": [{"name": "a", "path": "/a/../b"}]}, "no path for a volume"),
        ({"volumeMounts": [{"name": "a", "path": "/proc/a"}]}, "kernel's own files"),
        ({"metadata": {"aenv.readOnlyVolumes": "a"}}, "volumeMounts does not"),
        ({"denyOut": ["0.0.0.0/0"]}, "put it in network"),
        ({"network": {"allowOut": "a.test"}}, "network.allowOut"),
        ({"network": {"denyOut": ["a }; flush ruleset"]}}, "denyOut"),
        ({"network": {"denyOut": ["a.test"] * 1001}}, "limit of 1000"),
        ({"network": {"allowOut": ["2001:db8::/32"]}}, "IPv6"),
        ({"network": {"maskRequestHost": "a\r\nb: c"}}, "maskRequestHost"),
        ({"network": {"denyOut": ["a.test:80"]}}, "takes no port"),
        ({"network": {"egressProxy": {"address": "10.9.0.5:1080"}}}, "--open-range"),
        ({"network": {"egressProxy": {"address": "socks5://a.test:1080"}}}, "HOST:PORT"),
        ({"network": {"dnsServers": ["10.9.0.5"]}}, "--open-range"),
        ({"network": {"httpsPorts": [49983]}}, "httpsPorts"),
        ({"network": {"rules": {"*": []}}}, "write a domain"),
        ({"network": {"rules": {"a.test": [{"transform": {"headers": {"Host": "b"}}}]}}}, "cannot be set"),
        ({"network": {"rules": {"a.test": [{"transform": {"headers": {"A": "b\r\nC: d"}}}]}}}, "one line"),
        (
            {"network": {"rules": {"a.test": [{"transform": {"headers": {"A": "${e2b.secrets.a"}}}]}}},
            "malformed",
        ),
        ({"network": {"allowFutureThing": False}}, "allowFutureThing"),
    ]:
        assert_refused(server.api("POST", "/v2/sandboxes", {"templateID": "tools", **options}), 400, cause)
    assert server.api("GET", "/v2/sandboxes").json == []


def test_other_requests(server):
    for method, path, body, status, cause in [
        ("POST", "/v2/sandboxes", b"{", 400, "JSON"),
        ("POST", "/v2/sandboxes", b'{"templateID": "tools"} more', 400, "trailing"),
        ("POST", "/v2/sandboxes", b'{"timeout": 1e999}', 400, "timeout"),
        ("POST", "/v2/sandboxes", b" " * (20 << 20), 413, "2 MiB"),
        ("POST", "/v2/sandboxes", {}, 400, "templateID"),
        ("POST", "/sandboxes/nope/fork", {"count": 1000}, 400, "1 to 256"),
        ("PUT", "/sandboxes/nope/network", {"allowPublicTraffic": False}, 400, "allowPublicTraffic"),
        ("PUT", "/sandboxes/nope/paused-retention", {}, 400, "pausedRetentionSeconds"),
        ("POST", "/sandboxes/..%2F..%2Fetc/pause", None, 404, "was not found"),
        ("GET", "/v2/sandboxes?state=asleep", None, 400, "running or paused"),
        ("GET", "/v2/sandboxes?limit=0", None, 400, "limit"),
        ("GET", "/sandboxes/nope/metrics?start=soon", None, 400, "start"),
        ("POST", "/volumes", {"name": "a/b"}, 400, "letters, digits"),
        ("POST", "/secrets", {"name": "sec_a", "value": "b"}, 400, "sec_"),
        ("GET", "/events/sandboxes?types=killed", None, 400, "sandbox.lifecycle."),
        ("GET", "/teams", None, 501, "no route GET /teams"),
        ("PUT", "/snapshots", None, 405, "no route PUT /snapshots"),
    ]:
        assert_refused(server.api(method, path, body), status, cause)


@pytest.mark.usefixtures("tidied")
def test_schemathesis_finds_no_500_and_no_reply_that_the_document_lacks(server, sandbox, soak, tmp_path):
    paths = server.api("GET", "/openapi.json", key="").json["paths"]
    assert {"/v2/sandboxes", "/sandboxes/{id}/network", "/aenv/v1/pulls"} < set(paths)
    options = "--checks no_500,response_schema_conformance,content_type_conformance"
    options += " --phases coverage,fuzzing" if soak else " --phases coverage"
    options += " --mode all --max-examples 10 --seed 1 --generation-database none --suppress-health-check all"
    # After an earlier test's reindex, `store forget` waits 15 seconds for other servers.
    options += " --request-timeout 120"
    env = {
        "SCHEMATHESIS_HOOKS": "fuzz_hooks",
        "PYTHONPATH": Path(__file__).parent,
        "SANDBOX": sandbox.sandbox_id,
    }
    program = Path(sys.executable).with_name("schemathesis")
    command = [
        program,
        "run",
        f"{server.url}/openapi.json",
        "--header",
        f"X-API-KEY: {server.key}",
        *options.split(),
    ]
    subprocess.run(command, env=os.environ | env, cwd=tmp_path, check=True)
