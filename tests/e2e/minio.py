"""A real S3 server, behind a proxy that can break it."""

import contextlib
import shutil
import subprocess

from harness import free_port, wait_until
from proxy import Proxy
from world import DOMAIN

LOGIN = {"AWS_ACCESS_KEY_ID": "someone", "AWS_SECRET_ACCESS_KEY": "a/secret+key"}


@contextlib.contextmanager
def serving(program, data):
    port = free_port()
    (data / "bucket").mkdir()
    env = dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), LOGIN.values(), strict=True))
    env |= {"MINIO_DOMAIN": DOMAIN, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "HOME": data / ".home"}
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", data]
    running = []

    def start():
        running.append(subprocess.Popen(command, env=env))
        ready = ["busybox", "wget", "-qO-", f"http://127.0.0.1:{port}/minio/health/cluster"]
        wait_until(lambda: subprocess.run(ready, capture_output=True).returncode == 0)

    def stop():
        with running.pop() as minio:
            minio.kill()

    @contextlib.contextmanager
    def stopped():
        stop()
        try:
            yield
        finally:
            start()

    try:
        start()
        with Proxy(f"127.0.0.1:{port}") as proxy:
            proxy.bucket, proxy.stopped = data / "bucket", stopped
            yield proxy
    finally:
        stop()
    shutil.rmtree(data)


def environment(s3, prefix):
    """For a server whose store is there."""
    return {**LOGIN, "AWS_ENDPOINT_URL": f"http://{s3.address}", "AENV_STORE": f"s3://bucket/{prefix}"}
