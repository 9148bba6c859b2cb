"""A snapshot holds its sandbox's secrets, so its sandboxes get the network rules that guarded them."""

import contextlib
import json
import sqlite3

import pytest
from e2b import ALL_TRAFFIC, Sandbox
from harness import run
from world import ONE, PORT, TWO

pytestmark = [pytest.mark.vmm_neutral, pytest.mark.usefixtures("world")]
DIAL = f"probe dial {ONE}:{PORT} {TWO}:{PORT}"


def reaches(sandbox, command=DIAL):
    outcomes = run(sandbox, command).splitlines()
    return [host for host, outcome in zip([ONE, TWO], outcomes, strict=True) if outcome[0].isdigit()]


def is_private(server, sandbox):
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": 8000}
    return server.api("GET", "/", key="", headers=headers).status == 403


def test_a_snapshots_sandboxes_have_its_rules_unless_they_set_their_own(server):
    origin = Sandbox.create("tools", allow_internet_access=False, network={"allow_public_traffic": False})
    snapshot = origin.create_snapshot().snapshot_id
    heir = Sandbox.create(snapshot)
    assert (reaches(heir), is_private(server, heir)) == ([], True)
    assert heir.traffic_access_token not in (None, origin.traffic_access_token)

    # What E2B's CLI and its older SDKs send when their user has said nothing.
    reply = server.api(
        "POST", "/sandboxes", {"templateID": snapshot, "allow_internet_access": True, "timeout": 3600}
    )
    older = Sandbox.connect(reply.json["sandboxID"])
    assert (reaches(older), is_private(server, older)) == ([], True)

    online = Sandbox.create(snapshot, allow_internet_access=True)
    assert (reaches(online), is_private(server, online)) == ([ONE, TWO], True)
    public = Sandbox.create(snapshot, network={"allow_public_traffic": True, "allow_out": [TWO]})
    assert (reaches(public), is_private(server, public)) == ([TWO], False)


def test_a_template_that_is_built_on_a_snapshot_has_its_rules(server, tmp_path):
    origin = Sandbox.create("tools", allow_internet_access=False, network={"allow_public_traffic": False})
    origin.create_snapshot(name="guarded")
    (tmp_path / "Dockerfile").write_text("FROM guarded AS first\nFROM first\nRUN touch /built\n")
    server.cli("build", tmp_path, "--name", "on-guarded")
    heir = Sandbox.create("on-guarded")
    assert (reaches(heir), is_private(server, heir)) == ([], True)


@pytest.mark.long
def test_each_stage_of_a_build_runs_under_the_rules_of_its_own_base(server, sandbox, tmp_path):
    sandbox.update_network({"allow_out": [ONE], "deny_out": [ALL_TRAFFIC]})
    sandbox.create_snapshot(name="restricted")
    (tmp_path / "Dockerfile").write_text(f"""
        FROM restricted AS first
        RUN {DIAL} >/first
        FROM tools AS open
        COPY --from=first /first /copied
        RUN {DIAL} >/open
        FROM first
        COPY --from=open /open /open
        RUN {DIAL} >/last
    """)
    start = [
        f"--start-cmd={DIAL} >/tmp/partial; mv /tmp/partial /tmp/start",
        "--ready-cmd=test -s /tmp/start",
    ]
    server.cli("build", tmp_path, "--name", "staged", *start)
    built = Sandbox.create("staged")
    reached = [reaches(built, f"cat /{file}") for file in ("first", "open", "last", "tmp/start")]
    assert reached == [[ONE], [ONE, TWO], [ONE], [ONE]]


@pytest.mark.one_node
def test_builds_on_the_same_files_under_other_rules_share_no_step(server, tools, tmp_path):
    offline = {"ingress": {"is_private": False, "hides_loopback": False}}
    offline["egress"] = {"rules": {"allow": [], "deny": []}, "has_internet": False, "resolved": []}
    server.cli("pull", f"oci:{tools}", "--name", "offline-tools")
    # No call gives rules to a template and leaves its layers as they are.
    with (
        contextlib.closing(sqlite3.connect(server.home / "catalog/catalog.db", timeout=60)) as catalog,
        catalog,
    ):
        catalog.execute(
            "UPDATE templates SET record = json_set(record, '$.network', json(?)) "
            "WHERE id = (SELECT template FROM names WHERE name = 'offline-tools')",
            [json.dumps(offline)],
        )
    for base, hosts in ("offline-tools", []), ("tools", [ONE, TWO]):
        (tmp_path / "Dockerfile").write_text(f"FROM {base}\nRUN {DIAL} >/reached\n")
        server.cli("build", tmp_path, "--name", f"on-{base}")
        assert reaches(Sandbox.create(f"on-{base}"), "cat /reached") == hosts


@pytest.mark.one_node
@pytest.mark.slow
def test_the_latest_rules_are_kept_in_the_store(server, sandbox):
    sandbox.update_network({"allow_out": [ONE], "deny_out": [ALL_TRAFFIC]})
    snapshot = sandbox.create_snapshot().snapshot_id
    sandbox.kill()
    server.settle()
    with (
        contextlib.closing(sqlite3.connect(server.home / "catalog/catalog.db", timeout=60)) as catalog,
        catalog,
    ):
        catalog.execute("DELETE FROM templates WHERE id = ?", [snapshot])
    assert json.loads(server.cli("store", "reindex"))["templates"] >= 1
    assert reaches(Sandbox.create(snapshot)) == [ONE]
