"""Keys, what each project sees, and where secrets go."""

import array
import contextlib
import json
import mmap
import os
import random
import re
import secrets
import sqlite3
import subprocess
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from urllib.request import Request, urlopen

import overlaybd
import pytest
import registry
from e2b import Template
from harness import fork, run, start
from images import digest, entry, layer, layout
from projects import project

pytestmark = pytest.mark.vmm_neutral

OPERATORS = tuple(f"/aenv/v1/{name}" for name in ("keys", "projects", "node", "store", "sandboxes/{id}/move"))
OPERATORS += ("/metrics",)
# Every route finds in this the fields that it needs.
BODY = {
    "image": "tools",
    "path": "/kit",
    "timeout": 60,
    "pausedRetentionSeconds": 60,
    "fromTemplate": "tools",
    "snapshotID": "tools",
}
BODY |= {"idleSeconds": 60, "key": "k", "argv": ["true"], "maxBytes": 1 << 20, "value": "v"}


@pytest.fixture
def red(server, tools):
    with project(server, tools) as own:
        yield own


@pytest.fixture
def blue(server):
    with project(server) as own:
        yield own


def routes(server):
    """All of them, so that a new one is tested unasked."""
    paths = server.api("GET", "/openapi.json").json["paths"]
    return [(method.upper(), path) for path, methods in paths.items() for method in methods]


def target_of(url):
    return urlsplit(url)._replace(scheme="", netloc="").geturl()


def test_a_key_is_shown_once_and_ends_when_it_is_revoked(server):
    key = server.cli("key", "create", "CI")
    assert re.fullmatch("e2b_[0-9a-f]{40}", key)
    assert "already" in server.refusal("key", "create", "ci", "--project", "other")
    assert "letters, digits" in server.refusal("key", "create", "fine", "--project", "a/b")
    [listed] = [own for own in json.loads(server.cli("key", "list")) if own["name"] == "ci"]
    assert (set(listed), listed["project"]) == ({"name", "project", "createdAt"}, "default")
    assert b"default" in server.catalog_bytes() and key[4:].encode() not in server.catalog_bytes()

    # It shares the operator's project, and not the operator's powers.
    assert server.api("GET", "/aenv/v1/templates/tools", key=key).status == 200
    guarded = [(method, path) for method, path in routes(server) if path.startswith(OPERATORS)]
    statuses = {server.api(method, re.sub("{.*?}", "x", path), key=key).status for method, path in guarded}
    assert statuses == {403}

    upload = target_of(server.api("GET", "/templates/any/files/hash", key=key).json["url"])
    assert server.api("PUT", upload, b"tar", key="").status == 200
    assert server.api("PUT", re.sub("by=.*?&", "", upload), b"tar", key="").status == 403
    server.cli("key", "revoke", "ci")
    server.cli("key", "create", "ci")
    assert server.api("GET", "/v2/sandboxes", key=key).status == 401
    assert server.api("PUT", upload, b"tar", key="").status == 403
    server.cli("key", "revoke", "ci")
    assert "aenv key list" in server.refusal("key", "revoke", "ci")


def test_to_one_project_anothers_things_do_not_exist(server, red, blue):
    once = {"Idempotency-Key": "same"}
    sandbox = red.api("POST", "/v2/sandboxes", {"templateID": "tools"}, once).json["sandboxID"]
    snapshot = red.api("POST", f"/sandboxes/{sandbox}/snapshots", {"name": "saved"}).json["snapshotID"]
    build = Template.build(
        Template().from_template("tools"), "app", tags=["default", "v1"], **red.sdk
    ).build_id
    lists = "/sandboxes", "/v2/sandboxes", "/snapshots", "/templates", "/v2/templates", "/aenv/v1/templates"
    before = [red.api("GET", path).json for path in lists]

    def answer(method, path, thing, build):
        path = re.sub("{id}|{alias}", thing, path).replace("{build}", build)
        body = None if method == "GET" or path.endswith("network") else dict(BODY)
        while unknown := re.search(
            r'field "(\w+)" is unknown', str((reply := blue.api(method, path, body)).json)
        ):
            del body[unknown[1]]
        return reply.status, str(reply.json).replace(thing, "THING").replace(build, "THING")

    nothing = "0" * 24, re.sub("[0-9a-f]", "1", build)
    for method, path in routes(server):
        if re.search("{id}|{alias}", path) and "{hash}" not in path and not path.startswith(OPERATORS):
            missing = answer(method, path, *nothing)
            if path == "/events/sandboxes/{id}":
                assert answer(method, path, sandbox, build) == missing == (200, "[]")
                continue
            assert missing[0] == 404, (method, path, missing)
            for thing in sandbox, snapshot, "saved", "app", build:
                assert answer(method, path, thing, build) == missing, (method, path, thing)
    for thing in snapshot, "saved", "app:v1", f"app:{build}":
        # A name with a tag may also be an image's, and the suite cannot reach Docker Hub.
        assert (
            "was not found" in blue.api("POST", "/v2/sandboxes", {"templateID": thing}, once).json["message"]
        )
        assert blue.api("GET", f"/aenv/v1/tree?of={thing}").status == 404
        assert blue.api("POST", "/templates/tags", {"target": thing, "tags": ["v1"]}).status == 404
        assert blue.api("DELETE", "/templates/tags", {"name": thing, "tags": ["v1"]}).status == 404
    filtered = (
        f"/snapshots?sandboxID={sandbox}",
        "/snapshots?name=saved",
        f"/aenv/v1/templates?prefix={snapshot}",
    )
    assert all(blue.api("GET", path).json == [] for path in lists + filtered)
    assert blue.api("GET", f"/sandboxes/metrics?sandbox_ids={sandbox}").json == {"sandboxes": {}}
    assert server.api("GET", f"/sandboxes/{sandbox}").status == 404

    own = blue.api("POST", "/v3/templates", {"name": "app"}).json
    assert blue.api("DELETE", f"/aenv/v1/builds/{own['buildID']}").status == 204
    plan = {"stages": [{"base": {"template": snapshot}, "steps": []}], "defaults": {"env": {}}}
    assert blue.api("POST", "/aenv/v1/builds", {"name": "copy", "plan": plan}).status == 202
    assert "was not found" in blue.refusal("template", "watch", "copy")
    after = [red.api("GET", path).json for path in lists]
    assert [len(items) for items in after] == [1, 1, 1, 2, 2, 3] and after[:2] == before[:2]


@pytest.mark.one_node
@pytest.mark.slow
def test_projects_share_names_but_no_content_and_come_back_from_the_store(server, red, blue, tmp_path):
    tar = layer(entry("secret", random.randbytes(16)))
    red.cli("pull", f"oci:{layout(tmp_path / 'private', [tar], compressions=['plain'])}", "--name", "private")
    upload = target_of(red.api("GET", "/templates/any/files/hash").json["url"])
    assert server.api("PUT", upload, tar, key="").status == 200
    for own, has in (red, True), (blue, False):
        assert own.api("GET", f"/aenv/v1/layers/{digest(tar)}").json["present"] == has
        assert own.api("GET", "/templates/any/files/hash").json["present"] == has
        assert (own.api("GET", urlsplit(upload).path.replace("signed-", "")).status == 204) == has
    refused = blue.api("POST", "/aenv/v1/images", {"name": "guess", "layers": [digest(tar)]})
    assert (refused.status, "is missing" in refused.json["message"]) == (400, True)

    # With no image below it, only the project tells these steps apart.
    step = {"place": "1", "title": "mkdir", "action": {"make_directory": {"path": "/made", "owner": None}}}
    plan = {"stages": [{"base": "scratch", "steps": [step]}], "defaults": {"env": {}}}
    for own, mark in (red, "[running]"), (red, "[cached]"), (blue, "[running]"):
        assert own.api("POST", "/aenv/v1/builds", {"name": "app", "plan": plan}).status == 202
        own.cli("template", "watch", "app")
        assert own.api("GET", "/aenv/v1/builds/app").json["lines"] == [f"{mark} mkdir"]

    red.create().pause()
    server.settle()
    before = [(own.cli("template", "list"), own.sandboxes()) for own in (red, blue)]
    with contextlib.closing(sqlite3.connect(server.home / "catalog/catalog.db")) as catalog, catalog:
        for table in "names", "templates", "sandboxes":
            catalog.execute(f"DELETE FROM {table} WHERE project IN (?, ?)", (red.name, blue.name))
    assert json.loads(server.cli("store", "reindex")) == {"templates": 5, "sandboxes": 1, "damaged": 0}
    assert [(own.cli("template", "list"), own.sandboxes()) for own in (red, blue)] == before


@pytest.mark.one_node
def test_a_saved_login_serves_only_the_project_that_gave_it(server, red, blue, target, tmp_path):
    subprocess.run(
        ["mkfs.ext4", "-q", "-b", "4096", tmp_path / "disk", "1M"], check=True, capture_output=True
    )
    disk = (tmp_path / "disk").read_bytes()
    blob = overlaybd.zstd_zfile(overlaybd.lsmt(disk, bytes(len(disk))))
    image = layout(tmp_path / "lazy", [blob], compressions=["plain"], annotate=overlaybd.annotations)
    logins = server.home / "secrets/registries"
    with registry.running(target, tmp_path) as host:
        registry.push(image, f"{host}/private/lazy", "--preserve-digests", "--dest-compress=false")
        before, login = set(logins.glob("*")), registry.logged_in(host, tmp_path)
        red.cli("pull", f"{host}/private/lazy", env=login)
        assert "denied" in blue.refusal("pull", f"{host}/private/lazy")
        blue.cli("pull", f"{host}/private/lazy", env=login)
        assert len(set(logins.glob("*")) - before) == 2


def test_a_sandboxs_tokens_open_no_other(server):
    parent = server.create("tools", network={"allow_public_traffic": False})
    parent.files.write("/file", "null")
    family = [parent, *fork(parent, 2)]
    views = [server.api("GET", f"/sandboxes/{sandbox.sandbox_id}").json for sandbox in family]
    for holder, view in zip(family, views, strict=True):
        signed = target_of(holder.download_url("/file"))
        access, traffic = view["envdAccessToken"], view["trafficAccessToken"]
        for sandbox in family:

            def status(port, path, headers, to=sandbox.sandbox_id):
                # With the operator's key, which opens neither the agent nor a port.
                address = {"E2b-Sandbox-Id": to, "E2b-Sandbox-Port": port}
                return server.api("GET", path, headers=address | headers).status

            statuses = [
                status(49983, "/files?path=/file", {"X-Access-Token": access}),
                status(49983, signed, {}),
                # Nothing listens there, which only a request that is let in learns.
                status(9, "/", {"E2B-Traffic-Access-Token": traffic}),
            ]
            assert statuses == ([200, 200, 502] if sandbox is holder else [401, 401, 403])
            assert status(49983, "/files?path=/file", {"X-Access-Token": traffic}) == 401
            assert status(9, "/", {"E2B-Traffic-Access-Token": access}) == 403
        assert server.api("GET", "/v2/sandboxes", key=access).status == 401


def written_memory(pid):
    """The pages that a process has made its own. Of a VMM, they hold all that its guest has written."""
    present, shared, pages = 1 << 63, 1 << 61, []
    with open(f"/proc/{pid}/pagemap", "rb", 0) as pagemap, open(f"/proc/{pid}/mem", "rb", 0) as memory:
        for span in re.findall(r"^(\w+)-(\w+) rw.p", Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE):
            first, end = (int(address, 16) // mmap.PAGESIZE for address in span)
            entries = array.array("Q", os.pread(pagemap.fileno(), 8 * (end - first), 8 * first))
            for page, flags in enumerate(entries, first):
                if flags & (present | shared) == present:
                    pages.append(os.pread(memory.fileno(), mmap.PAGESIZE, page * mmap.PAGESIZE))
    return b"".join(pages)


@contextlib.contextmanager
def logging_to(log, server, env):
    usual = server.env
    server.stop()
    try:
        server.env = usual | env
        with log.open("w") as output:
            server.start(stdout=output, stderr=output)
        yield
    finally:
        server.stop()
        server.env = usual
        server.start()


@pytest.mark.one_node
def test_no_secret_reaches_a_log_a_process_list_or_a_guest(server, tools, tmp_path):
    aws, mirror, password, harmless = (secrets.token_hex(16) for _ in range(4))
    env = {
        "AENV_API_KEY": server.key,
        "E2B_API_KEY": server.key,
        "AWS_SECRET_ACCESS_KEY": aws,
        "AENV_REGISTRY_MIRROR": f"127.0.0.1:1=http://someone:{mirror}@127.0.0.1:2",
    }
    with logging_to(tmp_path / "log", server, env), project(server, tools) as own:
        login = {"username": "someone", "password": password}
        pull = own.api("POST", "/aenv/v1/pulls", {"reference": "127.0.0.1:1/app", "credentials": login})
        assert pull.status == 503

        sandbox = own.create(envs={"HARMLESS": harmless}, network={"allow_public_traffic": False})
        view = own.api("GET", f"/sandboxes/{sandbox.sandbox_id}").json
        tokens = [server.key, own.key, view["envdAccessToken"], view["trafficAccessToken"]]
        start(sandbox, "probe serve 0.0.0.0:80")
        for token in tokens:
            headers = {"X-API-KEY": token, "X-Access-Token": token, "Authorization": f"Bearer {token}"}
            headers |= {
                "Host": sandbox.get_host(80),
                "E2B-Traffic-Access-Token": tokens[3],
                "X-Own": "passes",
            }
            seen = urlopen(Request(server.url, headers=headers)).read().decode()
            assert "passes" in seen and not any(token in seen for token in tokens)
            headers |= {"Host": sandbox.get_host(49983), "X-Access-Token": tokens[2]}
            assert server.api("GET", "/health", key=token, headers=headers).status == 204
        url = sandbox.download_url("/etc/passwd")
        assert b"root" in urlopen(url).read()
        signature = max(re.findall("[A-Za-z0-9]+", parse_qs(urlsplit(url).query)["signature"][0]), key=len)

        processes = server.processes()
        places = {
            "the guest": written_memory(processes[sandbox.sandbox_id]),
            "its environment": run(sandbox, "env; cat /proc/cmdline /proc/1/environ").encode(),
            "its log": own.cli("logs", sandbox.sandbox_id).encode(),
            "a refusal": pull.json["message"].encode(),
            "the help": server.cli("serve", "--help", env=env).encode(),
            "the server's log": (tmp_path / "log").read_bytes(),
        }
        places |= {
            f"{role}'s arguments": Path(f"/proc/{pid}/cmdline").read_bytes()
            for role, pid in processes.items()
        }
        places["the volume server's log"] = (server.home / "run/volumes/log").read_bytes()
        assert harmless.encode() in places["the guest"] and own.name.encode() in places["the server's log"]
        kept = [*tokens, aws, mirror, password, signature]
        assert [
            (place, secret) for place, seen in places.items() for secret in kept if secret.encode() in seen
        ] == []
        assert server.key.encode() not in Path(f"/proc/{processes['volume-server']}/environ").read_bytes()
