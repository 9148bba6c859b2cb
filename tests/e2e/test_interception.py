"""What the egress proxy does: rules by name, headers with secrets, and SOCKS."""

import contextlib
import signal
import socket
import subprocess

import pytest
from e2b import ALL_TRAFFIC, Sandbox, Secret, SecretException, SecretNotFoundException
from harness import fork, run, start, wait_until
from projects import project
from sites import API, IMPOSTOR, OTHER, curl_image
from world import HOST, ONE, PORT, PRIVATE, THREE, TWO

pytestmark = pytest.mark.vmm_neutral
KEY = "sk-" + "sesame" * 4
ONLY_API = {"allow_out": [API], "deny_out": [ALL_TRAFFIC]}


@pytest.fixture(scope="module", autouse=True)
def web(server, probe, authority, tmp_path_factory):
    server.cli("pull", f"oci:{curl_image(tmp_path_factory.mktemp('web'), probe, authority)}", "--name", "web")
    yield
    server.cli("template", "delete", "web")


@pytest.fixture
def secret():
    yield Secret.create("Model-Key", f"{KEY}\r\n")
    Secret.destroy("model-key")


def rules(domain=API, **headers):
    headers = headers or {"Authorization": "Bearer ${e2b.secrets.model-key}"}
    return {"rules": {domain: [{"transform": {"headers": headers}}]}}


def statuses(sandbox, *requests):
    """For each of curl's arguments, the reply's status, or 0 if there was none."""
    calls = (f"curl -s -o /dev/null -w '%{{http_code}} ' {request}" for request in requests)
    return [int(status) for status in run(sandbox, "; ".join(calls) + "; true", timeout=0).split()]


def at(name, scheme="https", port=443):
    """A request that looks nothing up."""
    return f"--resolve {name}:{port}:{ONE} {scheme}://{name}:{port}/"


def test_sites_that_share_an_address_are_judged_apart(server, sites):
    sandbox = server.create("web", network=ONLY_API)
    assert statuses(sandbox, f"https://{API}", f"http://{API}", f"http://{API}:8080") == [200] * 3
    others = at(OTHER), at(OTHER, "http", 80), at(OTHER, "http", 8080), f"-k https://{ONE}", f"http://{ONE}"
    assert statuses(sandbox, *others) == [0, 403, 403, 0, 403]
    two = f"GET / HTTP/1.1\\r\\nHost: {API}\\r\\n\\r\\nGET / HTTP/1.1\\r\\nHost: {OTHER}\\r\\n\\r\\n"
    assert run(sandbox, f"printf '{two}' | nc {API} 80 | grep -o '^HTTP/1.1 ...' | cut -c 10-") == "200\n403"
    upgrade = (
        f"GET / HTTP/1.1\\r\\nHost: {API}\\r\\nConnection: upgrade\\r\\nUpgrade: echo\\r\\n\\r\\nping\\n"
    )
    assert run(sandbox, f"printf '{upgrade}' | nc {API} 80 | tail -n 1") == "ping"
    assert set(sites.header("Host")) == {API, f"{API}:8080"}

    sandbox.update_network({"deny_out": [OTHER]})
    assert statuses(sandbox, f"https://{API}", at(OTHER), at(OTHER, "http", 80)) == [200, 0, 403]
    sandbox.update_network({"allow_out": [f"{API}:443", f"{TWO}:{PORT}"], "deny_out": [ALL_TRAFFIC]})
    assert statuses(sandbox, f"https://{API}", f"http://{API}", f"-k https://{TWO}") == [200, 0, 0]
    assert run(sandbox, f"probe dial {TWO}:{PORT} {API}:{PORT}").split() == [HOST, "refused"]
    sandbox.kill()
    refused = {
        event["subject"] for event in server.client.record(sandbox)["events"] if event["kind"] == "refused"
    }
    assert {f"{OTHER}:443", f"{OTHER}:80"} <= refused


def test_a_secret_reaches_its_host_and_no_other(server, sites, secret):
    sandbox = server.create("web", network={"rules": rules()["rules"] | rules(IMPOSTOR)["rules"]})
    assert statuses(sandbox, f"-H 'authorization: own' https://{API}", f"-L https://{API}/redirect") == [
        200,
        200,
    ]
    assert sites.header("Authorization") == [f"Bearer {KEY}", f"Bearer {KEY}", None]
    tricks = [
        f"-H 'Host: {OTHER}' https://{API}",
        f"--request-target https://{OTHER}/ https://{API}",
        f"-X TRACE https://{API}",
        f"https://{IMPOSTOR}",
        f"--resolve {API}:443:{TWO} https://{API}",
        f"-H 'Host: {API}' https://{OTHER}",
        f"http://{API}",
    ]
    assert statuses(sandbox, *tricks) == [421, 400, 405, 502, 502, 200, 200]
    assert sites.header("Authorization") == [None, None]

    process, first = start(sandbox, f"curl -sN https://{API}/stream")
    assert first == "first\n", "it came while the reply was unfinished"
    sites.go_on.set()
    assert process.wait().stdout == "first\nlast\n"

    assert Secret.update(secret.secret_id, "second").version == 2
    snapshot = sandbox.create_snapshot().snapshot_id
    sandbox.pause()
    copies = sandbox.connect(), *fork(sandbox), server.create(snapshot)
    assert [statuses(copy, f"https://{API}") for copy in copies] == [[200]] * 3
    assert sites.header("Authorization")[1:] == ["Bearer second"] * 3
    assert sandbox.get_info().network["rules"][API] == rules()["rules"][API]

    Secret.destroy("model-key")
    assert "there is no secret model-key" in run(sandbox, f"curl -s https://{API}") and not sites.requests
    sandbox.update_network({})
    for plain in sandbox, server.create(snapshot, network={"rules": {}}):
        assert run(plain, "env | grep -c -e _CA_ -e SSL_ || true") == "0"
    server.cli("template", "delete", snapshot)


def test_a_random_placeholder_works_only_for_a_guest_that_has_it(server, sites):
    hidden = Secret.create("hidden", KEY, randomized_placeholder=True)
    value = f"Bearer {Secret.fill(hidden)}"
    sandbox = server.create("web")
    sandbox.update_network(rules(Authorization=value, Plain="as given"))
    requests = f"-H 'Authorization: {value}'", "-H 'Authorization: Bearer guess'", ""
    assert statuses(sandbox, *(f"{header} https://{API}" for header in requests)) == [200] * 3
    assert sites.header("Authorization") == [f"Bearer {KEY}", None, None]
    assert sandbox.get_info().network["rules"] == rules(Plain="as given")["rules"]
    sandbox.update_network(rules(Authorization="${e2b.secrets.hidden}"))
    assert statuses(sandbox, f"https://{API}") == [502]
    assert Secret.destroy(hidden.secret_id)


def test_secrets_belong_to_their_project_and_no_reply_has_a_value(server, sites, secret, tools):
    assert (secret.name, secret.version, Secret.fill(secret)) == ("model-key", 1, "${e2b.secrets.model-key}")
    more = server.cli("secret", "set", "more", input="\ufeffvalue\r\n")
    assert more == server.cli("secret", "set", "more", input="other") == "${e2b.secrets.more}"
    pages = Secret.list(limit=1)
    assert [(it.name, it.version) for _ in range(2) for it in pages.next_items()] == [
        ("more", 2),
        ("model-key", 1),
    ]
    assert not pages.has_next and Secret.update("more", "third", {"a": "b"}).metadata == {"a": "b"}
    server.cli("secret", "delete", "more")
    assert not Secret.exists("more") and not Secret.destroy("more")
    with pytest.raises(SecretNotFoundException):
        Secret.get_info("more")
    with pytest.raises(SecretException, match="exists"):
        Secret.create("MODEL-KEY", "again")
    assert "12345" not in server.api("POST", "/secrets", {"name": "a", "value": 12345}).json["message"]
    with project(server, tools) as other:
        assert other.api("GET", f"/secrets/{secret.secret_id}").status == 404
        assert other.api("GET", "/secrets").json == []


@pytest.mark.one_node
@pytest.mark.long
def test_names_and_secrets_work_while_the_server_is_down_and_no_file_has_the_secret(server, sites, secret):
    sandbox = server.create(
        "web", network=ONLY_API | rules(Authorization="${e2b.secrets.model-key}", Literal=KEY)
    )
    loop = f"until [ -e /stop ]; do curl -s https://{API}; done"
    run(sandbox, f"({loop}) >/dev/null 2>&1 &")

    def arrives():
        sites.requests.clear()
        wait_until(lambda: len(sites.requests) > 1)
        return set(sites.header("Authorization")) == {KEY}

    server.stop(signal.SIGKILL)
    assert arrives()
    server.start()
    server.kill_helper("egress-server")
    assert arrives()
    server.reload()
    assert arrives() and statuses(sandbox, at(OTHER)) == [0]
    run(sandbox, "touch /stop")
    sandbox.pause()
    server.settle()
    search = subprocess.run(
        ["grep", "-rlaF", "-D", "skip", KEY, "--exclude-dir=volumes", server.home], capture_output=True
    )
    assert search.stdout == b""

    # Secrets outlast a change of the key that they are encrypted under.
    key_file = server.home / "secrets/api-key"
    old_key = key_file.read_text()
    for key in "e2b_" + "0" * 40, old_key:
        server.stop()
        key_file.write_text(key)
        server.start()
        sites.requests.clear()
        resumed = Sandbox.connect(sandbox.sandbox_id, api_key=key.strip())
        assert statuses(resumed, f"https://{API}") == [200]
        assert [(headers["Authorization"], headers["Literal"]) for _, headers, _ in sites.requests[-1:]] == [
            (KEY, KEY)
        ]


@contextlib.contextmanager
def microsocks(world):
    process = world.run(
        lambda: subprocess.Popen(["microsocks", "-i", TWO, "-p", "1080", "-b", TWO, "-u", "me", "-P", "pass"])
    )
    try:
        yield {"address": f"{TWO}:1080", "username": "me", "password": "pass"}
    finally:
        process.terminate()
        process.wait()


def test_all_tcp_goes_through_a_socks_proxy_or_nowhere(server, world, sites, secret, authority):
    with microsocks(world) as proxy:
        sandbox = server.create("web", network={"egress_proxy": proxy, "deny_out": [THREE]})
        peers = f"probe dial {ONE}:{PORT} {THREE}:{PORT} {PRIVATE}:{PORT}"
        assert run(sandbox, peers).split() == [TWO, "refused", "refused"]
        assert sandbox.get_info().network["egress_proxy"] == {"address": proxy["address"], "username": "me"}
    assert statuses(sandbox, f"http://{ONE}") == [0]

    tls = {"server_name": "socks.site.test", "ca_cert": authority[0].read_text().replace("\n", "\r\n")}
    proxy |= {"address": f"{THREE}:1080", "tls": tls}
    sandbox.update_network({"egress_proxy": proxy} | rules())
    assert statuses(sandbox, f"https://{API}", f"http://{OTHER}:8080") == [200, 200]
    assert sites.tunnels == [("me", "pass", API, 443), ("me", "pass", ONE, 8080)]
    assert sites.header("Authorization") == [f"Bearer {KEY}", None]
    sandbox.update_network({"egress_proxy": proxy | {"tls": tls | {"server_name": "elsewhere.test"}}})
    assert statuses(sandbox, f"http://{API}") == [0] and len(sites.tunnels) == 2


def test_a_sandbox_asks_the_resolvers_that_it_names_or_none(server, world, sites):
    sandbox = server.create("web", network=ONLY_API | {"dns_servers": []})
    assert statuses(sandbox, f"https://{API}", at(API), at(OTHER)) == [0, 200, 0]

    options = f"--no-daemon --conf-file=/dev/null --no-resolv --bind-interfaces --listen-address={THREE}"
    own = world.run(lambda: subprocess.Popen(["dnsmasq", *options.split(), f"--address=/own.test/{TWO}"]))
    try:
        sandbox.update_network({"allow_out": ["own.test"], "deny_out": [ALL_TRAFFIC], "dns_servers": [THREE]})
        wait_until(lambda: run(sandbox, f"probe dial own.test:{PORT} {THREE}:{PORT}").split() == [HOST, HOST])
    finally:
        own.terminate()
        own.wait()


@pytest.mark.one_node
def test_the_operator_can_open_one_port(server, world):
    with server.restarted_with("--open-range", f"{PRIVATE}:{PORT},{HOST}:{PORT}"):
        sandbox = server.create("tools")
        with world.run(lambda: socket.create_server((PRIVATE, PORT + 1))):
            ports = f"{PRIVATE}:{PORT} {HOST}:{PORT} {PRIVATE}:{PORT + 1}"
            first, second, other = run(sandbox, f"probe dial {ports}").split()
        assert first[0].isdigit() and second[0].isdigit() and other == "refused"
        sandbox.kill()
