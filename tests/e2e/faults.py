"""The fault run: the server and its host keep failing, and a neighbour misbehaves, while clients work.

A client's call may fail only while a fault that excuses it is under way.
"""

import contextlib
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from harness import CAN_RESEND, SERVERS, filled, run, wait_until
from images import entry, layer, layout
from neighbours import MIB, frozen_snapshot, leaving_free, slow_uploads

# Longer than every timeout of the server's, of which the longest is ten minutes.
LONG_OUTAGE = 630
# The server tries a store that has failed again only after some seconds.
STORE_AFTERMATH = 6


class Trial:
    def __init__(self, server, s3, seed, neighbour, directory, has_long_outage):
        self.server, self.s3, self.seed = server, s3, seed
        # Another project, and a place for its files.
        self.neighbour, self.directory = neighbour, directory
        self.outages = [LONG_OUTAGE] * has_long_outage
        # When the last fault that may fail a call ended.
        self.excused_until = 0
        self.random, self.count, self.is_over = random.Random(seed), Counter(), threading.Event()
        self.operations = self.faults = 0
        # The sandboxes whose VMM was killed. No other may be lost.
        self.struck = set()

    def excuse(self, began, failure):
        assert began < self.excused_until, f"nothing excuses this failure: {failure}"
        self.count["repeats"] += 1

    @contextlib.contextmanager
    def excusing(self, aftermath=0):
        self.excused_until = float("inf")
        yield
        self.excused_until = time.monotonic() + aftermath

    def has_done(self, operations):
        """These kinds need more than a sandbox, so a short run would not always come to them."""
        return self.operations >= operations and all(self.count[kind] for kind in ("roll_back", "diff"))

    def work(self, client, operations, every):
        try:
            while not self.has_done(operations) and not self.is_over.is_set():
                # However slow the faults, none is skipped.
                if operations > self.operations >= (self.faults + 2) * every:
                    time.sleep(0.05)
                    continue
                self.count[client.act()] += 1
                self.operations += 1
        except BaseException:
            self.is_over.set()
            raise

    def disturb(self, faults, every):
        kinds = [self.kill_server, self.kill_vmm, self.fill_disk, self.break_store, self.reload_server]
        kinds += [self.kill_volume_server, self.kill_both_servers, self.kill_keeper] * CAN_RESEND
        kinds += [self.freeze_guests, self.hog_memory, self.upload_slowly, self.stall_store, self.kill_egress]
        deck = []
        try:
            while self.faults < faults:
                while self.operations < self.faults * every + every // 3:
                    if self.is_over.wait(0.05):
                        return
                time.sleep(self.random.random() / 2)
                deck = deck or self.random.sample(kinds, len(kinds))
                (fault := deck.pop())()
                self.count[fault.__name__] += 1
                self.faults += 1
        except BaseException:
            self.is_over.set()
            raise

    def kill_server(self):
        with self.excusing():
            self.server.stop(signal.SIGKILL)
            self.server.start()

    def reload_server(self):
        self.server.reload()

    def kill_volume_server(self):
        self.server.kill_helper("volume-server")
        self.server.storage()

    def kill_egress(self):
        self.server.kill_helper("egress-server")

    def kill_keeper(self):
        self.server.kill_helper("volume-keeper")
        # Only now can the next volume server find it.
        time.sleep(1)

    def kill_both_servers(self):
        volume_server = self.server.processes(with_spares=True)["volume-server"]
        with self.excusing():
            self.server.stop(signal.SIGKILL)
            os.kill(volume_server, signal.SIGKILL)
            self.server.start()

    def kill_vmm(self):
        def vmms():
            return sorted(
                own for own in self.server.processes(with_spares=True).items() if own[0] not in SERVERS
            )

        _, pid = self.random.choice(wait_until(vmms))
        # It may be a pooled VMM or a base snapshot's, which fails the start that has just taken it.
        with (
            self.excusing(aftermath=1),
            contextlib.suppress(ProcessLookupError),
            open(os.pidfd_open(pid), "rb", buffering=0) as handle,
        ):
            # First, so that a spare cannot become a sandbox unseen.
            signal.pidfd_send_signal(handle.fileno(), signal.SIGSTOP)
            self.struck |= {name for name, own in vmms() if own == pid}
            signal.pidfd_send_signal(handle.fileno(), signal.SIGKILL)

    def fill_disk(self):
        with self.excusing(), filled(self.server.home, but=self.random.choice([0, 0, 66 << 20])):
            time.sleep(self.random.uniform(1, 3))

    def break_store(self):
        how = self.random.choice(["refuse", "truncate", (503, {})])
        with self.excusing(aftermath=STORE_AFTERMATH), self.s3.injecting(lambda request: how):
            time.sleep(self.random.uniform(1, 3))

    def stall_store(self):
        is_back = threading.Event()
        with (
            self.excusing(aftermath=STORE_AFTERMATH),
            self.s3.injecting(lambda request: is_back.wait() and "refuse"),
        ):
            try:
                self.is_over.wait(self.outages.pop() if self.outages else 3)
            finally:
                is_back.set()

    def freeze_guests(self):
        """More starts than there are turns wait for an agent that is frozen."""
        snapshot = frozen_snapshot(self.server, self.neighbour.create(), 8, self.neighbour.api)
        with ThreadPoolExecutor(5) as pool:
            for _ in range(5):
                pool.submit(self.neighbour.api, "POST", "/v2/sandboxes", {"templateID": snapshot})
        self.neighbour.api("DELETE", f"/templates/{snapshot}")
        for sandbox in self.neighbour.sandboxes():
            self.neighbour.api("DELETE", f"/sandboxes/{sandbox}")

    def hog_memory(self):
        """It wants more than all VMs together may have, and its own call must succeed too."""
        hog = self.neighbour.create(memory_mb=1024)
        with leaving_free(self.server, 0, at_least=640):
            mib = self.server.api("GET", "/aenv/v1/node").json["bytesLeft"] // MIB + 128
            fill = f"mount -o remount,size=900m /dev/shm; dd if=/dev/zero of=/dev/shm/big bs=1M count={mib}"
            run(hog, fill, timeout=0, request_timeout=0)
            hog.kill()

    def upload_slowly(self):
        """An import of the clients' project must get past them."""
        name = f"note{self.faults}"
        image = layout(self.directory / name, [layer(entry(name, b"here"))])
        with slow_uploads(self.server, self.neighbour.key, 8):
            self.server.cli("pull", f"oci:{image}", "--name", name, timeout=50)
            time.sleep(self.random.uniform(1, 3))
        self.server.cli("template", "rm", name)
