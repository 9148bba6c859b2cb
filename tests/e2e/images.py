"""OCI images made by hand, so that their tars hold exactly what a test wants."""

import gzip
import hashlib
import io
import json
import random
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

LAYER = "application/vnd.oci.image.layer.v1.tar"
COMPRESSIONS = {
    "plain": (LAYER, lambda tar: tar),
    "gzip": (f"{LAYER}+gzip", lambda tar: gzip.compress(tar, 1, mtime=0)),
    "zstd": (f"{LAYER}+zstd", lambda tar: subprocess.check_output(["zstd", "-c"], input=tar)),
}


def entry(name, content=b"", kind=tarfile.REGTYPE, mode=0o644, owner=(0, 0), xattrs=(), **fields):
    info = tarfile.TarInfo(name)
    info.type, info.mode, info.size, info.mtime = kind, mode, len(content), 1_700_000_000
    info.uid, info.gid = owner
    info.pax_headers = {
        f"SCHILY.xattr.{key}": value.decode(errors="surrogateescape") for key, value in dict(xattrs).items()
    }
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content


def directory(name, mode=0o755, **options):
    return entry(name, kind=tarfile.DIRTYPE, mode=mode, **options)


def symlink(name, target, **options):
    return entry(name, kind=tarfile.SYMTYPE, linkname=target, **options)


def hard_link(name, target):
    return entry(name, kind=tarfile.LNKTYPE, linkname=target)


def layer(*entries, form=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=form, encoding="utf-8") as archive:
        for info, content in entries:
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def tools_layer(probe):
    """Busybox, the probe and one account. There is no bash."""
    busybox = Path(shutil.which("busybox"))
    applets = subprocess.check_output([busybox, "--list"], text=True).split()
    return layer(
        directory("bin"),
        entry("bin/busybox", busybox.read_bytes(), mode=0o755),
        *(symlink(f"bin/{name}", "busybox") for name in applets if name != "busybox"),
        entry("bin/probe", probe.read_bytes(), mode=0o755),
        directory("etc"),
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/srv:/bin/sh\n"),
        entry("etc/group", b"root:x:0:\napp:x:1000:\nextra:x:7:app\n"),
        directory("root", 0o700),
        directory("srv", owner=(1000, 1000)),
        directory("tmp", 0o1777),
    )


def host_layer(programs, others=()):
    """This host's programs, with their libraries and with links in /bin."""
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
    files = sorted(path for path in {*programs, *others, *map(Path, libraries)} if path.is_file())
    links = [symlink(f"bin/{program.name}", str(program)) for program in programs]
    return layer(*(entry(str(path)[1:], path.read_bytes(), mode=0o755) for path in files), *links)


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def blob_path(root, content):
    return root / "blobs" / digest(content).replace(":", "/")


def layout(root, layers, config=None, compressions=("gzip",), architecture="amd64", annotate=None):
    """Writes an OCI layout with the tag `latest`. The compressions are used in turn."""

    def blob(media_type, content):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        blob_path(root, content).write_bytes(content)
        return {"mediaType": media_type, "digest": digest(content), "size": len(content)}

    (root / "blobs/sha256").mkdir(parents=True)
    stored = []
    for number, tar in enumerate(layers):
        media_type, compress = COMPRESSIONS[compressions[number % len(compressions)]]
        stored.append(blob(media_type, compress(tar)) | ({"annotations": annotate(tar)} if annotate else {}))
    platform = {"os": "linux", "architecture": architecture}
    rootfs = {"type": "layers", "diff_ids": [digest(tar) for tar in layers]}
    config = blob(
        "application/vnd.oci.image.config.v1+json", {**platform, "config": config or {}, "rootfs": rootfs}
    )
    media_type = "application/vnd.oci.image.manifest.v1+json"
    manifest = blob(
        media_type, {"schemaVersion": 2, "mediaType": media_type, "config": config, "layers": stored}
    )
    manifest["annotations"] = {"org.opencontainers.image.ref.name": "latest"}
    (root / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [manifest]}))
    (root / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return root


def skopeo_copy(source, destination, *flags):
    subprocess.run(
        ["skopeo", "--insecure-policy", "copy", "--quiet", *flags, source, destination], check=True
    )


def pull_noise(server, probe, directory, mib):
    """An image with a file that does not compress. Returns its name, and what `probe sum /noise` prints."""
    noise = random.Random(directory.name).randbytes(mib << 20)
    image = layout(
        directory, [tools_layer(probe), layer(entry("noise", noise))], compressions=["gzip", "plain"]
    )
    checksum = subprocess.check_output([probe, "sum", "/dev/stdin"], input=noise).decode().strip()
    return server.cli("pull", f"oci:{image}"), checksum


def docker_archive(path, name, layers, config):
    """Writes an image as `docker save` does."""
    rootfs = {"type": "layers", "diff_ids": [digest(tar) for tar in layers]}
    config = {"os": "linux", "architecture": "amd64", "config": config, "rootfs": rootfs}
    files = {f"{number}.tar": tar for number, tar in enumerate(layers)}
    manifest = [{"Config": "config.json", "RepoTags": [f"{name}:latest"], "Layers": list(files)}]
    files |= {"manifest.json": json.dumps(manifest).encode(), "config.json": json.dumps(config).encode()}
    path.write_bytes(layer(*(entry(*file) for file in files.items())))
    return path
