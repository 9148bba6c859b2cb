"""`aenv build` and its relatives. What a Dockerfile means is what buildah makes of it."""

import base64
import bz2
import gzip
import hashlib
import lzma
import os
import re
import signal
import subprocess
import tarfile
from pathlib import Path

import buildah
import pytest
import registry
from e2b import Sandbox
from harness import run
from images import directory, entry, layer, layout, symlink, tools_layer
from world import ONE, PORT

pytestmark = pytest.mark.vmm_neutral

DOCKERFILES = Path(__file__).parent / "dockerfiles"
# Each builder and runtime has its own.
RUNTIME_FILES = {".", "./etc", "./etc/hosts", "./etc/hostname", "./etc/resolv.conf", "./run"}
RUNTIME_FILES |= {"./.dockerenv", "./etc/mtab"}


@pytest.fixture(scope="module")
def judge(target, tools, tmp_path_factory):
    if not (target / buildah.PROGRAM).exists():
        pytest.skip("buildah could not be installed from conda-forge")
    judge = buildah.Buildah(target / buildah.PROGRAM, tmp_path_factory.mktemp("buildah"))
    judge.add(tools, "tools")
    return judge


def archive(name):
    return layer(
        directory(name, 0o750, owner=(1000, 7)),
        entry(f"{name}/tool", b"tool", mode=0o4755, owner=(5, 6)),
        entry(f"{name}/same", kind=tarfile.LNKTYPE, linkname=f"{name}/tool", mode=0o4755, owner=(5, 6)),
        symlink(f"{name}/link", "../elsewhere"),
        entry(f"{name}/implied/{'long' * 40}", b"deep"),
    )


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    root = tmp_path_factory.mktemp("context")
    plain = ["notes.txt", "secret.txt", ".hidden", "with space/é.txt", "logs/old.log", "logs/keep.log"]
    files = {name: name.encode() for name in [*plain, "src/run.sh", "src/lib/a.py", "src/lib/a.pyc"]} | {
        ".dockerignore": b"# Not these.\n/secret.txt\n**/*.pyc\nlogs/*\n!logs/keep.log\n",
        "archives/plain": archive("plain"),
        "archives/gzip": gzip.compress(archive("gzip")),
        "archives/bzip2": bz2.compress(archive("bzip2")),
        "archives/xz": lzma.compress(archive("xz")),
        "archives/zstd": subprocess.check_output(["zstd", "-c"], input=archive("zstd")),
        "archives/not-a-tar.gz": gzip.compress(b"text"),
    }
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    (root / "src/empty").mkdir(0o700)
    (root / "src/run.sh").chmod(0o775)
    (root / "src/dangling").symlink_to("/nowhere")
    (root / "link-to-notes").symlink_to("notes.txt")
    os.chown(root / "notes.txt", 4321, 4321)
    return root


def tree(listing):
    """From `probe tree`: each path's type and mode, owner, attributes, content or target, and first name."""
    lines = (re.sub(r" mtime=\S+", "", line).split("\t", 1) for line in listing.splitlines())
    return {path: facts for path, facts in lines if path not in RUNTIME_FILES}


def settings(config):
    kept = {key: config.get(key) or None for key in ("User", "Entrypoint", "Cmd")}
    return kept | {"Env": sorted(config["Env"]), "WorkingDir": config["WorkingDir"] or "/"}


def steps(log):
    return re.findall(r"^\[(\w+)\] (\w+)", log, re.MULTILINE)


def write(root, dockerfile):
    (root / "Dockerfile").write_text(dockerfile)
    return root


def template_names(server):
    return {name for template in server.api("GET", "/aenv/v1/templates").json for name in template["names"]}


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("everyday", ["--build-arg=GREETING=hello"]),
        pytest.param("copies", [], marks=pytest.mark.slow),
        pytest.param("stages", ["--build-arg=BASE=tools", "--target=wanted"], marks=pytest.mark.slow),
        pytest.param("variables", ["--build-arg=GREETING=a b"], marks=pytest.mark.slow),
        pytest.param("filters", [], marks=pytest.mark.slow),
        pytest.param("heredocs", [], marks=pytest.mark.slow),
    ],
)
def test_the_result_is_what_buildah_makes(server, judge, probe, context, name, flags):
    dockerfile = DOCKERFILES / f"{name}.Dockerfile"
    root, config = judge.build(dockerfile, context, *flags)
    build = ["build", dockerfile, "--context", context, "--name", name, "--start-cmd=", *flags]
    assert server.cli(*build) == name

    seen = server.cli("exec", "--user=0", server.cli("start", "-d", name), "/bin/probe", "tree", "/")
    assert tree(seen) == tree(subprocess.check_output([probe, "tree", root], text=True))
    assert settings(server.api("GET", f"/aenv/v1/templates/{name}/config").json) == settings(config)

    (context / "notes.txt").touch()
    assert {how for how, _ in steps(server.try_cli(*build).stderr)} == {"cached"}


def test_a_script_runs_in_its_interpreter_and_has_its_cache(server, tmp_path):
    """In a chroot, buildah cannot run such a script."""
    script = """#!/bin/awk -f\nBEGIN { print "awk" >"/cache/a"; system("cat /cache/a; id -un") }"""
    write(tmp_path, f"FROM tools\nUSER app\nRUN --mount=type=cache,target=/cache,uid=1000 <<E\n{script}\nE")
    log = server.try_cli("build", tmp_path, "--name=script").stderr
    assert "\nawk\napp\n" in log
    disk = "for fd in /proc/1/fd/*; do [ -d $fd/upper ] && ls $fd/; done"
    assert "cache" not in run(server.create("script"), f"ls /; {disk}; true", user="root")


@pytest.mark.slow
def test_a_symbolic_mode_is_what_chmod_makes(server, context, tmp_path):
    """Neither buildah nor the judge's Docker takes one."""
    mode = "u=rwX,g=rX,o-r"
    write(tmp_path, f"FROM tools\nCOPY --chmod={mode} src /a\nCOPY src /b\nRUN chmod -R {mode} /b/[elr]*")
    server.cli("build", tmp_path, "--context", context, "--name=modes")
    sandbox = server.create("modes")
    copied, changed = (run(sandbox, "stat -c '%n %a' * */*", cwd=path) for path in ("/a", "/b"))
    assert copied == changed and "a.py 640" in copied


def test_a_secret_reaches_only_its_command_and_an_offline_step_reaches_nothing(server, world, tmp_path):
    fetch = f"timeout 9 probe follow {ONE}:{PORT} | wc -l"
    mounts = "--mount=type=secret,id=a,env=A --mount=type=secret,id=a"
    write(
        tmp_path,
        f"FROM tools\nRUN --network=none {mounts} (echo $A | md5sum; md5sum </run/secrets/a; {fetch}) >/out",
    )
    secret = os.urandom(16).hex()
    server.cli("build", tmp_path, "--name=secret", "--secret=id=a,env=TOKEN", env={"TOKEN": secret})
    sums = [hashlib.md5(text.encode()).hexdigest() for text in (f"{secret}\n", secret)]
    sandbox = server.create("secret")
    assert run(sandbox, "cat /out; echo $A; ls /run || true").split() == [sums[0], "-", sums[1], "-", "0"]
    stored = server.catalog_bytes() if server.nodes == [server] else b""
    assert secret.encode() not in stored and base64.b64encode(secret.encode()) not in stored


@pytest.mark.long
def test_a_command_starts_anew_from_the_disk_if_the_memory_does_not_fit(server, tmp_path):
    serve = "echo $(id -un) $PWD $WHO >>starts; exec httpd -f -p 8000"
    write(
        tmp_path,
        f"FROM tools\nENV WHO=build\nUSER app\nWORKDIR /srv\nCMD test $WHO != fail || exit 3; {serve}",
    )
    server.cli("build", tmp_path, "--name=warm", "--probe=8000")
    look = "wget -qO- 127.0.0.1:8000/starts; ls /kit/bin/probe || true"

    def start(*flags):
        return run(Sandbox.connect(server.cli("start", "-d", "warm", "--env=WHO=own", *flags)), look).split()

    assert start() == ["app", "/srv", "build"]
    assert start("--layer=tools:/kit") == ["app", "/srv", "build", "/kit/bin/probe"]
    assert start("--layer=tools:/kit", "--layer=tools") == ["app", "/srv", "own", "/kit/bin/probe"]
    assert start("--memory=256") == ["app", "/srv", "own"]
    server.kill_all()
    refusal = server.refusal("start", "-d", "warm", "--layer=tools", "--env=WHO=fail")
    assert (
        "ran anew" in refusal and "exit status 3" in refusal and server.api("GET", "/v2/sandboxes").json == []
    )


def test_a_failure_names_its_line_and_watch_repeats_it(server, tmp_path):
    write(tmp_path, "FROM tools\n\nRUN echo the cause \\\n  && exit 3\n")
    failure = server.refusal("build", tmp_path, "--name=failing")
    assert "[running] RUN echo the cause && exit 3\nthe cause\naenv: the build failed at line 3: " in failure
    assert server.refusal("template", "watch", "failing") == failure
    assert "there is no build" in server.refusal("template", "watch", "never-built")

    write(tmp_path, "FROM tools\nONBUILD FROM tools\n")
    assert "Dockerfile: line 2: ONBUILD cannot hold FROM" in server.refusal(
        "build", tmp_path, "--name=failing"
    )
    assert "failing" not in template_names(server)


def test_an_interrupt_cancels_the_build(server, tmp_path):
    write(tmp_path, "FROM tools\nRUN echo started && sleep 3600\n")
    command = [server.program, "--home", server.home, "build", tmp_path, "--name=endless"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as build:
        assert "started\n" in build.stderr
        build.send_signal(signal.SIGINT)
        assert "line 2: the build was cancelled" in build.stderr.read()
    assert build.returncode == 1
    assert server.api("GET", "/aenv/v1/builds/endless").json["status"] == "error"


def test_a_pulled_image_resumes_with_its_command_serving(server, tools):
    before = template_names(server)
    serve = ["--start-cmd=echo $$ >/tmp/pid && exec httpd -f -p 8000 -h /tmp", "--ready-cmd=test -s /tmp/pid"]
    pull = ["pull", f"oci:{tools}", "--name=serving"]
    assert server.cli(*pull, *serve, "--probe=8000", "--probe=http://localhost:8000/pid") == "serving"
    assert server.cli("template", "watch", "serving") == "serving"
    assert "before it was ready" in server.refusal(*pull, "--start-cmd=exit 1", "--probe=8000")

    assert run(Sandbox.create("serving"), "wget -qO- 127.0.0.1:8000/pid").isdigit()
    assert template_names(server) == before | {"serving"}


@pytest.mark.slow
def test_a_private_image_is_pulled_once_and_the_dockerfiles_command_runs(server, target, tools, tmp_path):
    (tmp_path / "registry").mkdir()
    with registry.running(target, tmp_path / "registry") as host:
        registry.push(tools, f"{host}/private/tools:1")
        write(tmp_path, f'FROM {host}/private/tools:1\nRUN echo hi >/hi\nCMD ["httpd", "-f", "-p", "8000"]\n')
        assert "line 1: cannot pull" in server.refusal("build", tmp_path, "--name=private")
        server.cli("build", tmp_path, "--name=private", env=registry.logged_in(host, tmp_path))
    assert run(Sandbox.create("private"), "wget -qO- 127.0.0.1:8000/hi") == "hi"

    again = server.try_cli("build", tmp_path, "--name=private", "--no-cache", "--probe=8000")
    assert (again.returncode, steps(again.stderr)) == (0, [("running", "RUN"), ("running", "start")])
    assert "cannot pull" in server.refusal("build", tmp_path, "--name=private", "--pull")


@pytest.fixture
def own_base(server, target):
    """Other tests count on `base` being the real one, if it is there."""
    was_there = "base" in template_names(server)
    yield
    server.try_cli("template", "rm", "base")
    if was_there:
        server.cli("pull", f"docker-archive:{target}/base.tar", "--name", "base")


def test_base_can_be_made_of_any_image(server, probe, own_base, tmp_path):
    image = layout(tmp_path, [tools_layer(probe)], {"WorkingDir": "/root"})
    assert server.cli("template", "base", "--from", f"oci:{image}") == "base"
    assert run(Sandbox.create(), "whoami; pwd; sudo whoami").split() == ["user", "/home/user", "root"]
