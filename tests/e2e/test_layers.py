"""Images that are added to a template when a sandbox is created, and images in place of templates."""

from concurrent.futures import ThreadPoolExecutor

import aenv
import pytest
import registry
from e2b import Sandbox, Template
from harness import fork, hold, run, wait_until
from images import directory, entry, layer, layout, symlink, tools_layer


def pull(server, place, *layers):
    return server.cli("pull", f"oci:{layout(place, layers)}", "--name", place.name)


def create(server, template, *layers):
    return server.create(template, metadata=aenv.metadata(layers=layers))


def test_layers_lie_over_the_template_or_at_a_path_and_stay_with_its_descendants(server, tmp_path):
    kit = layer(entry("bin/hello", b"#!/bin/sh\necho hello", mode=0o755), entry("etc/group", b"root:x:0:\n"))
    tests = layout(tmp_path / "tests", [layer(entry("a", b"1"), entry("b", b"2")), layer(entry(".wh.b"))])
    flags = "--layer", pull(server, tmp_path / "hello-kit", kit), "--layer", f"oci:{tests}:/opt/my tests/"
    sandbox = Sandbox.connect(server.cli("start", "-d", "tools", *flags), timeout=3600)
    look = "hello; cat /etc/group; cd '/opt/my tests'; grep . *"
    run(sandbox, "echo 3 > '/opt/my tests/c'")
    expected = "hello\nroot:x:0:\na:1\nc:3"
    assert run(sandbox, look) == run(fork(sandbox)[0], look) == expected
    server.cli("pause", sandbox.sandbox_id, "--no-memory")
    assert run(sandbox.connect(), look) == expected


@pytest.mark.vmm_neutral
def test_a_layer_wins_over_a_builds_files_and_spoils_none_of_its_directories(server, probe, tmp_path):
    merged = layer(directory("usr"), directory("usr/lib"), entry("usr/lib/old"), symlink("lib", "usr/lib"))
    base = pull(server, tmp_path / "merged", tools_layer(probe), merged)
    script = "echo built > /srv/test; echo own > /srv/own; rm -r /root; mkdir -p /etc/kit; touch /etc/kit/old"
    Template.build(Template().from_template(base).set_user("root").run_cmd(script), "built")
    # Docker marks directories that it has made as opaque, and those of a COPY are root's.
    kit = layer(
        *(directory(name) for name in ("srv", "tmp", "lib", "lib/kit", "root", "etc", "etc/kit")),
        *(entry(name, b"kit") for name in ("srv/test", "lib/kit/new", "root/new", "etc/kit/new")),
        entry("etc/.wh..wh..opq"),
        entry(".wh.bin"),
    )
    kit, more = (
        pull(server, tmp_path / "kit2", kit),
        pull(server, tmp_path / "more", layer(entry("lib/more"))),
    )
    sandbox = create(server, "built", kit, more)
    look = "cat /srv/test /srv/own /root/new; echo; stat -c '%a %u' /srv /tmp"
    look += "; readlink /lib; ls /usr/lib /etc/kit"
    expected = "kitown kit 755 1000 1777 0 usr/lib /etc/kit: new old /usr/lib: kit more old"
    assert " ".join(run(sandbox, look, user="root").split()) == expected

    # A harness that is added to an agent's finished work replaces what the agent has put in its way.
    run(sandbox, "echo cheat > /srv/test; mkdir /tests; touch /tests/planted", user="root")
    work = server.cli("snapshot", "create", sandbox.sandbox_id, "--no-memory")
    grader = create(server, work, kit, f"{more}:/tests")
    assert " ".join(run(grader, look, user="root").split()) == expected
    assert run(grader, "ls /tests") == "lib"


@pytest.mark.vmm_neutral
def test_a_sandbox_cannot_prepare_for_a_later_layer_nor_move_one_aside(server, tmp_path):
    real = pull(server, tmp_path / "real", layer(entry("test", b"real")))
    over = pull(server, tmp_path / "over", layer(entry("srv/task/tests/test", b"later")))
    sandbox = create(server, "tools", f"{real}:/srv/task/tests")
    assert "busy" in run(sandbox, "cd /srv; mv task aside 2>&1; grep -q ' /srv/task/tests ' /proc/mounts")
    run(sandbox, "echo cheat > /srv/task/tests/test")
    # Root finds the disk among the agent's descriptors, and guesses the next layer's directories.
    plant = "for n in $(seq 9); do cp -a $(ls -d added-* | head -n 1) added-$n; mkdir beneath-$n; done"
    run(sandbox, f"for fd in /proc/1/fd/*; do [ -d $fd/upper ] && cd $fd; done; {plant}")
    work = server.cli("snapshot", "create", sandbox.sandbox_id, "--no-memory")
    assert run(create(server, work, f"{real}:/srv/task/tests"), "cat /srv/task/tests/test") == "real"
    assert run(create(server, work, over), "cat /srv/task/tests/test") == "later"


@pytest.mark.vmm_neutral
@pytest.mark.one_node
@pytest.mark.long
def test_a_template_with_the_same_layers_becomes_warm_on_its_own(server, tmp_path):
    def has_standby():
        assert run(sandbox := create(server, "tools", kit), "cat /kit") == "here"
        sandbox.kill()
        return server.api("GET", "/aenv/v1/node").json["standbys"]

    kit = pull(server, tmp_path / "warm-kit", layer(entry("kit", b"here")))
    wait_until(has_standby)
    assert run(create(server, "tools", kit), "cat /kit") == "here"
    assert not server.create("tools").files.exists("/kit")
    assert run(create(server, "tools", f"{kit}:/else"), "cat /else/kit; ls /kit || true") == "here"


@pytest.mark.vmm_neutral
def test_local_layers_that_share_a_name_take_none_from_each_other_or_a_template(server, tmp_path):
    def flag(own):
        return f"--layer=oci:{layout(tmp_path / own / 'tools', [layer(entry('who', own.encode()))])}:/{own}"

    id = server.cli("start", "-d", "tools", flag("a"), flag("b"))
    assert server.cli("exec", id, "cat", "/a/who", "/b/who") == "ab"
    assert run(server.create("tools"), "echo whole") == "whole"
    assert "write docker.io/team/kit:v1" in server.refusal("start", "-d", "tools", "--layer", "team/kit:v1")


@pytest.mark.vmm_neutral
def test_what_cannot_be_stacked_is_refused_by_its_cause(server, sandbox, tmp_path):
    merged = pull(server, tmp_path / "merged-usr", layer(entry("usr/bin/new"), symlink("bin", "usr/bin")))
    hold(sandbox)
    running = sandbox.create_snapshot().snapshot_id
    for template, layers, status, words in [
        (running, ["tools"], 400, "memory=false"),
        ("tools", [running], 400, "must be an image"),
        ("team/app:v1", [], 404, "write docker.io/team/app:v1"),
        ("tools", ["nowhere"], 404, "nowhere"),
        ("tools", ["tools:/a/../b"], 400, "without `..`"),
        ("tools", ["tools:/etc/passwd"], 400, "another path"),
        ("tools", [merged], 400, "its /bin is a link"),
        ("tools", ["tools"] * 17, 400, "limit of 16"),
    ]:
        reply = server.api("POST", "/v2/sandboxes", {"templateID": template, "layers": layers})
        assert (reply.status, words in reply.json["message"]) == (status, True), reply.json


@pytest.mark.vmm_neutral
@pytest.mark.one_node
def test_the_stock_sdk_creates_from_references_which_are_pulled_once(server, target, tools, tmp_path):
    def templates():
        return {
            name
            for own in server.api("GET", "/aenv/v1/templates").json
            for name in own["names"] or [own["templateID"]]
        }

    before = templates()
    with registry.running(target, tmp_path) as host, ThreadPoolExecutor(3) as pool:
        image, kit = f"{host}/public/app:V1", f"{host}/public/kit"
        registry.push(tools, image)
        registry.push(layout(tmp_path / "kit", [layer(entry("kit", b"here"))]), kit)
        sandboxes = pool.map(lambda _: create(server, image, f"{kit}:/opt"), range(3))
        assert {run(sandbox, "cat /opt/kit") for sandbox in sandboxes} == {"here"}
        assert server.api("POST", "/v2/sandboxes", {"templateID": f"{host}/public/app:v2"}).status == 404
    assert templates() - before == {image.lower(), kit}
    assert run(server.create(image), "echo again") == "again"
    assert server.api("POST", "/v2/sandboxes", {"templateID": f"{host}/public/other"}).status == 503
