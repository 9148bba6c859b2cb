"""What a case is."""

from dataclasses import dataclass, field


@dataclass
class Command:
    """Scripts that run one after the other, in a container that other cases of their kind share."""

    name: str
    scripts: list
    user: str = "root"
    env: dict = field(default_factory=dict)
    terminal: bool = False
    # It changes what others depend on, and gets a container to itself.
    alone: bool = False


def command(name, *scripts, **options):
    return Command(name, list(scripts), **options)


def python(name, program, **options):
    return command(name, f"python3 -ISu - <<'END'\n{program}\nEND", **options)


@dataclass
class Build:
    """A Dockerfile, and a script that looks at a container of the result."""

    name: str
    instructions: str
    check: str
    base: str = "tasks"
    # Whether E2B's SDK can send all that it says.
    by_sdk: bool = True
    flags: tuple = ()
    preamble: str = ""
    # A directory of its own, in place of the context that the others share.
    context: str = ""
    # What the container needs, besides the usual.
    capabilities: tuple = ()

    @property
    def dockerfile(self):
        return f"{self.preamble}FROM {self.base}\n{self.instructions}\n"
