"""A client for training on aenv. A sandbox or a snapshot is this package's object, E2B's, or its ID."""

from .client import AsyncClient, Client
from .errors import Error, SandboxEnded, SandboxLost
from .results import Change, Grade, Node, Outcome, Result, Sandbox, Snapshot, Tree
from .sandboxes import metadata

__all__ = [
    "AsyncClient",
    "Change",
    "Client",
    "Error",
    "Grade",
    "Node",
    "Outcome",
    "Result",
    "Sandbox",
    "SandboxEnded",
    "SandboxLost",
    "Snapshot",
    "Tree",
    "metadata",
]
