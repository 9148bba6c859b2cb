"""What the Dockerfiles are built from, which is the same for Docker and for aenv."""

import contextlib
import gzip
import hashlib
import os
import subprocess
import sys

from harness import wait_until
from images import directory, entry, layer, symlink

WEB, GIT = "http://127.0.0.1:8765", "git://127.0.0.1:9418/context.git"
CHECKSUM = "sha256:" + hashlib.sha256(b"a.txt\n").hexdigest()
RECORD = "echo $(id -u) $(pwd) $0 $* >/tmp/ran; exec sleep 9999"
# The configurations of small images, which have Busybox.
BASES = {
    "app": {"User": "app", "WorkingDir": "/srv", "Cmd": ["sh"]},
    "box": {"Cmd": ["sh"]},
    "entrypoint": {"Entrypoint": ["sh", "-c", RECORD, "entry"], "Cmd": ["own"], "WorkingDir": "/etc"},
    "onbuild": {"OnBuild": ["ENV A=trigger", "RUN echo $A >/out"], "Cmd": ["sh"]},
    "shell": {"Shell": ["/bin/env", "A=inherited", "/bin/sh", "-c"], "Cmd": ["sh"]},
}


def make_context(parent):
    root = parent / "context.git"
    for name in "a.txt", "b.txt", "src/run.sh", "src/lib/a.py":
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{name}\n")
        os.utime(root / name, (1_700_000_000,) * 2)
    (root / "src/run.sh").chmod(0o755)
    git = ["git", "-C", root, "-c", "user.name=test", "-c", "user.email=test@example.test"]
    for arguments in ["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "first"]:
        subprocess.run([*git, *arguments], check=True)

    (root / ".dockerignore").write_text(".git\n.dockerignore\n")
    files = layer(directory("d", 0o750, owner=(5, 6)), entry("d/f", b"f\n", mode=0o4755), symlink("d/l", "f"))
    (root / "files.tar.gz").write_bytes(gzip.compress(files, mtime=0))
    return root


@contextlib.contextmanager
def serving(context, wrapper=()):
    """Serves the context at WEB and at GIT, in the network namespace that `wrapper` enters."""
    web = [sys.executable, "-m", "http.server", "--bind=127.0.0.1", f"--directory={context}", "8765"]
    programs = subprocess.check_output(["git", "--exec-path"], text=True).strip()
    git = [
        f"{programs}/git-daemon",
        "--export-all",
        "--reuseaddr",
        "--listen=127.0.0.1",
        f"--base-path={context.parent}",
    ]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with contextlib.ExitStack() as stack:
        for command in web, git:
            stack.callback(stack.enter_context(subprocess.Popen([*wrapper, *command], **quiet)).kill)
        listening = [*wrapper, "ss", "-Htln", "sport = 8765 or sport = 9418"]
        wait_until(lambda: len(subprocess.check_output(listening).splitlines()) == 2)
        yield
