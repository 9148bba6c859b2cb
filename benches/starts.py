"""`aenv bench`, on a server that does nothing else."""

import subprocess
import sys
import tempfile
from pathlib import Path

from server import running


def main() -> None:
    with tempfile.TemporaryDirectory() as home, running(sys.argv[1], Path(home)):
        subprocess.run([sys.argv[1], "--home", home, "bench", *sys.argv[2:]], check=True)


if __name__ == "__main__":
    main()
