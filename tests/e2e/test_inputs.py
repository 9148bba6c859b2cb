"""Requests that are too large, too slow or from nobody, and writes that fail. Only the sender suffers."""

import base64
import contextlib
import gzip
import os
import socket
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote
from urllib.request import urlopen

import images
import pytest
from e2b import BuildException, InvalidArgumentException, NotEnoughSpaceException, Sandbox, Template
from harness import run, wait_until

pytestmark = pytest.mark.vmm_neutral
LONGEST_VALUE = (128 << 10) - len("A=\0")
# More than the server converts at once, on any host.
STALLED = 20


def create(server, template, env):
    return server.api("POST", "/v2/sandboxes", {"templateID": template, "envVars": env})


def test_a_variable_that_doubles_fails_its_build():
    # Enough for 64 MiB, so that a server with no bound fails this test and spares the host.
    template = Template().from_template("tools").set_envs({"A": "x" * 16})
    for _ in range(22):
        template = template.set_envs({"A": "$A$A"})
    with pytest.raises(BuildException, match="step 14: .* 128 KiB"):
        Template.build_in_background(template, "doubled")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("ARG A=xxxxxxxxxxxxxxxx\n" + "ARG A=$A$A\n" * 22, "line 15: in $A$A: a value is over the limit"),
        ("ENV A=" + "${B:-" * 100_000, "32 deep"),
        ("".join(f"FROM s{number} AS s{number + 1}\n" for number in range(20_000)), "1000 steps"),
    ],
    ids=["doubling", "nesting", "stages"],
)
def test_a_dockerfile_that_is_too_much_is_refused(server, tmp_path, body, cause):
    (tmp_path / "Dockerfile").write_text(f"FROM tools AS s0\n{body}")
    assert cause in server.refusal("build", tmp_path, "--name", "too-much")


def test_variables_that_linux_would_refuse_are_refused_where_they_come_in(server, tmp_path):
    refused = create(server, "tools", {"A": "x" * (LONGEST_VALUE + 1)})
    assert refused.status == 400 and '"A" is over Linux\'s limit of 128 KiB' in refused.json["message"]
    image = images.layout(tmp_path, [images.layer()], {"Env": ["A=" + "x" * 200_000]})
    assert "128 KiB" in server.refusal("pull", f"oci:{image}")

    def large(names):
        return dict.fromkeys(names, "x" * LONGEST_VALUE)

    sandbox = server.create("tools", envs=large("ABCDE"))
    assert run(sandbox, "echo ${#E}") == str(LONGEST_VALUE)
    for command, envs, cause in [
        ("true", {"F": "x" * 200_000}, '"F" is over'),
        ("true", large("FGHIJKLMNOPQ"), "2 MiB together"),
        ("#" * 200_000, {}, "an argument of 200000 bytes"),
    ]:
        with pytest.raises(InvalidArgumentException, match=cause):
            run(sandbox, command, envs=envs)

    snapshot = sandbox.create_snapshot().snapshot_id
    refused = create(server, snapshot, large("FGHIJ"))
    assert refused.status == 400 and "with the template's variables" in refused.json["message"]
    heir = server.create(snapshot, envs=large("FGHIJ") | dict.fromkeys("ABC", ""))
    assert run(heir, "echo ${#A} ${#E} ${#J}") == f"0 {LONGEST_VALUE} {LONGEST_VALUE}"


def deep_layer(name, files):
    entries = (images.entry(f"{name}{number}/{'d/' * 499}f") for number in range(files))
    return gzip.compress(images.layer(*entries))


def upload(server, blob):
    return server.api("PUT", f"/aenv/v1/layers/{images.digest(blob)}", blob)


@pytest.mark.one_node
def test_deep_layers_are_refused_and_their_memory_comes_back(server):
    before = server.memory_kib("RssAnon")
    with ThreadPoolExecutor() as pool:
        for reply in pool.map(lambda name: upload(server, deep_layer(name, 250)), "abc"):
            assert reply.status == 400 and "directories that its tar does not list" in reply.json["message"]
    # Each of them held 70 MiB.
    assert server.memory_kib("RssAnon") - before < 40 << 10


@contextlib.contextmanager
def unfinished(server, method, path, headers, body):
    """Sends all of a request but its last byte."""
    with socket.create_connection((server.host, server.port)) as connection:
        headers = {"Host": server.host, "Content-Length": len(body), **headers}
        lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        connection.sendall("\r\n".join([*lines, "", ""]).encode() + body[:-1])
        yield connection


def test_stalled_uploads_hold_up_no_other_even_of_the_same_layer(server):
    blobs = [images.layer(images.entry("file", os.urandom(2000))) for _ in range(STALLED + 1)]
    key = {"X-API-KEY": server.key}
    with contextlib.ExitStack() as stack:
        stalled = [
            stack.enter_context(
                unfinished(server, "PUT", f"/aenv/v1/layers/{images.digest(blob)}", key, blob)
            )
            for blob in blobs[:-1]
        ]
        assert [upload(server, blob).status for blob in (blobs[-1], blobs[0])] == [204, 204]
        # None of them had to time out for that.
        for connection, blob in zip(stalled, blobs, strict=False):
            connection.sendall(blob[-1:])
            assert connection.recv(12) == b"HTTP/1.1 204"


def test_a_stalled_registry_holds_up_no_upload(server, tmp_path):
    tars = [images.layer(images.entry("file", os.urandom(2000))) for _ in range(STALLED)]
    image, asked, released = images.layout(tmp_path, tars, compressions=["plain"]), [], threading.Event()
    (manifest,) = (path for path in image.glob("blobs/*/*") if b"schemaVersion" in path.read_bytes())

    class Registry(BaseHTTPRequestHandler):
        def do_GET(self):
            path = manifest.with_name(self.path.split(":")[-1]) if "/blobs/" in self.path else manifest
            content = path.read_bytes()
            self.send_response(200)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            if content in tars:
                asked.append(content)
                released.wait()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as registry, ThreadPoolExecutor() as pool:
        pool.submit(registry.serve_forever)
        try:
            pull = pool.submit(server.cli, "pull", f"127.0.0.1:{registry.server_port}/slow", "--name", "slow")
            wait_until(lambda: len(asked) >= 4)
            assert upload(server, asked[0]).status == 204
            assert len(set(asked)) == len(asked), "no download had to time out for that"
            released.set()
            assert pull.result() == "slow"
        finally:
            released.set()
            registry.shutdown()


@contextlib.contextmanager
def copies_of(server, paused, count):
    """Only records, in a project that nobody lists. Pausing that many sandboxes would take an hour."""
    with contextlib.closing(sqlite3.connect(server.home / "catalog/catalog.db", timeout=60)) as catalog:
        catalog.row_factory = sqlite3.Row
        row = dict(catalog.execute("SELECT * FROM sandboxes WHERE id = ?", [paused.sandbox_id]).fetchone())
        own = (
            {"id": f"copy{n}", "access_token": os.urandom(32).hex(), "project": "copies"}
            for n in range(count)
        )
        insert = f"INSERT INTO sandboxes VALUES ({', '.join(f':{column}' for column in row)})"
        with catalog:
            catalog.executemany(insert, (row | columns for columns in own))
        try:
            yield
        finally:
            with catalog:
                catalog.execute("DELETE FROM sandboxes WHERE project = 'copies'")


@pytest.mark.one_node
@pytest.mark.long
def test_wrong_signatures_wait_for_each_other_and_hold_up_no_key(server):
    sandbox = server.create("tools", lifecycle={"on_timeout": "pause", "auto_resume": True})
    sandbox.files.write("/file", "signed")
    url = sandbox.download_url("/file")
    sandbox.pause()
    wrong = "/files?signature=" + quote("v1_" + base64.b64encode(bytes(32)).decode().rstrip("="))
    answers, done = [], threading.Event()

    def flood():
        while not done.is_set():
            answers.append(server.api("GET", wrong, key="").status)

    with copies_of(server, sandbox, 2000), ThreadPoolExecutor(32) as pool:
        floods = [pool.submit(flood) for _ in range(32)]
        try:
            wait_until(lambda: answers)
            before = len(answers)
            for _ in range(10):
                assert server.describe(sandbox)["state"] == "paused"
            assert len(answers) - before < 5 * len(floods), "each call waited for the whole flood"
            assert urlopen(url).read() == b"signed"
        finally:
            done.set()
    assert [flood.result() for flood in floods] and set(answers) <= {401, 429}
    sandbox.kill()
    assert server.api("GET", url.removeprefix(server.url), key="").status == 401


def test_a_write_that_finds_no_space_leaves_the_old_file(server, tmp_path):
    box = server.cli("start", "-d", "tools", "--disk", "64")
    sandbox = Sandbox.connect(box)
    files = sandbox.files
    files.write("/old", "whole", metadata={"kept": "yes"})
    run(
        sandbox,
        "cat /dev/zero > /filler; truncate -s $(($(stat -c %s /filler) - (4 << 20))) /filler; sync",
        timeout=0,
    )
    for path in "/old", "/new", "/etc/passwd":
        with pytest.raises(NotEnoughSpaceException):
            files.write(path, b"x" * (6 << 20), metadata={"lost": "yes"})
    (tmp_path / "large").write_bytes(b"x" * (6 << 20))
    assert "No space" in server.refusal("upload", box, tmp_path / "large", "/old")
    assert (files.read("/old"), files.get_info("/old").metadata) == ("whole", {"kept": "yes"})
    assert not files.exists("/new") and files.read("/etc/passwd").startswith("root:")

    # The new content needs room only once, and none if it is small and the old file is larger.
    files.write("/old", b"y" * (3 << 20))
    run(sandbox, "cat /dev/zero >> /filler; true", timeout=0)
    files.write("/old", "small")
    run(sandbox, "cat /dev/zero >> /filler; true", timeout=0)
    with pytest.raises(NotEnoughSpaceException):
        files.write("/old", b"z" * (1 << 20))
    assert files.read("/old") == "small"


def test_a_write_that_breaks_off_changes_nothing_and_one_that_ends_keeps_the_file(server, sandbox):
    files = sandbox.files
    files.write("/srv/file", "whole", user="app")
    run(sandbox, "cd /srv; chmod 750 file; ln file hard; ln -s file soft; mkfifo fifo")
    watch = files.watch_dir("/srv")
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}
    for path, opened in ("/srv/file", "(deleted)"), ("/tmp/new", "/tmp/new"):

        def is_receiving(opened=opened):
            return opened in run(sandbox, "ls -l /proc/1/fd || true")

        with unfinished(server, "POST", f"/files?path={path}", headers, b"x" * (2 << 20)):
            wait_until(lambda: is_receiving() or files.read("/srv/file") != "whole")
        wait_until(lambda: not is_receiving())
    assert files.read("/srv/file") == "whole" and not files.exists("/tmp/new")
    assert watch.get_new_events() == []

    files.write("/srv/soft", "new", user="app")
    assert {(event.name, event.type.value) for event in watch.get_new_events()} == {
        ("file", "write"),
        ("file", "chmod"),
    }
    assert run(sandbox, "cd /srv; cat hard; stat -c ' %a %U %h' file; readlink soft") == "new 750 app 2\nfile"
    reader = sandbox.commands.run("cat /srv/fifo", background=True)
    files.write("/srv/fifo", "through")
    files.write("/dev/null", "gone")
    assert reader.wait().stdout == "through"
