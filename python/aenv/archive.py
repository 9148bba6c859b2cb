"""A file or a tree as one tar, whose first entry is named `.`."""

import os
import shutil
import tarfile
from pathlib import Path, PurePosixPath
from typing import IO


def pack(source: Path, tar: IO[bytes]) -> None:
    """Its files belong to root. Devices, sockets and pipes are left out."""

    def as_roots(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        return None if entry.isdev() else entry

    with tarfile.open(fileobj=tar, mode="w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(source.resolve(strict=True), ".", filter=as_roots)


def unpack(tar: IO[bytes], root: Path) -> None:
    """The sandbox made the tar, so nothing is written outside `root` or through a link, whatever it holds.

    `tarfile`'s own filters would refuse a harmless link to /usr/bin, and older Pythons lack them.
    """
    directories: set[Path] = set()
    files: set[Path] = set()
    tar.seek(0)
    with tarfile.open(fileobj=tar, mode="r:") as archive:
        for entry in archive:
            name = PurePosixPath(entry.name)
            path = root / name
            is_inside = ".." not in name.parts and not name.is_absolute() and path.parent in directories
            is_root = path == root and not directories and (entry.isdir() or entry.isreg())
            is_plain = entry.isdir() or entry.issym() or (entry.isreg() and not entry.issparse())
            is_copy = entry.islnk() and root / entry.linkname in files and root / entry.linkname != path
            if not (is_root or (is_inside and path != root)) or not (is_plain or is_copy):
                raise ValueError(f"the sandbox sent {entry.name!r}, which cannot be copied safely")
            if path.is_symlink() or path.is_file():
                path.unlink()
                files.discard(path)
            if entry.isdir():
                path.mkdir(exist_ok=True)
                directories.add(path)
            elif entry.issym():
                path.symlink_to(entry.linkname)
            elif entry.islnk():
                os.link(root / entry.linkname, path)
            elif content := archive.extractfile(entry):
                with path.open("xb") as file:
                    shutil.copyfileobj(content, file)
                path.chmod(entry.mode & 0o777)
                files.add(path)
