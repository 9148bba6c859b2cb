"""The command line."""

import json
import os
import subprocess

import images
import pytest
from harness import wait_until

pytestmark = pytest.mark.vmm_neutral


def test_the_whole_loop(server):
    cli = server.cli
    box = cli("start", "-d", "tools", "-e", "A=1")
    cli("exec", box[:8].upper(), "--", "sh", "-c", "cat > /file", input="through stdin")
    result = server.try_cli(
        "exec",
        "-u",
        "app",
        "-w",
        "/tmp",
        "-e",
        "B=2",
        box,
        "sh",
        "-c",
        'echo $(id -un) $PWD $A$B "$0"; echo e >&2; exit 7',
        "$(x) *",
    )
    assert (result.returncode, result.stdout, result.stderr) == (7, "app /tmp 12 $(x) *\n", "e\n")

    assert server.try_cli("exec", box, "sh", "-c", "kill -USR1 $$").returncode == 128 + 10
    assert cli("exec", "-n", box, "cat", input="unread") == ""

    cli("pause", box[:8])
    assert [(found["sandboxID"], found["state"]) for found in json.loads(cli("ls"))] == [(box, "paused")]
    assert cli("ls", "--output", "table").splitlines()[1].split()[:3] == [box, "paused", "tools"]
    assert "is paused" in server.refusal("exec", box, "true")
    cli("resume", box)
    children = cli("fork", box, "--count", "2").split()
    snapshot = cli("snapshot", "create", box, "--name", "team/saved:1")
    assert "nope" in server.refusal("delete", "nope", box, *children)
    assert json.loads(cli("ls")) == []

    # The two lists would differ if its upload ended between them.
    server.settle()
    (template,) = [found for found in json.loads(cli("template", "list")) if found["templateID"] == snapshot]
    assert (template["names"], template["kind"]) == (["team/saved:1"], "snapshot")
    snapshots = json.loads(cli("snapshot", "list"))
    assert template in snapshots and all(found["kind"] == "snapshot" for found in snapshots)
    assert cli("start", snapshot[:10], input="cat /file") == "through stdin"
    assert json.loads(cli("ls")) == [], "the sandbox ends with its shell"
    cli("template", "rm", "team/saved:1")
    assert "was not found" in server.refusal("start", "-d", snapshot)


def test_a_cold_start_its_log_and_its_timeout(server, probe, tmp_path):
    image = images.layout(tmp_path / "cold", [images.tools_layer(probe)])
    box = server.cli("start", "--cold", "-d", f"oci:{image}")
    server.cli("exec", box, "echo", "\x1b[2J")
    command = [server.program, "--home", server.home, "logs", "--follow", "--output", "table", box[:8]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        lines = [follower.stdout.readline() for _ in range(3)]
        assert lines[0].endswith("info  created\n") and lines[1].endswith("started: echo  [2J\n")
        server.cli("exec", box, "true")
        assert follower.stdout.readline().endswith("started: true \n")
        server.cli("timeout", box[:8], "1s")
        wait_until(lambda: server.cli("ls") == "[]")
        follower.stdout.read()
    assert follower.returncode == 0


def test_a_tree_goes_up_and_down_with_its_modes_and_links(server, sandbox, probe, tmp_path):
    def listing(path):
        return subprocess.check_output([probe, "tree", path], text=True)

    box, tree = sandbox.sandbox_id, tmp_path / "tree"
    (tree / "empty").mkdir(parents=True, mode=0o750)
    (tree / "ü dir").mkdir()
    for name, mode in ("ü dir/" + "long" * 50, 0o600), ("run", 0o755), (os.fsdecode(b"\xff"), 0o444):
        (tree / name).write_bytes(os.urandom(100_001))
        (tree / name).chmod(mode)
    (tree / "hard").hardlink_to(tree / "run")
    (tree / "soft").symlink_to("../nowhere")
    (tree / "ü dir").chmod(0o555)
    for path in tree.rglob("*"):
        os.utime(path, (1e9, 1e9), follow_symlinks=False)

    server.cli("upload", box, tree, "/tmp")
    assert server.cli("exec", box, "probe", "tree", "/tmp/tree") == listing(tree).strip()
    server.cli("download", box, "/tmp/tree", tmp_path / "new/copy")
    assert listing(tmp_path / "new/copy") == listing(tree)

    server.cli("upload", "--user", "app", box, tree / "run", "bin/")
    server.cli("upload", box, f"{tree}/.", "/tmp")
    assert server.cli(
        "exec", box, "stat", "-c", "%U %a", "/srv/bin/run", "/tmp", "/tmp/run"
    ).splitlines() == [
        "app 755",
        "root 1777",
        "root 755",
    ]
    server.cli("download", box, "/etc/hostname", cwd=tmp_path)
    assert (tmp_path / "hostname").read_text() == "sandbox\n"
    assert "/missing: No such file" in server.refusal("download", box, "/missing", tmp_path)
    os.mkfifo(pipe := tmp_path / "pipe")
    for verb, ends in ("upload", (pipe, "/tmp")), ("download", ("/etc/hostname", pipe)):
        assert "no file or directory" in server.refusal(verb, box, *ends)
    assert "cannot read" in server.refusal("upload", box, tmp_path / "missing")
    assert "/etc/hostname" in server.refusal("upload", box, tree, "/etc/hostname")


def test_completion(server):
    script = server.cli("completion", "BASH")
    script += '\nCOMP_WORDS=(aenv dow) COMP_CWORD=1; _aenv aenv dow aenv; echo "${COMPREPLY[@]}"'
    assert subprocess.check_output(["bash"], input=script, text=True) == "download\n"


def test_finding_the_server(server, tmp_path):
    elsewhere = {"AENV_HOME": str(tmp_path), "XDG_CONFIG_HOME": str(tmp_path)}
    assert "no API key" in server.refusal("ls", env=elsewhere)
    assert "key is missing or wrong" in server.refusal(
        "auth", "--url", server.url, input="wrong\n", env=elsewhere
    )

    server.cli("auth", "--url", server.url, input=server.key + "\r\n", env=elsewhere)
    assert (tmp_path / "aenv/credentials.json").stat().st_mode & 0o777 == 0o600
    assert server.cli("ls", env=elsewhere) == "[]"
    wrong_e2b = {**elsewhere, "E2B_API_URL": server.url, "E2B_API_KEY": "wrong"}
    assert "key is missing or wrong" in server.refusal("ls", env=wrong_e2b)
    assert server.cli("ls", env={**wrong_e2b, "AENV_URL": server.url, "AENV_API_KEY": server.key}) == "[]"
    assert "start `aenv serve`" in server.refusal(
        "ls", env={"AENV_URL": "http://127.0.0.1:1", "AENV_API_KEY": "k"}
    )


def test_a_host_without_assets_is_told_to_run_setup(server, tmp_path):
    empty = {"AENV_HOME": str(tmp_path), "AENV_ASSETS": str(tmp_path / "assets")}
    result = server.try_cli("doctor", env=empty)
    checks = {check["name"]: check for check in json.loads(result.stdout)}
    assert (result.returncode, checks["fuse"]["status"], checks["kernel"]["status"]) == (1, "ok", "missing")
    assert "aenv setup" in checks["kernel"]["detail"]
    assert "aenv setup" in server.refusal("serve", "--listen", "127.0.0.1:0", env=empty)
