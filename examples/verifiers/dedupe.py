"""A verifiers taskset with one task: remove the repeated lines of a file, and keep their order."""

import verifiers.v1 as vf

__all__ = ["DedupeTaskset"]

PROMPT = "Remove the repeated lines from guests.txt. Keep the first of each, in the same order."


class DedupeData(vf.TaskData):
    lines: list[str]


class DedupeTask(vf.Task[DedupeData, vf.State]):
    NEEDS_CONTAINER = True

    async def setup(self, trace: vf.Trace[DedupeData], runtime: vf.Runtime) -> None:
        await runtime.write("guests.txt", "".join(f"{line}\n" for line in self.data.lines).encode())

    @vf.reward
    async def deduplicated(self, runtime: vf.Runtime) -> float:
        result = await runtime.run(["cat", "guests.txt"], {})
        return float(result.stdout.splitlines() == list(dict.fromkeys(self.data.lines)))


class DedupeTaskset(vf.Taskset[DedupeTask]):
    def load(self) -> list[DedupeTask]:
        data = DedupeData.model_validate({"prompt": PROMPT, "lines": ["Noor", "Ada", "Noor", "Kim", "Ada"]})
        return [DedupeTask(data, self.config.task)]
