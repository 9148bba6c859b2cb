"""From OCI images to what a guest sees."""

import gzip
import json
import random
import struct
import subprocess
import tarfile

import pytest
import registry
from e2b import Sandbox
from harness import run
from images import (
    blob_path,
    digest,
    directory,
    entry,
    hard_link,
    layer,
    layout,
    skopeo_copy,
    symlink,
    tools_layer,
)

NOT_UTF8 = b"caf\xe9-\xff".decode(errors="surrogateescape")
LONG = "/".join(["long"] + ["n" * 255] * 3)
CAP_NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)


def awkward_layers(probe):
    noise = random.Random(1).randbytes
    bottom = layer(
        directory(".", 0o751, xattrs={"user.root": b"yes"}),
        entry("probe", probe.read_bytes(), mode=0o755),
        directory("private", 0o2750, owner=(1000, 3_000_000), xattrs={"user.mark": b"kept"}),
        *(entry(f"sizes/{size}", noise(size)) for size in (0, 1, 4095, 4096, 4097, (1 << 20) + 1)),
        entry("sizes/zeros", bytes(20_000) + b"end"),
        *(entry(f"many/{'!+-'[n % 3]}{n}{'x' * (n % 90)}") for n in range(300)),
        entry("setuid", b"s", mode=0o4755, owner=(5, 6), mtime=1_700_000_000.5),
        entry(
            "attributes",
            xattrs={"user.binary": b"\n\0\xff=", "trusted.note": b"t", "security.capability": CAP_NET_RAW},
        ),
        entry("links/a", b"linked"),
        hard_link("links/b", "links/a"),
        entry("links/far", b"in the lower layer", mode=0o600, owner=(9, 9)),
        symlink("links/dangling", "/" + "t" * 200, owner=(7, 8)),
        entry("nodes/char", kind=tarfile.CHRTYPE, devmajor=1, devminor=3),
        entry("nodes/block", kind=tarfile.BLKTYPE, devmajor=259, devminor=70_000),
        entry("nodes/fifo", kind=tarfile.FIFOTYPE),
        directory("usr/lib"),
        symlink("lib", "usr/lib"),
        *(
            entry(name, b"old")
            for name in ("gone", "gone-tree/a/b", "opaque/hidden", "remade/hidden", "to-dir", "to-file/a")
        ),
        entry("forged/lower"),
    )
    middle = layer(
        entry(f"{LONG}/file", b"gnu long name"),
        symlink("long/link", LONG),
        entry(NOT_UTF8, b"gnu"),
        entry(".wh.gone"),
        entry(".wh.gone-tree"),
        entry(".wh.remade"),
        entry("opaque/-before"),
        entry("opaque/.wh..wh..opq"),
        directory("to-dir", 0o700),
        entry("to-file", b"now a file"),
        directory("fresh"),
        entry("fresh/.wh.never-was"),
        form=tarfile.GNU_FORMAT,
    )
    top = layer(
        entry("private/implied/deep/file", b"the tar has no entry for my parents"),
        hard_link("across", "links/far"),
        entry("lib/through-a-symlink", b"lands in usr"),
        entry(f"{LONG}/{NOT_UTF8}", b"pax"),
        entry("remade/new"),
        entry("twice", b"first"),
        entry("twice", b"second"),
        directory("forged", xattrs={"trusted.overlay.opaque": b"y"}),
    )
    return [bottom, middle, top, layer()]


@pytest.mark.heavy
def test_the_guest_sees_what_umoci_unpacks(server, probe, tmp_path):
    def parse(listing):
        lines = {path: rest for path, *rest in (line.split("\t") for line in listing.splitlines())}
        # A hard link across layers may become a copy, so which name comes first is not compared.
        return {
            path: rest[:1] if path in ("./across", "./links/far") else rest for path, rest in lines.items()
        }

    layers = awkward_layers(probe)
    image = layout(tmp_path / "gzip", layers)
    subprocess.run(
        ["umoci", "unpack", "--image", f"{image}:latest", tmp_path / "bundle"], check=True, umask=0o022
    )
    expected = parse(subprocess.check_output([probe, "tree", tmp_path / "bundle/rootfs"], text=True))
    assert len(expected) > 340 and expected["./links/b"][1] == "./links/a"

    # umoci drops overlayfs's own attributes. We keep them, with no power: forged/lower still shows.
    expected["./forged"] = [expected["./forged"][0].replace("[]", '["trusted.overlay.opaque=y"]')]

    # This umoci reads no zstd, so the same tars are packed a second way.
    mixed = layout(tmp_path / "mixed", layers, compressions=("zstd", "gzip", "plain"))
    sandbox = server.cli("start", "-d", server.cli("pull", f"oci:{mixed}"))
    seen = parse(server.cli("exec", sandbox, "/probe", "tree", "/"))
    for written_by_the_agent in (
        "./etc/hosts",
        "./etc/hostname",
        "./etc/resolv.conf",
        "./etc/mtab",
        "./.dockerenv",
    ):
        del seen[written_by_the_agent]
    expected.setdefault("./etc", seen["./etc"])
    assert seen == expected


@pytest.mark.vmm_neutral
def test_an_image_with_only_a_static_binary_runs_it(server, probe, tmp_path):
    image = layout(
        tmp_path / "scratch", [layer(entry("app", probe.read_bytes(), mode=0o755))], {"User": "1234"}
    )
    assert server.cli("pull", f"oci:{image}:latest") == "scratch:latest"
    sandbox = server.cli("start", "-d", "scratch")
    assert len(bytes.fromhex(server.cli("exec", sandbox, "/app", "random"))) == 16
    assert [server.cli("exec", sandbox, "/app", "resolve", name) for name in ("localhost", "sandbox")] == [
        "1"
    ] * 2
    assert "cannot run /bin/sh" in server.refusal("exec", sandbox, "/bin/bash")


@pytest.mark.vmm_neutral
def test_an_images_settings_apply_over_127_layers(server, probe, tmp_path):
    layers = [tools_layer(probe), *(layer(entry("top", b"%d" % n), entry(f"tmp/{n}")) for n in range(126))]
    config = {"Env": ["GREETING=a=b c", "PATH=/bin"], "WorkingDir": "/made/for/it", "User": "app:extra"}
    server.cli("pull", f"oci:{layout(tmp_path, layers, config)}", "--name", "deep")
    seen = run(
        Sandbox.create("deep"),
        "echo $(id -u) $(id -g) $PWD $GREETING $(cat /top) $(ls /tmp | wc -l) $(stat -c %a /tmp)",
    )
    assert seen == "1000 7 /made/for/it a=b c 125 126 1777"


@pytest.fixture
def unique(request, tmp_path):
    """An image that the server has never seen: its layout, its one tar, and the text of its file /name."""
    tar = layer(
        entry("name", request.node.name.encode()), entry("noise", random.Random(2).randbytes(300_000))
    )
    return layout(tmp_path / "layout", [tar]), tar, request.node.name


@pytest.mark.parametrize("form", ["oci-archive", "docker-archive"])
@pytest.mark.vmm_neutral
def test_archives_load_and_damaged_ones_do_not(server, unique, tmp_path, form):
    image, _, text = unique
    archive = tmp_path / "image.tar"
    skopeo_copy(f"oci:{image}:latest", f"{form}:{archive}:example.com/{form}:1")
    whole, templates = archive.read_bytes(), server.cli("template", "list")

    for content, cause in [
        (whole[:100_000], "damaged archive"),
        (gzip.compress(whole)[:100_000], "damaged archive"),
        (b"not an archive" * 100, "damaged archive"),
        (whole[:100_000] + b"flipped" + whole[100_007:], "digest mismatch"),
    ]:
        archive.write_bytes(content)
        assert cause in server.refusal("pull", f"{form}:{archive}")
    assert server.cli("template", "list") == templates

    archive.write_bytes(gzip.compress(whole, 1))
    assert server.cli("pull", f"{form}:{archive}") == f"example.com/{form}:1"
    assert Sandbox.create(f"example.com/{form}:1").files.read("/name") == text


@pytest.mark.vmm_neutral
def test_bad_layouts_are_refused_by_their_cause(server, unique, tmp_path):
    _, tar, _ = unique
    stored = server.stored_bytes()
    missing = layout(tmp_path / "missing", [tar], compressions=["plain"])
    blob_path(missing, tar).unlink()
    for reference, cause in [
        (f"oci:{layout(tmp_path / 'short', [tar[:100_000]])}", "damaged archive"),
        (f"oci:{layout(tmp_path / 'arm', [tar], architecture='arm64')}", "linux/arm64"),
        (f"oci:{layout(tmp_path / 'tall', [layer()] * 251)}", "limit of 250"),
        (f"oci:{missing}", "is missing"),
        (f"oci:{missing}:other", '["latest"]'),
        (f"oci:{tmp_path}/nowhere", "does not exist"),
    ]:
        assert cause in server.refusal("pull", reference)
    assert (
        "not an image reference"
        in server.api("POST", "/aenv/v1/pulls", {"reference": f"oci:{missing}"}).json["message"]
    )
    assert server.stored_bytes() == stored


@pytest.mark.vmm_neutral
def test_pulls_from_a_registry(server, target, unique, tmp_path):
    image, tar, text = unique
    # An index whose first entry is for another machine.
    other = layout(tmp_path / "arm", [layer(entry("name", b"arm"))], architecture="arm64")
    subprocess.run(["cp", "-r", other / "blobs", image], check=True)
    entries = [
        {
            **json.loads((root / "index.json").read_text())["manifests"][0],
            "platform": {"os": "linux", "architecture": name},
        }
        for root, name in [(other, "arm64"), (image, "amd64")]
    ]
    media_type = "application/vnd.oci.image.index.v1+json"
    index = json.dumps({"schemaVersion": 2, "mediaType": media_type, "manifests": entries}).encode()
    blob_path(image, index).write_bytes(index)
    top = {"mediaType": media_type, "digest": digest(index), "size": len(index)}
    (image / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [top]}))

    with registry.running(target, tmp_path) as host:
        registry.push(image, f"{host}/public/app:1", "--all")
        registry.push(image, f"{host}/private/app:1", "--format", "v2s2")

        blob = gzip.compress(tar, 1, mtime=0)
        (stored,) = tmp_path.glob(f"docker/**/blobs/**/{digest(blob)[7:]}/data")
        stored.write_bytes(blob[:1000] + b"flipped" + blob[1007:])
        assert "digest mismatch" in server.refusal("pull", f"{host}/public/app:1")
        stored.write_bytes(blob)

        assert server.cli("pull", f"{host}/public/app:1") == f"{host}/public/app:1"
        sandbox = server.cli("start", "-d", f"{host}/public/app:1")
        assert Sandbox.connect(sandbox).files.read("/name") == text

        stored.unlink()
        server.cli("pull", f"{host}/public/app@{digest(index)}", "--name", "converted-once")
        assert "was not found" in server.refusal("pull", f"{host}/public/app:2")
        assert "aenv login" in server.refusal("pull", f"{host}/private/app:1")
        server.cli("pull", f"{host}/private/app:1", env=registry.logged_in(host, tmp_path))
    assert "cannot reach the registry" in server.refusal("pull", f"{host}/public/app:1")


@pytest.mark.vmm_neutral
def test_a_hostile_tar_touches_nothing_on_the_host(server, probe, tmp_path):
    victim = tmp_path / "victim"
    victim.write_text("whole")
    hostile = layer(
        entry("../" * 20 + str(victim), b"climbed"),
        symlink("out", str(tmp_path)),
        entry("out/victim", b"through a link"),
        entry("out/victim", b"twice"),
    )
    image = layout(tmp_path / "hostile", [tools_layer(probe), hostile])
    assert Sandbox.create(server.cli("pull", f"oci:{image}")).files.read(str(victim)) == "twice"
    assert victim.read_text() == "whole"

    absurd = entry("absurd", size=1 << 50)[0].tobuf()
    assert "limit of 256 GiB" in server.refusal("pull", f"oci:{layout(tmp_path / 'absurd', [absurd])}")
