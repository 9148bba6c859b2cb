"""Makes images of local directories."""

import hashlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from . import archive
from .connection import Connection
from .errors import Error
from .steps import Blocking, Request, Steps


def listed(texts: str | Sequence[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def ensure_layer(server: Connection, layer: str) -> Steps[str]:
    """Returns `SOURCE[:/path]` as the server takes it."""
    source, colon, path = layer.strip().partition(":/")
    return (yield from ensure_image(server, source)) + colon + path


def ensure_image(server: Connection, source: str) -> Steps[str]:
    """Returns the name of an image. The same directory gives the same one, and is uploaded once."""
    if not source.startswith(("/", ".")):
        return source
    if not Path(source).is_dir():
        raise NotADirectoryError(f"{source} is no directory: name the one that holds the files")
    with tempfile.TemporaryFile() as tar:
        digest: str = yield Blocking(lambda: pack(Path(source), tar))
        # The server deletes an image with such a name once it has had no use for a week.
        name = f"layer-{digest[:48]}"
        try:
            yield from server.call(Request("GET", f"/aenv/v1/templates/{name}"))
        except Error as error:
            if error.status != 404:
                raise
            yield from server.call(Request("PUT", f"/aenv/v1/layers/sha256:{digest}", source=tar))
            yield from server.call(
                Request("POST", "/aenv/v1/images", {"name": name, "layers": [f"sha256:{digest}"]})
            )
    return name


def pack(directory: Path, tar: IO[bytes]) -> str:
    archive.pack(directory, tar)
    tar.seek(0)
    digest = hashlib.sha256()
    while chunk := tar.read(1 << 20):
        digest.update(chunk)
    return digest.hexdigest()
