"""Docker Hub and repositories of packages, played inside the world. Debian's stand in for Ubuntu's."""

import contextlib
import functools
import json
import re
import shutil
import ssl
import subprocess
import tarfile
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import registry
from harness import wait_until
from images import directory, entry, layer, layout, symlink
from world import ONE, TWO

# The last two are fixed in inspect-sandboxes and in Docker's engine.
PACKAGES, DOCKER, HUB = "packages.test", "download.docker.com", "registry-1.docker.io"
APT_SOURCES = entry("etc/apt/sources.list", f"deb [trusted=yes] http://{PACKAGES}/ ./\n".encode())
# What inspect-sandboxes asks for, and the package of Debian's that is renamed to each.
DOCKER_VERSION = "5:29.5.2-1~ubuntu.24.04~noble"
DOCKER_PACKAGES = {
    "docker-ce": "docker.io",
    "docker-ce-cli": "docker-cli",
    "containerd.io": "containerd",
    "docker-compose-plugin": "docker-compose",
    "docker-buildx-plugin": None,
}


def output(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, **options).stdout


def ubuntu_image(root, plain, certificate):
    own = layer(
        APT_SOURCES,
        entry("etc/ssl/certs/ca-certificates.crt", certificate.read_bytes()),
        entry("usr/sbin/policy-rc.d", b"#!/bin/sh\nexit 101\n", mode=0o755),
    )
    config = {
        "Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
        "Cmd": ["/bin/bash"],
    }
    return layout(root, [plain.read_bytes(), own], config)


def busybox_image(root):
    program = Path(shutil.which("busybox"))
    applets = set(output(program, "--list", text=True).split()) - {"busybox"}
    files = layer(
        directory("bin"),
        entry("bin/busybox", program.read_bytes(), mode=0o755),
        *(symlink(f"bin/{name}", "busybox") for name in sorted(applets)),
        directory("tmp", 0o1777),
    )
    return layout(root, [files], {"Cmd": ["sh"]})


def apt_repository(root, packages):
    root.mkdir()
    for package in packages.glob("*.deb"):
        # The epoch in a file's name is escaped, which a URL would undo.
        (root / package.name.replace("%", "")).symlink_to(package)
    (root / "Packages").write_bytes(output("apt-ftparchive", "packages", ".", cwd=root))
    return root


def stand_in(name, real, packages, source):
    """Merely depending on the real one would not do, because it conflicts with this name."""
    fields = f"Package: {name}\nVersion: {DOCKER_VERSION}\nArchitecture: amd64\n"
    if real:
        output("dpkg-deb", "--raw-extract", *packages.glob(f"{real}_*.deb"), source)
        depends = re.search("^Depends: .*", (source / "DEBIAN/control").read_text(), re.MULTILINE)[0]
        fields += f"Provides: {real}\n{re.sub(r' [(].*?[)]', '', depends)}\n"
    (source / "DEBIAN").mkdir(parents=True, exist_ok=True)
    (source / "DEBIAN/control").write_text(f"{fields}Maintainer: aenv\nDescription: stand-in\n")
    return source


def docker_repository(root, packages):
    top = root / "linux/ubuntu"
    suite = top / "dists/noble"
    (suite / "stable/binary-amd64").mkdir(parents=True)
    for name, real in DOCKER_PACKAGES.items():
        source = stand_in(name, real, packages, root / name)
        output("dpkg-deb", "-Znone", "--build", source, top / f"{name}.deb")
    (suite / "stable/binary-amd64/Packages").write_bytes(output("apt-ftparchive", "packages", ".", cwd=top))
    release = b"Suite: noble\nComponents: stable\n" + output("apt-ftparchive", "release", suite)
    (suite / "Release").write_bytes(release)
    (root / "key").write_bytes(key := output("sqop", "generate-key", "test"))
    (suite / "Release.gpg").write_bytes(output("sqop", "sign", root / "key", input=release))
    (top / "gpg").write_bytes(output("sqop", "extract-cert", input=key))
    return root


class Files(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(world, root, port, tls=None):
    handler = functools.partial(Files, directory=root)
    with world.run(lambda: ThreadingHTTPServer((ONE, port), handler)) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@contextlib.contextmanager
def hub(world, target, root, certificate, key):
    """What the registry under `root` holds, for engines in guests, which cannot reach its token service."""
    config, log = root / "hub.yml", root / "hub.log"
    http = {"addr": f"{TWO}:443", "tls": {"certificate": str(certificate), "key": str(key)}}
    storage = {"filesystem": {"rootdirectory": str(root)}}
    config.write_text(json.dumps({"version": "0.1", "storage": storage, "http": http}))
    command = [target / registry.PROGRAM, "serve", config]
    with (
        log.open("w") as file,
        world.run(lambda: subprocess.Popen(command, stdout=file, stderr=file)) as process,
    ):
        try:
            wait_until(lambda: "listening on" in log.read_text(), log.read_text)
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def running(world, target, root):
    """Yields the address of a mirror of the Hub, for the server."""
    made, certificate, key = target / "frameworks", root / "hosts.pem", root / "hosts.key"
    request = (
        f"req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=DNS:{DOCKER},DNS:{HUB}"
    )
    output("openssl", *request.split(), "-keyout", key, "-out", certificate)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with (
        registry.running(target, root) as mirror,
        hub(world, target, root, certificate, key),
        serving(world, apt_repository(root / PACKAGES, made / "packages"), 80),
        serving(world, docker_repository(root / DOCKER, made / "packages"), 443, tls),
        world.naming({PACKAGES: ONE, DOCKER: ONE, HUB: TWO}),
    ):
        ubuntu = ubuntu_image(root / "ubuntu", made / "plain.tar", certificate)
        registry.push(ubuntu, f"{mirror}/library/ubuntu:24.04")
        registry.push(busybox_image(root / "busybox"), f"{mirror}/library/busybox:1.37")
        yield mirror


@contextlib.contextmanager
def python_packages(world, target, root):
    """Yields the base image, with apt and pip pointed at what the code interpreter needs."""
    files = apt_repository(root / PACKAGES, target / "interpreter/packages")
    (files / "wheels").symlink_to(target / "interpreter/wheels")
    pip = f"[global]\nno-index = yes\nfind-links = http://{PACKAGES}/wheels/\ntrusted-host = {PACKAGES}\n"
    with tarfile.open(target / "base.tar") as saved:
        layers = [
            saved.extractfile("layer.tar").read(),
            layer(APT_SOURCES, entry("etc/pip.conf", pip.encode())),
        ]
        config = json.load(saved.extractfile("config.json"))["config"]
    with serving(world, files, 80), world.naming({PACKAGES: ONE}):
        yield layout(root / "base", layers, config, compressions=["plain"])
