"""Projects of a test's own, each with a key."""

import contextlib
import secrets

from e2b import Sandbox


class Project:
    def __init__(self, server):
        self.server, self.name = server, f"team-{secrets.token_hex(4)}"
        self.key = server.cli("key", "create", self.name, "--project", self.name)
        self.sdk = server.sdk_options() | {"api_key": self.key}

    def api(self, method, path, body=None, headers=()):
        return self.server.api(method, path, body, self.key, headers)

    def cli(self, *arguments, env=()):
        return self.server.cli(*arguments, env={"AENV_API_KEY": self.key, **dict(env)})

    def refusal(self, *arguments):
        return self.server.refusal(*arguments, env={"AENV_API_KEY": self.key})

    def create(self, template="tools", **options):
        return Sandbox.create(template, timeout=3600, **self.sdk, **options)

    def sandboxes(self):
        return [sandbox["sandboxID"] for sandbox in self.api("GET", "/v2/sandboxes").json]

    def limit(self, *flags):
        self.server.cli("quota", "set", self.name, *flags)


@contextlib.contextmanager
def project(server, image=None):
    """With `image` as its template `tools`. All that it has goes at the end."""
    own = Project(server)
    try:
        if image:
            own.cli("pull", f"oci:{image}", "--name", "tools")
        yield own
    finally:
        for sandbox in own.sandboxes():
            own.api("DELETE", f"/sandboxes/{sandbox}")
        for template in own.api("GET", "/aenv/v1/templates").json:
            own.api("DELETE", f"/templates/{template['templateID']}")
        server.cli("key", "revoke", own.name)
