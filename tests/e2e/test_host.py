"""What the server needs of its host: a sound VMM, a fitting CPU, and a way to export disks."""

import json
import os
import shutil
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxException
from harness import CAN_RESEND, edit, fork, hold, run

pytestmark = pytest.mark.one_node


@pytest.mark.vmm_neutral
@pytest.mark.slow
def test_a_kernel_that_patches_itself_on_one_vcpu_runs_on_beside_another():
    sandbox = Sandbox.create("tools", timeout=3600, cpu_count=2, memory_mb=256, request_timeout=600)
    # Each flip rewrites code in the scheduler, through which the other vCPU keeps passing.
    busy = "while :; do /bin/true; done"
    flip = "for value in 1 0; do echo $value > /proc/sys/kernel/sched_schedstats || exit; done"
    run(sandbox, f"taskset 2 sh -c '{busy}' > /dev/null 2>&1 &")
    flips = f"timeout 10 taskset 1 sh -c 'while :; do {flip}; echo >> /flips; done'"
    assert run(sandbox, f"{flips}; echo $?; nproc", timeout=0).split() == ["143", "2"]
    assert int(run(sandbox, "wc -l < /flips")) > 0


@pytest.mark.vmm_neutral
def test_memory_that_needs_a_feature_which_the_cpu_lacks_is_refused(server, sandbox):
    sandbox.pause()
    manifest = server.manifest_file(sandbox.sandbox_id)
    edit(manifest, lambda it: it["memory"]["platform"].update(features=["avx9000"]))
    with pytest.raises(SandboxException, match=r"without avx9000.*memory=false"):
        sandbox.connect()


def test_a_capture_records_the_cpus_features_and_one_without_them_restores(server, sandbox):
    sandbox.pause()
    manifest = server.manifest_file(sandbox.sandbox_id)
    features = json.loads(manifest.read_text())["memory"]["platform"].get("features", [])
    assert ("sse2" in features) != server.api("GET", "/aenv/v1/info").json["emulated"]
    edit(manifest, lambda it: it["memory"]["platform"].pop("features", None))
    assert run(sandbox.connect(), "echo resumed") == "resumed"


@pytest.mark.vmm_neutral
def test_an_old_firecracker_is_refused_and_does_not_hide_a_good_one(server, tmp_path):
    own = Path(os.environ.get("AENV_ASSETS", server.home / "assets"))
    good = shutil.which("firecracker", path=f"{own}:{os.environ['PATH']}")
    if not good:
        pytest.skip("there is no Firecracker")
    old, assets = tmp_path / "firecracker", tmp_path / "assets"
    old.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo Firecracker v1.14.1 || exec {good} "$@"\n')
    old.chmod(0o755)
    assets.mkdir()
    (assets / "kernel").symlink_to(own / "kernel")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "AENV_ASSETS": str(assets), "AENV_VMM": "firecracker"}

    def diagnosis():
        checks = json.loads(server.try_cli("doctor", env=env).stdout)
        return next((it["status"], it["detail"]) for it in checks if it["name"] == "firecracker")

    complaint = f"{old} is Firecracker v1.14.1, and aenv needs 1.16 or later"
    for flags in ["--check"], ["--listen", "127.0.0.1:0"]:
        refusal = server.refusal("serve", "--home", tmp_path / "home", *flags, env=env, timeout=180)
        assert complaint in refusal and "run `aenv setup`" in refusal
    # With no kernel, the doctor boots nothing.
    (assets / "kernel").unlink()
    status, detail = diagnosis()
    assert status == "missing" and complaint in detail

    (assets / "firecracker").symlink_to(good)
    assert diagnosis() == ("ok", f"{assets}/firecracker, because {complaint}")


def test_disks_go_over_fuse_by_default_even_where_ublk_works(server, sandbox):
    """This is also what the Firecracker lane, whose disks go over ublk, sees of FUSE."""
    hold(sandbox)
    run(sandbox, "probe ask before; echo one > /file")
    lane, server.disk_export = server.disk_export, "auto"
    try:
        server.stop()
        server.start()
        assert server.api("GET", "/aenv/v1/info").json["diskExport"] == "fuse"
        run(sandbox, "echo two >> /file; sync")
        assert (server.home / "run/vms" / sandbox.sandbox_id / "disk").is_file()
        if CAN_RESEND:
            server.kill_helper("volume-server")
        run(sandbox, "echo three >> /file")
        (child,) = fork(sandbox)
        sandbox.kill()
        seen = run(child, "probe ask notes; echo; sync; echo 3 > /proc/sys/vm/drop_caches; cat /file")
        assert seen.split() == ["before", "one", "two", "three"]
    finally:
        server.kill_all()
        server.disk_export = lane
        server.stop()
        server.start()


def test_with_ublk_the_host_allows_many_disks_and_udev_reads_none(server):
    if server.disk_export != "ublk":
        pytest.skip("only ublk's disks are block devices of the host")
    assert int(Path("/sys/module/ublk_drv/parameters/ublks_max").read_text()) >= 2 * 4096
    rule = Path("/run/udev/rules.d/59-aenv.rules").read_text()
    assert 'KERNEL=="ublkb*", ENV{UDEV_DISABLE_PERSISTENT_STORAGE_RULES_FLAG}="1"' in rule
