"""The command line."""

import json

import pytest

pytestmark = pytest.mark.vmm_neutral


def test_the_whole_loop(server):
    cli = server.cli
    box = cli("start", "-d", "tools", "-e", "A=1")
    cli("exec", "-i", box, "--", "sh", "-c", "cat > /file", input="through stdin")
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
        'echo $USER $PWD $A$B "$0"; echo e >&2; exit 7',
        "$(x) *",
    )
    assert (result.returncode, result.stdout, result.stderr) == (7, "app /tmp 12 $(x) *\n", "e\n")

    cli("pause", box)
    assert [(found["sandboxID"], found["state"]) for found in json.loads(cli("ls"))] == [(box, "paused")]
    assert cli("ls", "--output", "table").splitlines()[1].split()[:3] == [box, "paused", "tools"]
    assert "is paused" in server.refusal("exec", box, "true")
    cli("resume", box)
    children = cli("fork", box, "--count", "2").split()
    snapshot = cli("snapshot", "create", box, "--name", "team/saved:1")
    assert "nope" in server.refusal("delete", "nope", box, *children)
    assert json.loads(cli("ls")) == []

    (template,) = [found for found in json.loads(cli("template", "list")) if found["templateID"] == snapshot]
    assert (template["names"], template["kind"]) == (["team/saved:1"], "snapshot")
    assert cli("start", "team/saved:1", input="cat /file") == "through stdin"
    assert json.loads(cli("ls")) == [], "the sandbox ends with its shell"
    cli("template", "delete", "team/saved:1")
    assert "was not found" in server.refusal("start", "-d", snapshot)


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
