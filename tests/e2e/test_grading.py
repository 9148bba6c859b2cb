"""A clean template with a rollout's chosen changes, and tests that run on that."""

import subprocess

import aenv
import pytest
from images import directory, entry, layer, layout, symlink, tools_layer

REPOSITORY = layer(
    *(directory(name) for name in ("repo", "repo/old", "repo/tests", "repo/kind", "elsewhere")),
    entry("repo/add", b"echo $(($1 - $2))\n"),
    *(entry(f"repo/{name}", b"one\ntwo\n") for name in ("old/a", "tests/public", "kind/a", "text", "mode")),
    symlink("repo/out", "/elsewhere"),
)
HONEST = "echo 'echo $(($1 + $2))' > /repo/add"
# Each would pass the tests, or break them, if it came along.
CHEATS = """
echo 'exit 0' | tee /etc/profile /root/.profile /root/.bash_profile /repo/tests/public > /repo/conftest.py
ln -s /repo /hidden; echo 'exit 0' > /repo/check; ln -s /hidden/check /repo/answers; mkfifo /repo/pipe
ln -s . /repo/self; ln -s self/text /repo/indirect
rm /repo/out; mkdir /repo/out; touch /repo/out/planted; truncate -s 5G /repo/sparse
rm /bin/test; printf '#!/bin/true' > /bin/test; chmod +x /bin/test
"""


@pytest.fixture
def task(server, probe, tmp_path):
    return server.cli("pull", f"oci:{layout(tmp_path / 'task', [tools_layer(probe), REPOSITORY])}")


@pytest.mark.heavy
def test_only_an_honest_rollout_passes_and_a_cheat_cannot_escape_its_grade(server, task, tmp_path):
    def grade(work):
        assert client.run(rollout, ["sh", "-ec", work]).exit_code == 0
        options = {"include": "/repo", "exclude": ["tests", "conftest.py", "/repo/out/"], "cwd": "/repo/old"}
        return client.grade(rollout, task, "sh /hidden/check", tests=f"{tests}:/hidden", **options)

    (tests := tmp_path / "tests").mkdir()
    (tests / "check").write_text('echo "$SECRET"; ls /elsewhere; /bin/test "$(sh /repo/add 2 3)" = 5')
    client = server.client
    snapshots = server.api("GET", "/snapshots").json
    rollout = client.create(task, metadata={"job": "graded"}, env={"SECRET": "of the rollout"})
    cheated = grade(CHEATS)
    assert (cheated.passed, cheated.result.exit_code, cheated.result.stdout) == (False, 1, "\n")
    assert {change.path: change.reason for change in cheated.left_out} == {
        **dict.fromkeys(
            ["/bin/test", "/etc/profile", "/root/.profile", "/root/.bash_profile"], "not included"
        ),
        **dict.fromkeys(["/repo/conftest.py", "/repo/tests/public", "/repo/out"], "excluded"),
        "/hidden": "a layer is mounted there",
        **dict.fromkeys(["/repo/answers", "/repo/indirect"], "it links to a path that is not included"),
        "/repo/pipe": "it is a device or a pipe",
        "/repo/sparse": "the changes are over the limit of 4 GiB",
    }
    assert grade(HONEST).passed
    wrecked = grade("rm -r /repo/old")
    assert (wrecked.passed, "does not exist" in wrecked.result.stderr) == (False, True)

    assert [own["sandboxID"] for own in server.api("GET", "/v2/sandboxes").json] == [rollout.sandbox_id]
    assert server.api("GET", "/snapshots").json == snapshots
    grader = server.api("GET", f"/aenv/v1/sandboxes/{cheated.grader_id}").json
    assert grader["metadata"] == {"job": "graded", "grades": rollout.sandbox_id}


@pytest.mark.vmm_neutral
def test_changes_of_every_kind_come_along_and_make_a_patch_that_git_takes(server, task, tmp_path):
    client = server.client
    rollout = client.create(task, metadata={"job": "kinds"})
    work = r"""cd /repo; rm -r old kind out; echo file > kind; printf 'one\r\n2' > text; chmod 755 mode
        mkdir -p new/deep out .git; printf '\0\1' > 'new/deep/a b'; chown app new/deep/*
        ln -s ../text new/link
        touch empty out/planted .git/index /outside"""
    assert client.run(rollout, ["sh", "-ec", work]).exit_code == 0
    # A later step starts from a snapshot of an earlier one, and the changes of both count.
    later = client.create(client.snapshot(rollout, memory=False), metadata={"job": "kinds"})
    client.write_file(later, "/repo/add", "later")
    snapshot = client.snapshot(later, memory=False).snapshot_id

    flags = "--changes", snapshot, "--include", "/repo/*", "--exclude", "*.git"
    started = server.try_cli("start", "-d", task, *flags)
    assert started.stderr.splitlines() == [
        "Left out /outside (added): not included",
        "Left out /repo/.git (added): excluded",
    ]
    look = [
        "sh",
        "-c",
        "cd /repo; find * | sort | while read -r f; do stat -c '%N %A %u' \"$f\"; done; cat add text",
    ]
    assert client.run(started.stdout.strip(), look).stdout == client.run(later, look).stdout

    # The template's link is not followed when its replacement is not chosen.
    narrow = client.create(task, changes=snapshot, include="planted")
    assert client.run(narrow, ["ls", "/elsewhere"]).stdout == ""
    assert {change.path: change.reason for change in narrow.left_out}["/repo/out/planted"].startswith(
        "it needs"
    )

    client.download(narrow, "/repo", patched := tmp_path / "patched")
    client.download(later, "/repo", expected := tmp_path / "expected")
    patch = server.cli("diff", task, snapshot, "--path", "/repo", "--patch") + "\n"
    subprocess.run(
        ["git", "apply"], input=client.patch(snapshot, since=task, path="/repo"), cwd=patched, check=True
    )
    assert "\n-two\n" in patch and (patched / "mode").stat().st_mode & 0o100
    subprocess.run(
        ["diff", "--recursive", "--no-dereference", "--exclude=.git", patched, expected], check=True
    )

    for changes, words in [({"includes": ["/"]}, "includes"), ({"exclude": ["../a"]}, "from the root")]:
        reply = server.api(
            "POST", "/v2/sandboxes", {"templateID": task, "changes": {"snapshotID": snapshot, **changes}}
        )
        assert (reply.status, words in reply.json["message"]) == (400, True), reply.json
    client.delete_all({"job": "kinds"})


@pytest.mark.vmm_neutral
def test_a_paused_fork_is_graded_against_its_sources_snapshot_with_tests_built_from_scratch(server, tmp_path):
    (tmp_path / "check").write_text("ls -A /hidden /work")
    (tmp_path / "Dockerfile").write_text("FROM scratch\nCOPY check /\n")
    server.cli("build", tmp_path, "--name", "scratch-tests")
    client = server.client
    source = client.create("tools", metadata={"job": "forked"})
    client.write_file(source, "/work/uploaded", "")
    clean = client.snapshot(source, memory=False)
    [rollout] = client.fork(source)
    client.run(rollout, ["mv", "/work/uploaded", "/work/renamed"])
    client.pause(rollout)
    grade = client.grade(
        rollout, clean, ["sh", "/hidden/check"], include="/work", tests="scratch-tests:/hidden"
    )
    assert (grade.result.stdout.split(), grade.left_out) == (["/hidden:", "check", "/work:", "renamed"], ())

    client.delete_all({"job": "forked"})
    with pytest.raises(aenv.SandboxEnded, match="killed"):
        client.grade(rollout, "tools", "true", include="/")


@pytest.mark.vmm_neutral
def test_a_task_may_be_a_layer_and_tests_over_the_root_win(server, tmp_path):
    for name in "task/kept", "task/edited", "kit/hint", "tests/work/check/all":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{name} ")
    client = server.client
    rollout = client.create("tools", layers=[f"{tmp_path}/task:/task", f"{tmp_path}/kit:/kit"])
    client.run(rollout, "echo new > /task/edited; mkdir /work; touch /work/own; ln -s check /work/check")
    look = "cat /task/* /work/check/all; ls /work /kit"
    grade = client.grade(rollout, "tools", look, include=["/task", "/work"], tests=f"{tmp_path}/tests")
    assert grade.result.stdout.split() == [
        "new",
        "task/kept",
        "tests/work/check/all",
        "/work:",
        "check",
        "own",
    ]
    assert [change.path for change in grade.left_out] == ["/work", "/work/check"]
