"""What aenv offers beside E2B's SDK. A sandbox or a snapshot is the SDK's object, or its ID."""

from .client import Client, metadata
from .connection import Error
from .results import Change, Node, Outcome, Result, Tree

__all__ = ["Change", "Client", "Error", "Node", "Outcome", "Result", "Tree", "metadata"]
