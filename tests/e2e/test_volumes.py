"""Volumes, from the content API and from sandboxes."""

import contextlib
import hashlib
import io
import random
import signal

import pytest
from e2b import CommandExitException, NotFoundException, SandboxException, Volume, VolumeException
from harness import fork, run, wait_until
from projects import project

MIB = 1 << 20


@pytest.fixture
def volume(server):
    volume = Volume.create("data")
    yield volume
    server.kill_all()
    Volume.destroy(volume.volume_id)


def mounting(server, **options):
    return server.create("tools", volume_mounts={"/mnt/data": "data"}, **options)


def failure(sandbox, command, **options):
    with pytest.raises(CommandExitException) as caught:
        run(sandbox, command, **options)
    return caught.value.stderr


@pytest.mark.vmm_neutral
def test_every_method_of_the_python_sdk(server, volume):
    assert [(it.volume_id, it.name) for it in Volume.list()] == [(volume.volume_id, "data")]
    assert Volume.get_info(volume.volume_id).name == "data"
    assert server.api("GET", f"/volumes/{volume.volume_id}").json["domain"]
    with pytest.raises(VolumeException, match="exists"):
        Volume.create("data")

    made = volume.make_dir("/a/b", force=True, uid=7, mode=0o750)
    assert (made.path, made.uid, made.gid, made.mode, made.type.value) == (
        "/a/b",
        7,
        9090,
        0o750,
        "directory",
    )
    large = random.Random(1).randbytes(9 * MIB + 5)
    assert volume.write_file("a/b/large", io.BytesIO(large)).size == len(large)
    assert volume.write_file("/a/é ?#%.txt", "téxt").mode == 0o666
    other = Volume.connect(volume.volume_id)
    assert (
        other.read_file("/a/b/large", format="bytes") == large and other.read_file("/a/é ?#%.txt") == "téxt"
    )
    assert [it.path for it in other.list("/a", depth=2)] == ["/a/b", "/a/b/large", "/a/é ?#%.txt"]
    assert (
        other.update_metadata("/a/b/large", gid=1, mode=0o600).mode
        == other.get_info("a/b/large").mode
        == 0o600
    )

    with pytest.raises(VolumeException, match="exists"):
        volume.write_file("/a/b/large", "short")
    assert volume.write_file("/a/b/large", "short", force=True).mode == 0o600
    assert b"".join(volume.read_file("/a/b/large", format="stream")) == b"short"
    for missing in (
        lambda: volume.write_file("/no/parent", "x"),
        lambda: volume.read_file("/../../etc/passwd"),
    ):
        with pytest.raises(NotFoundException):
            missing()
    with pytest.raises(VolumeException):
        volume.remove("/")
    volume.remove("/a")
    assert not volume.exists("/a/b") and server.api("GET", "/volumes").json[0]["usedBytes"] == 0
    assert Volume.destroy(volume.volume_id) and not Volume.destroy(volume.volume_id)


@pytest.mark.vmm_neutral
def test_a_token_is_for_one_volume_and_ends_with_its_key(server, volume, tools):
    def status(volume, token):
        return server.api(
            "GET", f"/volumecontent/{volume}/dir?path=/", key="", headers={"Authorization": f"Bearer {token}"}
        ).status

    with project(server, tools) as other:
        own = other.api("POST", "/volumes", {"name": "own"}).json
        assert [status(it, own["token"]) for it in (own["volumeID"], volume.volume_id)] == [200, 401]
        assert other.api("GET", f"/volumes/{volume.volume_id}").status == 404
        with pytest.raises(SandboxException, match="no volume named"):
            other.create(volume_mounts={"/data": "data"})
        other.limit("--storage", "1")
        with pytest.raises(VolumeException, match="limit"):
            Volume.connect(own["volumeID"], api_key=other.key).write_file("large", bytes(2 * MIB))
        other.cli("volume", "delete", "own")
    assert status(own["volumeID"], own["token"]) == 401


@pytest.mark.heavy
def test_sandboxes_share_a_volume_through_all_that_they_can_do(server, volume):
    volume.write_file("/given", "from the API")
    one, other = mounting(server), mounting(server)
    assert one.get_info().volume_mounts == [{"name": "data", "path": "/mnt/data"}]
    assert run(other, "cat /mnt/data/given; ls /mnt/data/new 2>/dev/null || true") == "from the API"
    run(one, "cd /mnt/data; echo one >new; probe fill large 3 1; echo again >given", user="app")
    digest = run(other, "sha256sum </mnt/data/large").split()[0]
    assert digest == hashlib.sha256(volume.read_file("/large", format="bytes")).hexdigest()
    assert run(other, "cd /mnt/data; cat new given; stat -c %U new") == "one\nagain\napp"

    # It has a file open, with a write that is not yet on the host.
    writer = """exec 3>>/mnt/data/log; echo before >&3; touch /begun
        until [ -e /go ]; do sleep 0.2; done; echo after >&3"""
    run(one, f"({writer}; exec 3>&-; touch /done) >/dev/null 2>&1 & until [ -e /begun ]; do sleep 0.1; done")
    one.pause()
    run(one.connect(), "touch /go; until [ -e /done ]; do sleep 0.1; done")
    assert volume.read_file("/log") == "before\nafter\n"

    [child] = fork(one)
    snapshot = one.create_snapshot().snapshot_id
    assert [run(it, "mkdir /mnt/data/lock 2>/dev/null && echo won || echo lost") for it in (child, one)] == [
        "won",
        "lost",
    ]
    assert run(server.create(snapshot), "ls /mnt/data") == "", "a snapshot has no volume"
    server.client.rollback(one, snapshot)
    assert run(one, "ls -d /mnt/data/lock") == "/mnt/data/lock"
    server.cli("template", "delete", snapshot)


@pytest.mark.vmm_neutral
@pytest.mark.long
def test_a_mount_outlasts_the_server_and_its_own_memory(server, volume):
    sandbox = mounting(server)
    script = """cd /mnt/data
        for n in $(seq 9999); do [ -e /stop ] && break; mkdir $n; echo $n >$n/a; mv $n/a $n/b; done"""
    run(sandbox, f"(sh -ec '{script}'; echo $? >/status) >/errors 2>&1 &")

    def goes_on():
        count = len(volume.list("/"))
        wait_until(lambda: len(volume.list("/")) > count + 1)

    goes_on()
    server.reload()
    goes_on()
    server.stop(signal.SIGKILL)
    server.start()
    goes_on()
    assert run(sandbox, "touch /stop; until [ -s /status ]; do sleep 0.1; done; cat /errors /status") == "0"
    names = [it.name for it in volume.list("/")]
    assert [volume.read_file(f"/{name}/b") for name in names] == [f"{name}\n" for name in names]

    run(
        sandbox,
        "(exec >/mnt/data/open; echo unclosed; touch /begun; sleep 999) 2>&- &"
        " until [ -e /begun ]; do :; done",
    )
    server.cli("pause", sandbox.sandbox_id, "--no-memory")
    assert run(sandbox.connect(), "cat /mnt/data/open") == "unclosed"
    server.client.set_idle(sandbox, 1)
    wait_until(lambda: server.describe(sandbox).get("asleep"))
    assert run(sandbox, "cat /mnt/data/1/b") == "1"


@pytest.mark.vmm_neutral
def test_a_volume_behaves_as_a_disk_does(server, volume):
    script = """
        mkdir -p a/b/c d; echo text >a/f; ln a/f hard; ln -s ../a/f d/soft; printf 'x' >"$(printf 'odd\\377')"
        echo more >>hard; mv a/b d/moved; truncate -s 3000000 sparse
        dd if=a/f of=sparse bs=1 seek=1048574 conv=notrunc
        chmod 640 a/f; chown 1000:7 hard; touch -d @1000000000 a/f; cp -p a/f copy; mv copy d/soft2
        mkdir many
        for n in $(seq 150); do : >many/a-name-that-is-long-enough-to-need-several-listings-$n; done
        rmdir d || echo refused; mv d d/moved/c || echo refused; exec 3<hard; rm hard a/f; cat <&3; exec 3<&-
        mkdir -m 700 private; mkdir -m 1777 sticky; touch sticky/roots
        su app -c 'touch private/x; rm -f sticky/roots; chmod 777 sparse; chown app sticky
            touch sticky/own' || true
        find . ! -type d | sort | xargs stat -c '%n %F %a %u:%g %s %h' | md5sum
        md5sum sparse d/soft2; stat -c %Y d/soft2
        ls sticky private; readlink d/soft; rm -r many; ls
    """
    sandbox = mounting(server)
    on_disk, on_volume = (
        run(sandbox, f"cd {place}; ({script}) 2>/dev/null", timeout=0) for place in ("/srv", "/mnt/data")
    )
    assert on_volume == on_disk and "refused\nrefused\ntext\nmore" in on_disk


@pytest.mark.vmm_neutral
def test_the_host_enforces_read_only_mounts_and_limits(server, tmp_path):
    (tmp_path / "set/deep").mkdir(parents=True)
    (tmp_path / "set/deep/run").write_text("#!/bin/sh\necho ran")
    (tmp_path / "set/deep/run").chmod(0o755)
    with contextlib.ExitStack() as stack:
        for name in "set", "cache":
            server.cli("volume", "create", name, "--limit", "2MiB")
            stack.callback(server.try_cli, "volume", "delete", name)
        server.cli("volume", "put", "set", tmp_path / "set", "/")
        mounts = "--volume=set:/set:ro", "--volume=cache:/var/cache/"
        sandbox = server.attach(server.cli("start", "--detach", "tools", *mounts))
        assert run(sandbox, "/set/deep/run") == "ran"
        assert "Read-only" in failure(sandbox, "mount -o remount,rw /set; touch /set/new")
        assert (
            "quota"
            in failure(sandbox, "dd if=/dev/zero of=/var/cache/large bs=1M count=3 conv=fsync").lower()
        )
        server.cli("volume", "limit", "cache", "1GiB")
        run(
            sandbox,
            "dd if=/dev/zero of=/var/cache/large bs=1M count=20 conv=fsync; echo kept >/var/cache/note",
        )
        assert server.cli("volume", "cat", "cache", "note") == "kept" and "large" in server.cli(
            "volume", "list", "cache"
        )
        server.cli("volume", "delete", "cache")
        assert "Stale" in failure(sandbox, "ls /var/cache") and run(sandbox, "ls /set") == "deep"

        by_metadata = server.create(
            "tools", volume_mounts={"/set": "set"}, metadata={"aenv.readOnlyVolumes": "set"}
        )
        assert "Read-only" in failure(by_metadata, "touch /set/new")
        with pytest.raises(SandboxException, match="400.*another path"):
            server.create("tools", volume_mounts={"/etc/passwd": "set"})
