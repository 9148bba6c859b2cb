"""The routes that E2B's code interpreter SDKs call."""

import argparse
import asyncio
import json
import os
import signal
import socket
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from context import Cell, Context, Ended, Env, Event
from languages import LANGUAGES
from tornado.httpserver import HTTPServer
from tornado.iostream import StreamClosedError
from tornado.web import Application, HTTPError, RequestHandler

# The template holds the memory that this leaves, so no sandbox waits for these imports or for fonts.
WARM_UP = """
import io, matplotlib.pyplot, numpy.random, pandas
pandas.DataFrame({"a": [1]})._repr_html_()
figure = matplotlib.figure.Figure()
figure.subplots().plot([0, 1])
figure.savefig(io.BytesIO())
"""


class Refusal(HTTPError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(status)
        self.message = message


class Contexts:
    """A language's default context has the language's name as its ID, and is made when it is needed."""

    def __init__(self, environ: Path) -> None:
        self._environ = environ
        self.by_id: dict[str, Context] = {}

    def sandbox_env(self) -> Env:
        entries = os.fsdecode(self._environ.read_bytes()).split("\0")
        return {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}

    def open(self, id: str, language: str, cwd: Path) -> Context:
        try:
            cwd.mkdir(parents=True, exist_ok=True)
            context = LANGUAGES[language](id, cwd, self.sandbox_env)
        except OSError as error:
            raise Refusal(400, f"cannot start {language} in {cwd}: {error}") from None
        if old := self.by_id.get(id):
            old.end("the context was restarted")
        self.by_id[id] = context
        return context

    def find(self, id: str) -> Context:
        if id not in self.by_id:
            raise Refusal(404, f"there is no context {id!r}: create one, or list those that there are")
        return self.by_id[id]

    def restart(self, id: str) -> Context:
        old = self.find(id)
        return self.open(id, old.language, old.cwd)

    def running(self, id: str) -> Context:
        if id in LANGUAGES and id not in self.by_id:
            return self.open(id, id, Path.cwd())
        return self.restart(id) if self.find(id).ending else self.find(id)

    def remove(self, id: str) -> None:
        self.find(id).end("the context was removed")
        del self.by_id[id]


class Route(RequestHandler):
    def initialize(self, contexts: Contexts) -> None:
        self.contexts = contexts

    def prepare(self) -> None:
        try:
            self.body = json.loads(self.request.body or "{}")
            # JSON can spell half of a surrogate pair, which no process can be given.
            json.dumps(self.body, ensure_ascii=False).encode()
        except ValueError as error:
            raise Refusal(400, f"the body must be JSON in Unicode: {error}") from None
        if not isinstance(self.body, dict):
            raise Refusal(400, "the body must be a JSON object")

    def text(self, field: str) -> str | None:
        value = self.body.get(field)
        if value is None or (isinstance(value, str) and "\0" not in value):
            return value
        raise Refusal(400, f"{field} must be a string without NUL")

    def language(self) -> str:
        name = self.text("language") or "python"
        if name.lower() not in LANGUAGES:
            raise Refusal(400, f"this template does not run {name!r}: choose {' or '.join(LANGUAGES)}")
        return name.lower()

    async def started(self, context: Context) -> None:
        try:
            await context.ready()
        except Ended as ended:
            raise Refusal(500, str(ended)) from None

    def write_error(self, status_code: int, **details: Any) -> None:
        _, error, _ = details["exc_info"]
        self.finish(
            {"code": status_code, "message": error.message if isinstance(error, Refusal) else str(error)}
        )


class Execute(Route):
    is_abandoned = False

    async def post(self) -> None:
        code, id = self.text("code"), self.text("context_id")
        if code is None:
            raise Refusal(400, "code is missing")
        if id and self.text("language"):
            raise Refusal(400, "give context_id or language, not both")
        context = self.contexts.running(id or self.language())
        cell = Cell(code.removeprefix("\ufeff"), self.env(context), self.reply, lambda: self.is_abandoned)
        self.set_header("Content-Type", "application/x-ndjson")
        # Clients give the headers less time than the cell.
        self.flush()
        await context.run(cell)

    def env(self, context: Context) -> Env:
        env = self.body.get("env_vars") or {}
        if not isinstance(env, dict):
            raise Refusal(400, "env_vars must be an object")
        for name, value in env.items():
            if not isinstance(value, str) or "\0" in name + value:
                raise Refusal(400, f"the variable {name!r} must be a string without NUL")
            if not context.accepts(name):
                raise Refusal(400, f"{context.language} has no variable {name!r}: use letters, digits and _")
        return env

    async def reply(self, event: Event) -> None:
        # In ASCII, because the Python SDK also breaks lines at Unicode's separators.
        self.write(json.dumps(event) + "\n")
        with suppress(StreamClosedError):
            await self.flush()

    def on_connection_close(self) -> None:
        self.is_abandoned = True


class AllContexts(Route):
    def get(self) -> None:
        self.set_header("Content-Type", "application/json")
        self.write(json.dumps([describe(context) for context in self.contexts.by_id.values()]))

    async def post(self) -> None:
        cwd = Path.cwd() / os.path.expanduser(self.text("cwd") or "")
        context = self.contexts.open(str(uuid.uuid4()), self.language(), cwd)
        try:
            await self.started(context)
        except Refusal:
            self.contexts.remove(context.id)
            raise
        self.write(describe(context))


class OneContext(Route):
    def delete(self, id: str) -> None:
        self.contexts.remove(id)
        self.set_status(204)


class Restart(Route):
    async def post(self, id: str) -> None:
        await self.started(self.contexts.restart(id))
        self.set_status(204)


def describe(context: Context) -> dict[str, str]:
    return {"id": context.id, "language": context.language, "cwd": str(context.cwd)}


def listen(address: str, port: int) -> socket.socket:
    listener = socket.create_server((address, port))
    listener.setblocking(False)
    # After a pause or a fork a cell's client is gone, and only a probe finds that out.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        listener.setsockopt(socket.IPPROTO_TCP, option, 5)
    return listener


async def warm_up(context: Context) -> None:
    async def check(event: Event) -> None:
        if event["type"] == "error":
            raise SystemExit(f"{event['name']}: {event['value']}")

    await context.run(Cell(f"exec({WARM_UP!r}, {{}})", {}, check, is_silent=True))


async def serve(address: str, port: int, environ: Path) -> None:
    contexts = Contexts(environ)
    await warm_up(contexts.running("python"))
    routes = {
        "/execute": Execute,
        "/contexts": AllContexts,
        "/contexts/([^/]+)": OneContext,
        "/contexts/([^/]+)/restart": Restart,
    }
    application = Application([(path, route, {"contexts": contexts}) for path, route in routes.items()])
    HTTPServer(application).add_socket(listen(address, port))
    await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="0.0.0.0")
    parser.add_argument("--port", type=int, default=49999)
    parser.add_argument("--environ", type=Path, default="/dev/environ", help="the sandbox's variables")
    # A shell's `&` ignores this signal, and contexts would inherit that.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    asyncio.run(serve(**vars(parser.parse_args())))
