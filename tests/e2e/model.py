"""A well-behaved client of the fault run, with a model of what its sandboxes must hold."""

import contextlib
import functools
import hashlib
import http.client
import random
import struct
import time
from base64 import b64decode
from dataclasses import dataclass, replace

from e2b import CommandExitException, Sandbox
from faults import LONG_OUTAGE
from harness import run, wait_until
from stacks import COUNT

BLOCK, BLOCKS = 64 << 10, 16
MOST_SANDBOXES, MOST_SNAPSHOTS = 3, 2
CUT_OFF = OSError, http.client.HTTPException
HANG = LONG_OUTAGE + 300


@functools.lru_cache(4096)
def noise(seed, length=BLOCK):
    """As the probe makes it."""
    words = []
    for _ in range(length // 8):
        seed = (seed * 6_364_136_223_846_793_005 + 1_442_695_040_888_963_407) % (1 << 64)
        words.append(seed)
    return struct.pack(f"<{len(words)}Q", *words)


@dataclass(frozen=True)
class Content:
    """What a guest must hold: for each block of its memory and of its file, the seed that last wrote it."""

    steps: int = 0
    seeds: tuple = (None,) * BLOCKS
    # The keys of the commands that have appended to its log.
    keys: tuple = ()

    def after(self, seed):
        seeds = tuple(seed if seed % BLOCKS == index else old for index, old in enumerate(self.seeds))
        return replace(self, steps=self.steps + 1, seeds=seeds)

    def checksums(self):
        memory, file = hashlib.md5(), hashlib.md5()
        for index, seed in enumerate(self.seeds):
            memory.update(noise(1, BLOCKS * BLOCK)[index * BLOCK :][:BLOCK] if seed is None else noise(seed))
            file.update(bytes(BLOCK) if seed is None else noise(seed + 1))
        return [memory.hexdigest(), file.hexdigest()]


@dataclass
class Box:
    id: str
    content: Content
    is_paused: bool = False
    sdk: Sandbox = None


class Lost(Exception):
    pass


class Client:
    """Has sandboxes and snapshots, and a model of them. It repeats a call until it is acknowledged."""

    def __init__(self, trial, name):
        self.trial, self.server, self.name = trial, trial.server, name
        self.random, self.boxes, self.snapshots = random.Random(f"{trial.seed} {name}"), [], {}
        self.forgotten = set()
        # What it has written to the volume, and the sandboxes that it has seen made and ended.
        self.shared, self.ended = [], []

    def act(self):
        box = self.random.choice(self.boxes) if self.boxes else None
        weights = {self.create: 2 * (len(self.boxes) < MOST_SANDBOXES)}
        if box:
            weights |= {self.delete: 1, self.snapshot: 1, self.fork: 1 * (len(self.boxes) < MOST_SANDBOXES)}
            weights |= {self.resume: 8} if box.is_paused else {self.write: 8, self.check: 2, self.pause: 3}
            weights |= {self.roll_back: 2 * bool(self.snapshots), self.pause_job: 1}
            weights |= {} if box.is_paused else {self.append: 3, self.doze: 1}
        weights |= {self.stack: 1, self.services: 1, self.share: 1, self.diff: 1 * bool(self.snapshots)}
        # Even a short run has each kind.
        untried = {
            kind: weight for kind, weight in weights.items() if weight and not self.trial.count[kind.__name__]
        }
        weights = untried or weights
        (operation,) = self.random.choices(list(weights), list(weights.values()))
        with self.allowing_loss():
            operation(box)
        return operation.__name__

    @contextlib.contextmanager
    def allowing_loss(self):
        try:
            yield
        except Lost as loss:
            (lost,) = (own for own in self.boxes if own.id == loss.args[0]["sandboxID"])
            assert loss.args[0]["reason"] == "lost" and lost.id in self.trial.struck, loss
            assert not lost.is_paused, f"a pause was acknowledged: {loss}"
            rescued = loss.args[0]["lastSnapshotID"]
            assert self.call("GET", f"/aenv/v1/templates/{rescued}", None, {200, 404}).status == 200 or (
                rescued in self.forgotten
            )
            self.boxes.remove(lost)
            self.trial.count["lost"] += 1

    def create(self, _, name=None):
        name = name or self.random.choice(["origin", *self.snapshots])
        body = {"templateID": name, "timeout": 7200, "metadata": {"client": self.name}}
        self.adopt(self.call("POST", "/v2/sandboxes", body, {201}).json, self.snapshots.get(name, Content()))

    def fork(self, box):
        def attempt():
            began = time.monotonic()
            reply = self.call("POST", f"/sandboxes/{box.id}/fork", {"count": 1, "timeout": 7200}, {201}, box)
            return reply.json[0].get("sandbox") or self.trial.excuse(began, reply)

        self.adopt(wait_until(attempt, patience=HANG), box.content)

    def adopt(self, created, content):
        self.boxes.append(box := Box(created["sandboxID"], content))
        # A call that was cut off may have made one too.
        listed = self.call("GET", f"/v2/sandboxes?metadata=client%3D{self.name}", None, {200}).json
        for stray in {own["sandboxID"] for own in listed} - {own.id for own in self.boxes}:
            self.call("DELETE", f"/sandboxes/{stray}", None, {204, 404})
        self.check(box)

    def write(self, box):
        box.content = box.content.after(seed := self.random.randrange(2, 1 << 31))
        assert self.command(box, f"probe ask 'step {box.content.steps} {seed}'") == str(box.content.steps)

    def check(self, box):
        from_disk = "sync; echo 1 > /proc/sys/vm/drop_caches; md5sum < /steps"
        words = self.command(box, f"probe ask dump | md5sum; {from_disk}; cat /log").split()
        assert (words[:4:2], tuple(words[4:])) == (box.content.checksums(), box.content.keys), (
            f"{box} differs"
        )

    def append(self, box):
        """Unlike `write`, this command would do harm if it ran twice."""
        key = f"key{len(box.content.keys)}-{self.random.getrandbits(32)}"
        assert self.once(box, key, f"echo {key} >> /log; sleep 0.3; echo done") == b"done\n"
        box.content = replace(box.content, keys=(*box.content.keys, key))
        self.check(box)

    def once(self, box, key, command):
        request, output, reply = (
            {"key": key, "argv": ["sh", "-c", command]},
            b"",
            {"offset": None, "exit": None},
        )
        while not reply["exit"]:
            request["offset"] = reply["offset"]
            reply = self.call("POST", f"/aenv/v1/sandboxes/{box.id}/commands", request, {200}, box).json
            assert not [b64decode(piece["stderr"]) for piece in reply["output"] if "stderr" in piece]
            output += b"".join(b64decode(piece["stdout"]) for piece in reply["output"])
        assert reply["exit"]["code"] == 0, output
        return output

    def roll_back(self, box):
        snapshot = self.random.choice(list(self.snapshots))
        self.call("POST", f"/aenv/v1/sandboxes/{box.id}/rollback", {"snapshotID": snapshot}, {200}, box)
        box.content = self.snapshots[snapshot]
        self.resume(box) if box.is_paused else self.check(box)

    def doze(self, box):
        """It keeps the policy, so any later call may find it asleep, or falling so."""
        self.call("PUT", f"/aenv/v1/sandboxes/{box.id}/idle", {"idleSeconds": 1}, {204}, box)
        path = f"/sandboxes/{box.id}"
        wait_until(lambda: self.call("GET", path, None, {200}, box).json.get("asleep"), patience=HANG)
        self.check(box)

    def pause_job(self, _):
        def attempt():
            request, began = {"action": "pause", "selector": {"client": self.name}}, time.monotonic()
            results = self.call("POST", "/aenv/v1/batch", request, {200}).json
            paused = {own["sandboxID"] for own in results if own["result"] != "failed"}
            for box in self.boxes:
                box.is_paused |= box.id in paused
            for box in self.boxes:
                with contextlib.suppress(*CUT_OFF):
                    self.raise_if_ended(box)
            return all(box.is_paused for box in self.boxes) or self.trial.excuse(began, results)

        wait_until(attempt, patience=HANG)

    def stack(self, _):
        """With a sandbox of its own."""
        body = {"templateID": "tools", "layers": ["kit", "kit:/opt"], "timeout": 7200}
        body["metadata"] = {"client": self.name}
        self.boxes.append(
            box := Box(self.call("POST", "/v2/sandboxes", body, {201}).json["sandboxID"], Content())
        )
        assert self.command(box, "cat /kit /opt/kit") == "herehere"
        self.delete(box)

    def services(self, _):
        """With a sandbox of its own, whose services keep a connection through a mount and a pause."""
        body = {"templateID": "services", "timeout": 7200, "metadata": {"client": self.name}}
        self.boxes.append(
            box := Box(self.call("POST", "/v2/sandboxes", body, {201}).json["sandboxID"], Content())
        )
        route = f"/aenv/v1/sandboxes/{box.id}"
        assert self.once(box, "first", COUNT) == b"1\n"
        self.call("POST", f"{route}/mounts", {"image": "kit", "path": "/opt"}, {204}, box)
        self.pause(box)
        box.is_paused = False
        self.call("POST", f"/sandboxes/{box.id}/connect", {"timeout": 7200}, {200, 201}, box)
        assert self.once(box, "second", f"{COUNT}; cat /opt/kit") == b"2\nhere"
        self.delete(box)

    def share(self, _):
        """In a new sandbox. No step of its command can be repeated, and it writes through a pause."""
        body = {"templateID": "tools", "timeout": 7200, "metadata": {"client": self.name}}
        body["volumeMounts"] = [{"name": "shared", "path": "/shared"}]
        self.boxes.append(
            box := Box(self.call("POST", "/v2/sandboxes", body, {201}).json["sandboxID"], Content())
        )
        self.once(box, "first", f"cd /shared; mkdir {box.id} && echo one >{box.id}/new")
        self.pause(box)
        box.is_paused = False
        self.call("POST", f"/sandboxes/{box.id}/connect", {"timeout": 7200}, {200, 201}, box)
        self.once(box, "second", f"cd /shared/{box.id} && echo two >>new && sync new && mv new done")
        self.shared.append(box.id)
        self.delete(box)

    def diff(self, _):
        snapshot = self.random.choice(list(self.snapshots))
        # Its sandbox may have been paused, or kept by a fault from writing its files out.
        path = f"/aenv/v1/templates/{snapshot}/diff?from=origin&runCopy=true"
        content, changes = self.snapshots[snapshot], self.call("GET", path, None, {200}).json
        expected = ["/log"] * bool(content.keys) + ["/steps"] * bool(content.steps)
        assert [change["path"] for change in changes] == expected

    def pause(self, box):
        self.call("POST", f"/sandboxes/{box.id}/pause", None, {204, 409}, box)
        box.is_paused = True

    def resume(self, box):
        state = self.call("GET", f"/aenv/v1/sandboxes/{box.id}", None, {200}).json["state"]
        assert state == "paused", f"{box} is {state}"
        # From here on it may run, whatever the reply.
        box.is_paused = False
        self.call("POST", f"/sandboxes/{box.id}/connect", {"timeout": 7200}, {200, 201}, box)
        self.check(box)

    def snapshot(self, box):
        if len(self.snapshots) == MOST_SNAPSHOTS:
            self.forget(next(iter(self.snapshots)))
        self.snapshots[
            self.call("POST", f"/sandboxes/{box.id}/snapshots", {}, {201}, box).json["snapshotID"]
        ] = box.content

    def forget(self, snapshot):
        self.call("DELETE", f"/templates/{snapshot}", None, {204, 404})
        del self.snapshots[snapshot]
        self.forgotten.add(snapshot.split(":")[0])

    def delete(self, box):
        self.call("DELETE", f"/sandboxes/{box.id}", None, {204, 404})
        ending = self.call("GET", f"/aenv/v1/sandboxes/{box.id}", None, {200}).json
        if ending["reason"] != "killed":
            raise Lost(ending)
        self.boxes.remove(box)
        self.ended.append(box.id)

    def finish(self):
        """All that it still has must be whole."""
        while self.boxes or self.snapshots:
            with self.allowing_loss():
                if not self.boxes:
                    self.create(None, name := next(iter(self.snapshots)))
                    self.forget(name)
                box = self.boxes[0]
                self.resume(box) if box.is_paused else self.check(box)
                self.delete(box)

    def call(self, method, path, body, expected, box=None):
        def attempt():
            assert not self.trial.is_over.is_set(), "another thread has failed"
            began = time.monotonic()
            try:
                failures.append(reply := self.server.api(method, path, body))
                if reply.status in expected:
                    return reply
                self.raise_if_ended(box)
                assert reply.status in (429, 500, 503), (method, path, reply)
            except CUT_OFF as error:
                failures.append(error)
            self.trial.excuse(began, (method, path, failures[-1]))

        failures = []
        return wait_until(attempt, lambda: (method, path, failures[-3:]), HANG)

    def command(self, box, command):
        def attempt():
            assert not self.trial.is_over.is_set(), "another thread has failed"
            began = time.monotonic()
            try:
                box.sdk = box.sdk or Sandbox.connect(box.id, timeout=7200, **self.server.sdk_options())
                return [run(box.sdk, command, timeout=0, request_timeout=0)]
            except CommandExitException:
                raise
            # The SDK lets its transports' own errors through.
            except Exception as error:
                errors.append(error)
            with contextlib.suppress(*CUT_OFF):
                self.raise_if_ended(box)
            self.trial.excuse(began, (box.id, command, errors[-1]))

        errors = []
        return wait_until(attempt, lambda: (box, errors[-3:]), HANG)[0]

    def raise_if_ended(self, box):
        if (
            box
            and (seen := self.server.api("GET", f"/aenv/v1/sandboxes/{box.id}").json).get("state") == "ended"
        ):
            raise Lost(seen)
