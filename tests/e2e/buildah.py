"""Real buildah, as the judge of what a Dockerfile means. It reaches no registry."""

import json
import os
import subprocess
from pathlib import Path

PROGRAM = "buildah/bin/buildah"


class Buildah:
    def __init__(self, program, work):
        self.program, self.work = program, work
        self.policy = work / "policy.json"
        self.policy.write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))

    def run(self, *arguments):
        storage = ["--root", self.work / "root", "--runroot", self.work / "run", "--storage-driver", "vfs"]
        env = {"PATH": f"{self.program.parent}:{os.environ['PATH']}", "HOME": self.work, "TMPDIR": self.work}
        result = subprocess.run(
            [self.program, *storage, *arguments], env=env, umask=0o022, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def add(self, layout, name):
        self.run("tag", self.run("pull", "--quiet", "--signature-policy", self.policy, f"oci:{layout}"), name)

    def build(self, dockerfile, context, *flags):
        """Returns the image's root and its configuration."""
        # Only Docker's format has SHELL.
        common = ["--isolation=chroot", "--format=docker", "--pull=never", "--signature-policy", self.policy]
        # Its defaults are over many a host's hard limits.
        limits = ["--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096"]
        self.run("build", *common, *limits, "--tag=result", "--file", dockerfile, *flags, context)
        container = self.run("from", "--pull=never", "--signature-policy", self.policy, "result")
        config = json.loads(self.run("inspect", "--type=image", "result"))["Docker"]["config"]
        return Path(self.run("mount", container)), config
