"""Requests to the server, with its refusals as exceptions."""

import contextlib
import json
import os
from http.client import HTTPConnection, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit


class Error(Exception):
    """The server has refused. `reason` says why the sandbox has ended, if it has."""

    def __init__(self, status: int, message: str, reason: str | None = None) -> None:
        super().__init__(status, message, reason)
        self.status, self.message, self.reason = status, message, reason

    def __str__(self) -> str:
        return f"{self.status}: {self.message}"


class Connection:
    """Follows no redirect and uses no proxy, either of which would take the key along."""

    def __init__(self, url: str | None, api_key: str | None) -> None:
        # One server's key must not go to another.
        names = ("AENV_URL", "AENV_API_KEY") if os.environ.get("AENV_URL") else ("E2B_API_URL", "E2B_API_KEY")
        own_url, own_key = (os.environ.get(name, "").strip() for name in names)
        self._url = urlsplit((url or own_url).strip().rstrip("/"))
        self._key = (api_key or (own_key if self._url.geturl() == own_url.rstrip("/") else "")).strip()
        if self._url.scheme not in ("http", "https") or not self._url.netloc or not self._key:
            raise ValueError('no server is named: pass its url and api_key, or run `eval "$(aenv env)"`')

    def call(self, method: str, path: str, body: object = None, timeout: float | None = None) -> Any:
        kind = HTTPSConnection if self._url.scheme == "https" else HTTPConnection
        with contextlib.closing(kind(self._url.netloc, timeout=timeout)) as connection:
            headers = {"X-API-KEY": self._key, "Content-Type": "application/json"}
            text = None if body is None else json.dumps(body).encode()
            connection.request(method, f"{self._url.path}/aenv/v1/{path}", text, headers)
            response = connection.getresponse()
            reply = response.read()
        if response.status == 204:
            return None
        try:
            parsed = json.loads(reply)
        except ValueError:
            # As a reply that is cut off within its headers is, or a load balancer's own.
            status = 502 if response.status < 300 else response.status
            raise Error(status, "the reply is not aenv's: check the server's address") from None
        if response.status >= 300:
            raise Error(response.status, parsed.get("message", response.reason), parsed.get("reason"))
        return parsed
