"""Operations are generators that yield what they need done, so that both clients can run the same ones."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    """Gives an `httpx.Response`."""

    method: str
    path: str
    json: object = None
    query: Mapping[str, str | None] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    #: The body, which is read from its start.
    source: IO[bytes] | None = None
    #: Takes the body of a successful reply.
    sink: IO[bytes] | None = None
    #: For how long the server may be silent. A connection can die without a word.
    timeout: float = 900


@dataclass(frozen=True)
class Sleep:
    seconds: float


@dataclass(frozen=True)
class Blocking:
    """Work on local files, which must not hold up an event loop. Gives its result."""

    work: Callable[[], object]


@dataclass(frozen=True)
class Cleanup:
    """Steps whose failure is ignored, and which go on if their caller is cancelled."""

    steps: "Steps[object]"


Steps = Generator[Request | Sleep | Blocking | Cleanup, Any, T]
