"""What schemathesis needs to know of the server."""

import os
import re

import schemathesis

# These would end the test's sandbox or a template, or start many sandboxes.
COSTLY = {"kill", "fork", "pause", "create_snapshot", "set_timeout", "delete_template", "move_sandbox"}
COSTLY |= {"roll_back", "run_once", "set_idle"}


@schemathesis.check
def no_500(context, response, case):
    """A registry that cannot be reached is a 502."""
    assert response.status_code < 500 or (response.status_code, case.path) == (502, "/aenv/v1/pulls")


@schemathesis.hook
def before_call(context, case, kwargs):
    """It reuses the names that it sees in replies, and other tests need those as they are."""
    if "{id}" in case.path:
        is_harmless = case.operation.definition.raw["operationId"] not in COSTLY
        case.path_parameters["id"] = (
            os.environ["SANDBOX"] if is_harmless else f"x{case.path_parameters['id']}"
        )
    for name in "project", "node":
        if f"{{{name}}}" in case.path:
            case.path_parameters[name] = f"x{case.path_parameters[name]}"
    if (
        case.path == "/aenv/v1/store/gc"
        and isinstance(case.body, dict)
        and isinstance(case.body.get("grace"), int)
    ):
        case.body["grace"] = max(case.body["grace"], 3600)
    # And no registry that it makes up is ever looked up.
    prefixes = dict.fromkeys(["name", "alias", "target"], "fuzz-") | {"templateID": "missing-"}
    for field, prefix in (prefixes | dict.fromkeys(["reference", "fromImage"], "127.0.0.1:1/")).items():
        if isinstance(case.body, dict) and isinstance(case.body.get(field), str):
            case.body[field] = prefix + case.body[field]
    if isinstance(case.body, dict) and isinstance(case.body.get("templateID"), str):
        case.body["templateID"] = re.sub("[:/@]", "-", case.body["templateID"])
