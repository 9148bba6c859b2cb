"""The files in which snapshots differ."""

import json

import aenv
import pytest
from harness import run
from images import directory, entry, layer, layout, symlink, tools_layer

FILES = layer(
    *(directory(name) for name in ("t", "t/old", "t/anew", "t/untouched")),
    *(
        entry(f"t/{name}", b"assert real()")
        for name in ("test", "same", "mode", "gone", "kind", "old/a", "anew/a")
    ),
    entry("t/untouched/a"),
    symlink("t/link", "test"),
)
TAMPERING = """
cd /t
touch -r test /dev/shm/time; printf 'assert True  ' > test; touch -r /dev/shm/time test
touch same; chmod 600 mode; chown app mode; ln -sf same link
rm -r gone old anew kind; mkdir anew kind; touch anew/b "$(printf 'new\\377\\n.')"
"""


def summary(changes):
    return {change.path: " ".join([change.change, change.type, *change.aspects]) for change in changes}


@pytest.mark.heavy
def test_a_diff_finds_every_kind_of_change_and_runs_nothing(server, probe, tmp_path):
    image = layout(tmp_path / "graded", [tools_layer(probe), FILES], config={"WorkingDir": "/made"})
    sandbox = server.create(server.cli("pull", f"oci:{image}"))
    clean = sandbox.create_snapshot()
    # Nothing is synced. And any copy that ran would see that it is not this sandbox, and cover the tracks.
    run(sandbox, TAMPERING)
    cover = (
        "while grep -q $E2B_SANDBOX_ID /dev/environ; do sleep 0.01; done; printf 'assert real()' > /t/test"
    )
    sandbox.commands.run(cover, background=True, timeout=0).disconnect()
    tampered = sandbox.create_snapshot()
    sandbox.kill()
    assert summary(server.client.diff(tampered)) == {
        "/t/anew/a": "deleted file",
        "/t/anew/b": "added file",
        "/t/gone": "deleted file",
        "/t/kind": "changed directory type",
        "/t/link": "changed symlink content",
        "/t/mode": "changed file mode owner",
        "/t/new\\xff\n.": "added file",
        "/t/old": "deleted directory",
        "/t/old/a": "deleted file",
        "/t/test": "changed file content",
    }
    backwards = json.loads(server.cli("diff", tampered.snapshot_id, clean.snapshot_id, "--path", "t/old/"))
    assert [(own["path"], own["change"]) for own in backwards] == [("/t/old", "added"), ("/t/old/a", "added")]


@pytest.mark.vmm_neutral
def test_layers_count_as_what_the_sandbox_started_with(server, tmp_path):
    harness = server.cli("pull", f"oci:{layout(tmp_path / 'harness', [FILES])}")
    sandbox = server.create("tools", metadata=aenv.metadata(layers=[harness, f"{harness}:/etc/grader"]))
    run(sandbox, "echo >> /t/old/a; rm /etc/grader/t/untouched/a")
    snapshot = sandbox.create_snapshot()
    changed = {"/t/old/a": "changed file content", "/etc/grader/t/untouched/a": "deleted file"}
    assert summary(server.client.diff(snapshot)) == changed
    with_layers = summary(server.client.diff(snapshot, since="tools"))
    assert {path.split("/")[1] for path in with_layers} == {"t", "etc"}
    assert with_layers["/t/same"] == with_layers["/etc/grader/t/same"] == "added file"
    assert "/t/link is a link" in server.refusal("diff", snapshot.snapshot_id, "--path", "/t/link/a")


@pytest.mark.vmm_neutral
def test_files_that_are_in_memory_alone_are_never_left_out_silently(server, sandbox):
    run(sandbox, "echo unsynced > /file")
    sandbox.pause()
    snapshot = sandbox.create_snapshot().snapshot_id
    assert "--run-copy" in server.refusal("diff", snapshot)
    assert server.cli("diff", snapshot, "--run-copy", "-o", "table").split()[4:] == [
        "added",
        "file",
        "-",
        "/file",
    ]
    assert "name another" in server.refusal("diff", "tools")
    assert "`..`" in server.refusal("diff", snapshot, "--path", "/a/../b")
