"""Templates that every project can use."""

import engines
import pytest
from e2b import SandboxException, Template
from harness import run
from projects import project

pytestmark = pytest.mark.vmm_neutral


def publish(owner, name, is_public=True):
    assert owner.api("PATCH", f"/v2/templates/{name}", {"public": is_public}).status == 200


def test_the_operators_public_template_serves_every_project_and_stays_the_operators(server):
    with project(server) as team:
        team.limit("--storage", "1")
        with pytest.raises(SandboxException, match="not found"):
            team.create("tools")
        publish(server, "tools")
        try:
            sandbox = team.create("tools")
            run(sandbox, "touch /new")
            assert team.api("GET", "/aenv/v1/quota").json["used"]["storageMB"] == 0
            team.limit()
            assert "/new" in team.cli("diff", team.cli("snapshot", "create", sandbox.sandbox_id).strip())
            assert team.api("DELETE", "/templates/tools").status == 404
            assert team.api("PATCH", "/v2/templates/tools", {"public": False}).status == 404
            Template.build(
                Template().from_template("tools").run_cmd("touch /built", user="root"), "own", **team.sdk
            )
        finally:
            publish(server, "tools", False)
        assert run(team.create("own"), "ls /built") == "/built"
        with pytest.raises(SandboxException, match="not found"):
            team.create("tools")


def test_a_public_template_is_an_image_that_others_can_run_and_not_change(server, target, tmp_path):
    with (
        project(server) as team,
        engines.relay(server, target, tmp_path, {"AENV_API_KEY": team.key}) as docker,
    ):
        publish(server, "tools")
        try:
            image = docker.cli("image", "inspect", "--format={{.Id}}", "tools:latest")
            docker.cli("run", "--pull=never", "--memory=256m", "--name=it", "tools", "touch", "/new")
            assert "A /new" in docker.cli("diff", "it")
            assert docker.cli("ps", "--all", f"--filter=ancestor={image}", "--format={{.Names}}") == "it"
            for change in ("rmi", "--force", image), ("rmi", "tools"), ("tag", "tools", "mine"):
                assert "No such image" in docker.try_cli(*change).stderr
        finally:
            publish(server, "tools", False)
            docker.clear()
        assert "No such image" in docker.refusal("run", "--pull=never", image, "true")


def test_no_project_can_take_a_name_from_the_others(server, tools):
    with project(server, tools) as owner, project(server) as other:
        publish(owner, "tools")
        with pytest.raises(SandboxException, match="not found"):
            other.create("tools")
        [template] = owner.api("GET", "/aenv/v1/templates").json
        for name in f"{owner.name}/tools", template["templateID"]:
            assert run(other.create(name), "echo ran") == "ran"
        assert owner.sandboxes() == []


def test_a_public_snapshot_does_not_lend_its_proxy(server):
    owned = server.create("tools", network={"egress_proxy": {"address": "192.0.2.1:1080"}})
    owned.create_snapshot(name="proxied")
    publish(server, "proxied")
    with project(server) as team:
        seen = team.api("GET", f"/sandboxes/{team.create('proxied').sandbox_id}").json
    assert not seen["network"].get("egressProxy") and seen["allowInternetAccess"] is False
    server.cli("snapshot", "rm", "proxied")
