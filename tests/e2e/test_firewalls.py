"""Real firewalls, turned on while a guest runs. They are only unpacked, and run in the suite's namespaces."""

import contextlib
import json
import subprocess

import pytest
from harness import run, wait_until
from world import HOST, ONE, PORT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.one_node,
    pytest.mark.vmm_neutral,
    pytest.mark.usefixtures("world"),
]
BUS = """<busconfig><type>system</type><listen>unix:path=/run/dbus/system_bus_socket</listen>
<policy context="default"><allow user="*"/><allow own="*"/><allow send_destination="*"/>
<allow receive_sender="*"/></policy></busconfig>"""


@pytest.fixture
def firewalls(server, target, tmp_path):
    """Lays their files over the machine's, for the suite and its server."""
    with contextlib.ExitStack() as stack:
        for name in "usr", "etc":
            for own in "upper", "work":
                (tmp_path / name / own).mkdir(parents=True)
            layers = f"lowerdir=/{name}:{target}/firewalls/{name},upperdir={tmp_path}/{name}/upper"
            options = f"{layers},workdir={tmp_path}/{name}/work"
            subprocess.run(["mount", "-t", "overlay", "-o", options, "firewalls", f"/{name}"], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", f"/{name}"], check=True)
        subprocess.run("mount -t tmpfs own /run && mkdir /run/dbus /run/firewalld", shell=True, check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", "/run"], check=True)
        yield stack
    subprocess.run(["nft", "flush ruleset"], check=True)


def check_guests(server, sandbox):
    wait_until(lambda: run(sandbox, f"probe dial {ONE}:{PORT} {HOST}:{PORT}").split() == [HOST, "refused"])
    checks = json.loads(server.try_cli("doctor").stdout)
    assert next(check for check in checks if check["name"] == "forwarding")["status"] == "ok"


def test_ufw(server, sandbox, firewalls):
    # Its own settings would load modules, and change sysctls that belong to the whole machine.
    setup = """cp /usr/share/ufw/ufw.conf /usr/share/ufw/iptables/*.rules /etc/ufw/
        sed -i '/^IPT_/d; s/^IPV6=.*/IPV6=no/' /etc/default/ufw
        ufw logging off; ufw --force enable"""
    subprocess.run(["sh", "-ec", setup], check=True)
    check_guests(server, sandbox)
    subprocess.run("ufw default reject routed && ufw reload", shell=True, check=True)
    check_guests(server, sandbox)


def test_firewalld(server, sandbox, firewalls, tmp_path):
    def start(*command):
        firewalls.callback(firewalls.enter_context(subprocess.Popen(command)).kill)

    (tmp_path / "bus").write_text(BUS)
    subprocess.run(["sed", "-i", "s/^IPv6_rpfilter=.*/IPv6_rpfilter=no/", "/etc/firewalld/firewalld.conf"])
    start("dbus-daemon", "--nofork", f"--config-file={tmp_path}/bus")
    wait_until(lambda: subprocess.run(["test", "-S", "/run/dbus/system_bus_socket"]).returncode == 0)
    start("firewalld", "--nofork", "--nopid", f"--log-file={tmp_path}/log")
    wait_until(lambda: subprocess.run(["firewall-cmd", "--state"], capture_output=True).returncode == 0)
    check_guests(server, sandbox)
    subprocess.run(["firewall-cmd", "--reload"], check=True)
    check_guests(server, sandbox)
