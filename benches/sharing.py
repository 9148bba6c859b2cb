"""Reading a file from a volume and from the root disk. The host has both cached, and the guest neither."""

import statistics
import sys

from server import compare, timed, with_base

MIB = 256
ROUNDS = 5


def main() -> None:
    with with_base(sys.argv[1]) as server:
        server.call("POST", "/volumes", {"name": "data"})
        request = {
            "templateID": "base",
            "timeout": 86400,
            "volumeMounts": [{"name": "data", "path": "/data"}],
        }
        sandbox = server.call("POST", "/v2/sandboxes", request)["sandboxID"]
        server.run(sandbox, f"head -c 1M /dev/urandom >/one; for _ in $(seq {MIB}); do cat /one; done >/file")
        server.run(sandbox, "cp /file /data/file; sync")

        def rate(path: str) -> float:
            server.run(sandbox, "echo 1 >/proc/sys/vm/drop_caches")
            server.settle()
            return (
                MIB
                / timed(lambda: server.run_program(sandbox, "dd", f"if={path}", "of=/dev/null", "bs=1M"))[0]
            )

        rounds = [(rate("/data/file"), rate("/file")) for _ in range(ROUNDS)]
    volume, disk = map(statistics.median, zip(*rounds, strict=True))
    compare("a read from a warm volume", volume, disk, "MiB/s", "one from the root disk")


if __name__ == "__main__":
    main()
