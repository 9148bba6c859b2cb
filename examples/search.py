"""Best-first tree search: each state is a snapshot, and a few forks roll back to whichever is next.

The task is to turn one file into another with shell commands.
Run `aenv template base` and `eval "$(aenv env)"` first.
"""

import heapq
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial

import aenv
from e2b import Sandbox

JOB = {"job": uuid.uuid4().hex}
START, GOAL = "Pear\napple\nFIG\npear\nApple\n", "apple\nfig\npear\n"
# These stand in for what a policy would sample. None can be undone.
ACTIONS = ["tr A-Z a-z", "sort", "uniq", "head -n 3"]

client = aenv.Client()


@dataclass(frozen=True, order=True)
class State:
    distance: float
    actions: tuple[str, ...]
    text: str
    snapshot: str


def observe(sandbox: Sandbox, actions: tuple[str, ...]) -> State:
    text = sandbox.files.read("fruit")
    distance = 1 - SequenceMatcher(None, text, GOAL).ratio()
    return State(distance, actions, text, sandbox.create_snapshot().snapshot_id)


def step(state: State, worker: Sandbox, action: str) -> State:
    client.rollback(worker, state.snapshot)
    # However often the connection breaks, this runs once.
    client.run(worker, f"LC_ALL=C {action} < fruit > next && mv next fruit")
    return observe(worker, (*state.actions, action))


def search(root: Sandbox) -> Iterator[State]:
    """Yields every state that it visits, and the goal last."""
    yield (first := observe(root, ()))
    workers = [fork for fork in root.fork(count=len(ACTIONS), timeout=3600) if isinstance(fork, Sandbox)]
    frontier, seen = [first], {first.text}
    with ThreadPoolExecutor(len(workers)) as pool:
        while (best := heapq.heappop(frontier)).text != GOAL:
            for state in pool.map(partial(step, best), workers, ACTIONS):
                yield state
                if state.text not in seen:
                    seen.add(state.text)
                    heapq.heappush(frontier, state)
    yield best


# The root only waits from here on, so it sleeps.
sandbox = Sandbox.create(timeout=3600, metadata=JOB | aenv.metadata(idle=5))
try:
    sandbox.files.write("fruit", START)
    states = list(search(sandbox))
    print(" | ".join(states[-1].actions))
    print(sum(node.kind == "snapshot" for node in client.tree(sandbox).nodes), "states")
    for change in client.diff(states[-1].snapshot, since=states[0].snapshot):
        print(change.change, change.path)
finally:
    client.delete_all(JOB)
