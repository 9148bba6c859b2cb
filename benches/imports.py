"""Importing an image of one gzip layer, against unpacking it with umoci."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from server import compare, running, timed

ROUNDS = 3


def both(program: str, layout: Path) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as directory:
        with running(program, Path(directory, "home")) as server:
            server.settle()
            own, _ = timed(lambda: server.cli("pull", f"oci:{layout}", "--name", "image"))
        os.sync()
        unpack = ["umoci", "unpack", "--image", f"{layout}:latest", f"{directory}/bundle"]
        return own, timed(lambda: subprocess.run(unpack, check=True))[0]


def main() -> None:
    with tempfile.TemporaryDirectory() as layout:
        source = f"docker-archive:{os.environ['BASE_IMAGE']}"
        subprocess.run(
            ["skopeo", "--insecure-policy", "copy", "--quiet", source, f"oci:{layout}:latest"], check=True
        )
        own, other = zip(*(both(sys.argv[1], Path(layout)) for _ in range(ROUNDS)), strict=True)
    compare("import of base", statistics.median(own), statistics.median(other), "s", "umoci's")


if __name__ == "__main__":
    main()
