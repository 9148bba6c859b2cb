"""Requests to the server. They are repeated through its reloads and restarts, and its refusals are raised."""

import os
import time
import uuid
from asyncio import CancelledError
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import httpx

from .errors import Error, SandboxEnded, SandboxLost
from .steps import Cleanup, Request, Sleep, Steps

TRANSIENT = 429, 502, 503, 504
# The server has died in the middle of the request, and cannot tell what came of it.
OUTCOME_UNKNOWN = "idempotency_outcome_unknown"
MAX_UNKNOWN_OUTCOMES = 3
PAUSED = "sandbox_paused"


class Connection:
    def __init__(self, url: str | None, api_key: str | None, patience: float) -> None:
        aenv_url, aenv_key, e2b_url, e2b_key = (
            os.environ.get(name, "").strip().rstrip("/" if name.endswith("URL") else "")
            for name in ("AENV_URL", "AENV_API_KEY", "E2B_API_URL", "E2B_API_KEY")
        )
        self.url = (url or aenv_url or e2b_url).strip().rstrip("/")
        # One server's key must not go to another.
        pairs = (self.url, api_key), (aenv_url or e2b_url, aenv_key), (e2b_url, e2b_key)
        self.key = next((key.strip() for its_url, key in pairs if key and its_url == self.url), "")
        self.patience = patience
        if (
            urlsplit(self.url).scheme not in ("http", "https")
            or not urlsplit(self.url).netloc
            or not self.key
        ):
            raise ValueError('no server is named: pass its url and api_key, or run `eval "$(aenv env)"`')

    def send(self, request: Request, patience: float | None = None) -> Steps[httpx.Response]:
        """The request must be one that can be repeated."""
        failing_since = None
        while True:
            failure: Exception
            try:
                response: httpx.Response = yield request
                if response.is_success:
                    return response
                failure = refusal(response)
                if response.status_code not in TRANSIENT or failure.reason or failure.code == PAUSED:
                    raise failure
            except httpx.TransportError as error:
                failure = ConnectionError(f"the connection to {self.url} failed: {error!r}")
            failing_since = failing_since or time.monotonic()
            waited = time.monotonic() - failing_since
            if waited >= (self.patience if patience is None else patience):
                raise failure
            yield Sleep(min(max(waited / 4, 0.02), 1))

    def call(self, request: Request, patience: float | None = None) -> Steps[Any]:
        """Returns the reply's JSON."""
        response = yield from self.send(request, patience)
        try:
            return None if response.status_code == 204 else response.json()
        except ValueError:
            raise Error(502, "the reply is not aenv's: check the server's address") from None

    def make(self, request: Request, undo: Callable[[Any], Steps[object]]) -> Steps[Any]:
        """For a request that makes something. If the caller is cancelled, `undo` gets the reply."""

        def finish_and_undo() -> Steps[None]:
            yield from undo((yield from self.call(keyed)))

        unknown_outcomes = 0
        while True:
            keyed = replace(request, headers={"Idempotency-Key": uuid.uuid4().hex})
            try:
                return (yield from self.call(keyed))
            except CancelledError:
                yield Cleanup(finish_and_undo())
                raise
            except Error as error:
                unknown_outcomes += 1
                if error.code != OUTCOME_UNKNOWN or unknown_outcomes == MAX_UNKNOWN_OUTCOMES:
                    raise


def refusal(response: httpx.Response) -> Error:
    try:
        reply = dict(response.json())
    except (ValueError, TypeError):
        return Error(response.status_code, "the reply is not aenv's: check the server's address")
    reason = reply.get("reason")
    kind = SandboxLost if reason == "lost" else SandboxEnded if reason else Error
    error = kind(response.status_code, reply.get("message", response.reason_phrase), reason)
    error.code = reply.get("error_code")
    return error
