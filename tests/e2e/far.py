"""A server whose store is a bucket in MinIO, for the tests of one module to share."""

import contextlib
import shutil

import minio
from harness import Server, wait_until


@contextlib.contextmanager
def serving_from_s3(like, s3, prefix, tools, home):
    far = Server(like.program, home, like.vmm, like.disk_export, minio.environment(s3, prefix))
    try:
        far.start()
        far.cli("pull", f"oci:{tools}", "--name", "tools")
        yield far
    finally:
        far.stop()
    shutil.rmtree(far.home)


def end_all_vms(far):
    far.kill_all()
    far.drop_spares()
    wait_until(lambda: far.storage()["unsealedBytes"] == 0)


def restart_with_empty_cache(far, *flags):
    far.stop()
    shutil.rmtree(far.home / "cache")
    far.start(*flags)
