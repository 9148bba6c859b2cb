"""The server's refusals."""


class Error(Exception):
    """The server has refused. `reason` says why the sandbox has ended, if it has."""

    #: If a command was cut short by this, what it had printed until then.
    stdout = stderr = ""
    #: A name for the kind of refusal, if it has one.
    code: str | None = None

    def __init__(self, status: int, message: str, reason: str | None = None) -> None:
        super().__init__(status, message, reason)
        self.status, self.message, self.reason = status, message, reason

    def __str__(self) -> str:
        return f"{self.status}: {self.message}"


class SandboxEnded(Error):
    """The sandbox was killed, ran out of time, or crashed by its own doing."""


class SandboxLost(Error):
    """The platform has failed the sandbox. Its rollout says nothing about the policy, so drop it."""
