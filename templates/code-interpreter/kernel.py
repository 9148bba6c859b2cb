"""The process of a Python context: IPython's kernel, with variables for each cell and two more formats."""

import json
import math
import os
import random
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, time
from typing import Any

from ipykernel.kernelapp import IPKernelApp
from IPython.core.formatters import JSONFormatter
from traitlets.config import Config

COLUMNS = "application/vnd.aenv.columns+json"
# A larger value is still shown as text, which is abridged.
MOST_ITEMS = 100_000


class Variables:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._hidden: dict[str, str | None] = {}

    def before_cell(self, _: object) -> None:
        self.after_cell(None)
        request = self._kernel.get_parent()["metadata"]
        assign(request["changes"])
        if "E2B_SANDBOX_ID" in request["changes"]:
            reseed()
        self._hidden = {name: os.environ.get(name) for name in request["env"]}
        assign(request["env"])

    def after_cell(self, _: object) -> None:
        assign(self._hidden)
        self._hidden = {}


def assign(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def reseed() -> None:
    """This memory came from a template or a parent, and so did that of every sibling."""
    random.seed()
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()


def as_json(value: Any) -> Any:
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(json.dumps(value, allow_nan=False)) if len(value) <= MOST_ITEMS else None


def as_columns(frame: Any) -> dict[str, list[object]] | None:
    if frame.size > MOST_ITEMS:
        return None
    return {
        str(name): [
            None if is_missing else plain(item)
            for item, is_missing in zip(column, column.isna(), strict=True)
        ]
        for name, column in frame.items()
    }


def plain(item: Any) -> object:
    if isinstance(item, date | time):
        return item.isoformat()
    # NumPy's scalars
    if getattr(item, "shape", None) == ():
        item = item.item()
    if isinstance(item, float):
        return item if math.isfinite(item) else None
    return item if isinstance(item, int | str) else str(item)


def add_formats(display: Any) -> None:
    for kind in (dict, list):
        display.formatters["application/json"].for_type(kind, as_json)
    columns: Any = JSONFormatter(parent=display, format_type=COLUMNS, print_method="_repr_columns_")
    # By name, so that pandas need not be imported. Before version 3 it was the second.
    for module in ("pandas", "pandas.core.frame"):
        columns.for_type_by_name(module, "DataFrame", as_columns)
    display.formatters[COLUMNS] = columns


def main() -> None:
    # Or this directory's modules would hide a user's. With -P, IPython would leave out the working directory.
    del sys.path[0]
    config = Config()
    # The server reads the real streams.
    config.IPKernelApp.outstream_class = None
    config.IPKernelApp.log_level = "CRITICAL"
    config.HistoryManager.enabled = False
    config.InteractiveShell.colors = "nocolor"
    config.InteractiveShell.display_page = True
    stdout: Any = sys.stdout
    stdout.reconfigure(line_buffering=True)

    app: Any = IPKernelApp.instance(config=config)
    app.initialize()
    shell, variables = app.shell, Variables(app.kernel)
    shell.events.register("pre_run_cell", variables.before_cell)
    shell.events.register("post_run_cell", variables.after_cell)
    # A misused magic would only be printed.
    shell.show_usage_error = lambda error: shell._showtraceback(type(error), error, [f"UsageError: {error}"])
    add_formats(shell.display_formatter)
    app.start()


if __name__ == "__main__":
    main()
