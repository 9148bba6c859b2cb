"""Building templates with E2B's SDK."""

from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from urllib.parse import urlsplit

import ecr
import images
import pytest
import registry
from e2b import BuildException, Sandbox, Template, wait_for_port, wait_for_process, wait_for_url
from harness import run, wait_until
from world import ONE, PORT


def build(template, name, **options):
    """Returns its information and its log. The size is that of a blank which the server has."""
    log = []
    info = Template.build(
        template, name, cpu_count=1, on_build_logs=lambda entry: log.append(entry.message), **options
    )
    return info, log


def begin(template, name):
    return Template.build_in_background(template, name, cpu_count=1)


def log_of(info):
    return [entry.message for entry in Template.get_build_status(info).log_entries]


def outcome(info):
    def ended():
        report = Template.get_build_status(info)
        return report.status in ("ready", "error") and report

    return wait_until(ended)


def marked(log, mark):
    return [line.split(" ", 1)[1] for line in log if line.startswith(f"[{mark}]")]


def tools():
    return Template().from_template("tools")


def gated(name):
    """A step that the test ends, by closing the connection that it gets."""
    return tools().run_cmd(f"probe random >/{name}; probe follow {ONE}:{PORT}")


@pytest.mark.heavy
def test_each_instruction_and_the_cache(server, target, probe, tmp_path):
    (tmp_path / "src/lib").mkdir(parents=True)
    (tmp_path / "src/lib/a.txt").write_text("a")
    (tmp_path / "tool").write_text("#!/bin/sh\necho tool in $PWD")
    # With a layer that no other test has built on, so that no step is in the cache.
    layers = [images.tools_layer(probe), images.layer(images.entry("kit", b""))]
    image = images.layout(tmp_path / "image", layers, {"Env": ["FROM_IMAGE=1"]})

    def recipe(host, last, password="pass:word"):
        return (
            Template(file_context_path=tmp_path)
            .from_image(f"{host}/private/tools", username="someone", password=password)
            .set_envs({"APP": "$HOME/app", "PATH": "/opt/bin:$PATH"})
            .set_workdir("$APP")
            .copy("src", "./")
            .copy("tool", "/opt/bin/", user="root", mode=0o755)
            .set_user("ada")
            .run_cmd(last)
        )

    with registry.running(target, tmp_path) as host:
        registry.push(image, f"{host}/private/tools")
        with pytest.raises(BuildException, match="private/tools"):
            build(recipe(host, "true", password="wrong"), "kit")
        assert not Template.exists("kit")

        first = "tr '\\0' '\\n' </proc/$$/environ | grep IMAGE; tool; sudo -n touch /by-sudo"
        _, log = build(recipe(host, first), "kit")
        assert {"FROM_IMAGE=1", "tool in /home/user/app"} < set(log)
        steps = marked(log, "running")
        sandbox = Sandbox.create("kit")
        listing = "stat -c '%n %U %a' . lib/a.txt /opt/bin/tool /by-sudo"
        assert run(sandbox, f"whoami; echo $APP $E2B_TEMPLATE_ID; {listing}").splitlines() == [
            "ada",
            "/home/user/app kit",
            ". user 755",
            "lib/a.txt user 644",
            "/opt/bin/tool root 755",
            "/by-sudo root 644",
        ]

        _, log = build(recipe(host, first), "kit")
        assert (marked(log, "cached"), marked(log, "running")) == (steps, [])
        _, log = build(recipe(host, "true"), "kit")
        assert (marked(log, "cached"), marked(log, "running")) == (steps[:-1], ["RUN true"])


@pytest.mark.vmm_neutral
def test_six_clients_cause_one_build(world):
    world.greeter.forget()
    with ThreadPoolExecutor(6) as clients:
        builds = list(clients.map(lambda _: begin(gated("six"), "six"), range(6)))
    wait_until(lambda: all(len(log_of(info)) > 1 for info in builds))
    assert sorted(log_of(info)[1].split()[0] for info in builds) == ["[running]"] + ["[shared]"] * 5
    assert not Template.exists("six")

    world.greeter.clients.get(timeout=180).close()
    assert [outcome(info).status for info in builds] == ["ready"] * 6
    assert world.greeter.clients.empty()
    assert len({Sandbox.create(f"six:{info.build_id}").files.read("/six") for info in builds[::5]}) == 1


@pytest.mark.vmm_neutral
def test_a_forced_step_runs_again_and_so_does_all_after_it():
    def recipe(force):
        return (tools().skip_cache() if force else tools()).run_cmd("probe random >/n").run_cmd("cat /n")

    def number(force):
        return next(line for line in build(recipe(force), "forced")[1] if len(line) == 32)

    first, second = number(False), number(True)
    assert first != second
    build(recipe(False), "forced")
    assert Sandbox.create("forced").files.read("/n").strip() == second


@pytest.mark.vmm_neutral
def test_a_failed_or_cancelled_build_replaces_nothing(server, world):
    good, _ = build(tools(), "kept")
    failing = tools().set_envs({"A": "1"}).run_cmd("echo the cause >&2; exit 3")
    reason = outcome(begin(failing, "kept")).reason
    assert reason.step == "2" and "exit status 3" in reason.message and reason.message.endswith("\nthe cause")
    reason = outcome(begin(Template().from_template("missing"), "kept")).reason
    assert reason.step == "base" and '"missing" was not found' in reason.message

    world.greeter.forget()
    info = begin(gated("never"), "kept")
    with world.greeter.clients.get(timeout=180):
        assert server.api("DELETE", "/aenv/v1/builds/kept").status == 204
        reason = outcome(info).reason
    assert reason.step == "1" and "cancelled" in reason.message
    detail = Template.get_info("kept")
    assert (str(detail.default_build.build_id), detail.build_status) == (good.build_id, "error")


@pytest.mark.heavy
def test_a_start_command_is_already_serving(server):
    serving = (
        tools().set_envs({"PORT": "8000"}).set_start_cmd("probe serve 127.0.0.1:$PORT", wait_for_port(8000))
    )
    build(serving, "serving")
    sandbox = Sandbox.create("serving")
    assert "GET /first" in run(sandbox, "wget -qO- http://127.0.0.1:8000/first")

    # One that builds on it starts the command anew, on its own disk and with its own size.
    child = Template().from_template("serving").run_cmd("! pidof probe")
    build(child.set_ready_cmd(wait_for_url("http://localhost:8000/")), "child", min_free_disk_mb=30 << 10)
    sandbox = Sandbox.create("child")
    assert "GET /second" in run(sandbox, "wget -qO- http://127.0.0.1:8000/second")
    assert int(run(sandbox, "df -m / | tail -1").split()[-3]) >= 30 << 10


@pytest.mark.vmm_neutral
def test_a_start_command_that_ends():
    with pytest.raises(BuildException, match="(?s)exit status 4 before it was ready.*no port"):
        build(tools().set_start_cmd("echo no port; exit 4", wait_for_port(1)), "ends")
    _, log = build(Template().from_dockerfile('FROM tools\nUSER root\nCMD ["bash"]\n'), "ends")
    assert any("the template runs nothing" in line for line in log)
    build(tools().set_start_cmd("probe hold 0 &", wait_for_process("probe")), "ends")
    assert run(Sandbox.create("ends"), "pidof probe")


@pytest.mark.vmm_neutral
def test_tags_listing_and_deletion(server):
    def tags():
        return {tag.tag: tag.build_id for tag in Template.get_tags("Tagged")}

    def version(name):
        return server.api("GET", f"/aenv/v1/templates/{name}/config").json["Env"][-1]

    old, _ = build(tools().set_envs({"V": "old"}), "Tagged:v1", tags=["stable"])
    assert Template.exists("tagged") and Template.get_info("tagged").default_build is None
    assert server.api("POST", "/v2/sandboxes", {"templateID": "tagged"}).status == 404
    new, _ = build(tools().set_envs({"V": "new"}), "tagged")
    assert (old.template_id, sorted(old.tags)) == (new.template_id, ["stable", "v1"])

    assert Template.assign_tags("tagged", ["stable"]).build_id == new.build_id
    Template.remove_tags("tagged", ["v1"])
    assert tags() == {"default": new.build_id, "stable": new.build_id}
    assert (version("tagged:stable"), version(f"tagged:{old.build_id}")) == ("V=new", "V=old")
    assert server.api("GET", f"/aenv/v1/templates/tools:{old.build_id}").status == 404

    pages, listed = Template.list(limit=1), []
    while pages.has_next:
        listed += pages.next_items()
    assert [(own.build_id, own.build_count) for own in listed if own.names == ["tagged"]] == [
        (new.build_id, 2)
    ]
    assert [str(own.build_id) for own in Template.list_builds("tagged").next_items()] == [
        new.build_id,
        old.build_id,
    ]
    assert server.api("PATCH", "/v2/templates/tagged", {"public": True}).json["names"] == ["tagged"]
    assert Template.get_info("tagged").public

    assert (
        Template.delete("tagged") and not Template.delete("tagged") and not Template.exists("tagged:stable")
    )
    assert server.api("GET", f"/aenv/v1/templates/tagged:{old.build_id}").status == 404


@pytest.mark.vmm_neutral
def test_what_cannot_be_built_is_refused_before_it_starts(server):
    ids = server.api("POST", "/v3/templates", {"name": "refused"}).json
    for recipe, remedy in [
        ({}, "either fromImage or fromTemplate"),
        ({"fromImage": "a", "fromImageRegistry": {"type": "aws"}}, "awsAccessKeyId"),
        ({"fromTemplate": "tools", "steps": [{"type": "EXPOSE"}]}, "step 1"),
        ({"fromTemplate": "tools", "steps": [{"type": "RUN", "args": ["true"]}] * 1001}, "1000 steps"),
    ]:
        reply = server.api("POST", f"/v2/templates/refused/builds/{ids['buildID']}", recipe)
        assert reply.status == 400 and remedy in reply.json["message"]
    assert server.api("POST", "/v3/templates", {"name": "refused", "tags": ["a b"]}).status == 400

    def put(path):
        connection = HTTPConnection("127.0.0.1", server.port)
        connection.request("PUT", path, b"tar")
        return connection.getresponse().status

    def link(name):
        return server.api("GET", f"/templates/refused/files/{name}").json

    one, other = (urlsplit(link(name)["url"]) for name in ("one", "other"))
    assert put(f"{other.path}?{one.query}") == put(f"{one.path}?{one.query.replace('s=', 's=1')}") == 403
    assert put(f"{one.path}?{one.query}") == 200
    assert (link("one")["present"], link("other")["present"]) == (True, False)


@pytest.mark.vmm_neutral
@pytest.mark.one_node
def test_a_build_logs_in_to_ecr_with_aws_keys(server, target, tools, tmp_path):
    def build_with(secret):
        return build(
            Template().from_aws_registry(f"{host}/private/tools", "AKIDEXAMPLE", secret, "eu-west-1"), "ecr"
        )

    with (
        registry.running(target, tmp_path) as host,
        ecr.serving("sesame", lambda: "someone:pass:word") as url,
    ):
        registry.push(tools, f"{host}/private/tools")
        server.env["AWS_ENDPOINT_URL_ECR"] = url
        with server.restarted_with():
            del server.env["AWS_ENDPOINT_URL_ECR"]
            with pytest.raises(BuildException, match="ECR refused the keys.*signature"):
                build_with("wrong")
            build_with("sesame")
    server.cli("template", "delete", "ecr")
