"""Two Inspect tasks: one in a sandbox built from a Dockerfile, and one in two Compose services."""

from pathlib import Path

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import CORRECT, INCORRECT, Score, Scorer, Target, accuracy, match, scorer
from inspect_ai.solver import TaskState, generate, use_tools
from inspect_ai.tool import Tool, tool
from inspect_ai.util import sandbox

HERE = Path(__file__).parent


@tool
def shell() -> Tool:
    """Inspect's own tool needs bash, which BusyBox lacks."""

    async def execute(command: str) -> str:
        """Runs a shell command.

        Args:
            command: The command line.
        """
        result = await sandbox().exec(["sh", "-c", command])
        return result.stdout + result.stderr

    return execute


@task
def count_requests(provider: str = "e2b") -> Task:
    return Task(
        dataset=[Sample("How many requests in access.log got a 404? End with the number.", target="2")],
        solver=[use_tools(shell()), generate()],
        scorer=match(numeric=True),
        sandbox=(provider, str(HERE / "dockerfile/Dockerfile")),
    )


@scorer(metrics=[accuracy()])
def has_token() -> Scorer:
    """The service draws its token when it starts, so no answer is right without reaching it."""

    async def score(state: TaskState, target: Target) -> Score:
        token = (await sandbox("web").exec(["cat", "/tmp/token"])).stdout.strip()
        return Score(value=CORRECT if token and token in state.output.completion else INCORRECT)

    return score


@task
def fetch_token(provider: str = "e2b") -> Task:
    return Task(
        dataset=[Sample("What does http://web/token say?")],
        solver=[use_tools(shell()), generate()],
        scorer=has_token(),
        sandbox=(provider, str(HERE / "compose/compose.yaml")),
    )
