"""Create, pause, resume and fork a sandbox with E2B's own SDK.

Run `eval "$(aenv env)"` first, or let `make demo` do everything.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.request import Request, urlopen

from e2b import Sandbox

# The count lives in this process's memory. The file only shows it.
COUNTER = """
import itertools, os, time
for count in itertools.count():
    with open("/dev/shm/next", "w") as file:
        file.write(str(count))
    os.replace("/dev/shm/next", "/dev/shm/count")
    time.sleep(0.25)
"""


@contextmanager
def step(name: str) -> Iterator[None]:
    start = time.monotonic()
    yield
    print(f"{name:<32}{(time.monotonic() - start) * 1000:8.0f} ms")


def count_past(sandbox: Sandbox, least: int) -> int:
    """Looks once, so that a counter that started again would show, and then waits for it to move."""
    first = int(sandbox.files.read("/dev/shm/count"))
    assert first >= least, f"the count fell from {least} to {first}"
    while (count := int(sandbox.files.read("/dev/shm/count"))) == first:
        time.sleep(0.1)
    return count


def vmm() -> str:
    url, key = os.environ["E2B_API_URL"], os.environ["E2B_API_KEY"]
    with urlopen(Request(f"{url}/aenv/v1/info", headers={"X-API-KEY": key})) as reply:
        info = json.load(reply)
    return f"{info['vmm']}, {'emulated, so far slower than KVM' if info['emulated'] else 'on KVM'}"


print(f"VMM: {vmm()}\n")

with step("create"):
    parent = Sandbox.create()

with step("start a counter"):
    parent.files.write("counter.py", COUNTER)
    parent.commands.run("python3 counter.py", background=True, timeout=0).disconnect()
    while not parent.files.exists("/dev/shm/count"):
        time.sleep(0.1)

with step("write a file"):
    parent.files.write("shared/parent", "written before the fork")

before_pause = count_past(parent, 0)
with step("pause"):
    parent.pause()

with step("resume"):
    parent.connect()

before_fork = count_past(parent, before_pause)
with step("fork 16"):
    forks = parent.fork(count=16)

children: list[Sandbox] = []
for fork in forks:
    if isinstance(fork, Exception):
        raise fork
    children.append(fork)

with step("write a file in each child"):
    for number, child in enumerate(children):
        child.files.write(f"shared/child-{number}", "written after the fork")

print(f"\nThe parent had counted to {before_pause} at the pause, and to {before_fork} at the fork.")
for number, child in enumerate(children):
    names = [entry.name for entry in child.files.list("shared")]
    assert names == [f"child-{number}", "parent"], names
    print(f"child {number:>2} has counted on to {count_past(child, before_fork):>3} and sees {names}")

print()
with step("kill all 17"):
    for sandbox in [parent, *children]:
        sandbox.kill()
