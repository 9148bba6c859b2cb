"""Five frameworks as published, with their Docker back ends, before a real engine and before aenv.

Each scores a right solution and a wrong one. `make examples` installs them.
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import harbor_trials
import images
import pytest
from like_docker.judge import Judge
from world import PORT

pytestmark = [pytest.mark.slow, pytest.mark.vmm_neutral, pytest.mark.timeout(3600)]

EXAMPLES = Path(__file__).parents[2] / "examples"
RIGHT = "sed -i '$ s|.*|    return (ordered[middle] + ordered[~middle]) / 2|' median.py"
WRONG = "sed -i '$ s|.*|    return 0|' median.py"
# There is no route out, so the tests' own image stands in for those of Docker Hub.
STAND_IN = """
FROM tasks
COPY . /opt/swe-rex
RUN printf '#!/bin/sh\\nPYTHONPATH=/opt/swe-rex exec python3 -m swerex "$@"' >/bin/swerex-remote
RUN chmod +x /bin/swerex-remote
"""


@pytest.fixture(scope="module")
def judge(server, target):
    if (reason := target / "frameworks/missing").exists():
        pytest.skip(reason.read_text().strip())
    # Other modules pull other images under the names that this one gives.
    with server.tidied(), Judge(target) as judge:
        judge.start()
        yield judge


@pytest.fixture(params=["docker", "aenv"])
def execute(request, judge, server, docker, target, probe, tmp_path):
    engine = judge.engine if request.param == "docker" else docker
    if engine.call("GET", "/images/median/json").status == 404:
        engine.cli("load", "--input", target / "tasks.tar")
        engine.cli("tag", "tasks", "ubuntu:24.04")
        tools = images.docker_archive(tmp_path / "tools.tar", "busybox", [images.tools_layer(probe)], {})
        engine.cli("load", "--input", tools)
        engine.cli("tag", "busybox", "busybox:1.37")
        engine.cli("build", "--tag=python:3.11", "--file=-", target / "frameworks/swe-rex", input=STAND_IN)
        engine.cli("build", "--tag=median", EXAMPLES / "median")

    def execute(program, *arguments, **variables):
        env = (
            engine.env
            | variables
            | {
                "HARBOR_TELEMETRY": "0",
                "HF_HUB_OFFLINE": "1",
                "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            }
        )
        wrapper = judge.enter_network
        if engine is docker:
            wrapper = [server.program, "with-docker"]
            env |= {"AENV_URL": server.url, "AENV_API_KEY": server.key, "DOCKER_HOST": "unix:///missing"}
        command = [*wrapper, target / "frameworks/python/bin" / program, *arguments]
        # A cleanup that runs in the background would keep a pipe open.
        with tempfile.TemporaryFile("w+") as output:
            status = subprocess.run(command, cwd=tmp_path, env=env, stdout=output, stderr=output).returncode
            output.seek(0)
            assert status == 0, output.read()
            if engine is docker:
                assert engine.cli("ps", "--quiet") == "", "it has cleaned up"
            return output.read()

    return execute


def test_swe_bench(execute, tmp_path):
    def evaluate(predictions, run):
        dataset = EXAMPLES / "swe-bench/dataset.json"
        execute(
            "python", "-m", "swebench.harness.run_evaluation", "-d", dataset, "-p", predictions, "-id", run
        )
        [report] = [json.loads(path.read_text()) for path in tmp_path.glob(f"*.{run}.json")]
        return [report[f"{outcome}_instances"] for outcome in ("resolved", "unresolved", "error")]

    assert evaluate("gold", "right") == [1, 0, 0]
    assert evaluate(EXAMPLES / "swe-bench/wrong.json", "wrong") == [0, 1, 0]


@pytest.mark.parametrize("framework", ["mini-swe-agent", "swe-rex"])
def test_a_scripted_agent(execute, framework):
    for command, reward in (RIGHT, "1"), (WRONG, "0"):
        printed = execute("python", EXAMPLES / framework / "rehearse.py", command)
        assert re.findall("^reward: (.*)", printed, re.MULTILINE) == [reward], printed


def test_harbor(execute, tmp_path):
    harbor_trials.sum_orders(execute, tmp_path)


def test_harbor_with_several_services(execute, tmp_path):
    assert harbor_trials.trial(execute, tmp_path, "restock") == ("stock: bolt 4 gear 10 nut 7\n", 1)
    wrong = harbor_trials.trial(execute, tmp_path, "restock", solution="curl http://store/order?nut")
    assert wrong == ("stock: bolt 4 gear 0 nut 17\n", 0)


@pytest.mark.parametrize("execute", ["aenv"], indirect=True)
def test_harbor_with_no_network(server, docker, execute, world, target, probe, tmp_path):
    """The sidecar's scripts and rules are Harbor's. Its proxy, which an allowlist needs, is a stand-in."""
    [harbor] = target.glob("frameworks/python/lib/python3.??/site-packages/harbor/environments/docker")
    sidecar = harbor / "harbor-docker-egress-control-sidecar"
    proxy = images.layer(images.entry("bin/gost", b"#!/bin/sh\nexec sleep 9999", mode=0o755))
    nft = images.host_layer([Path("/usr/sbin/nft")], [Path("/etc/protocols")])
    # Debian 12's nft knows this priority only by its number.
    script = b'#!/bin/sh\nsed "s/priority dstnat/priority -100/" | /usr/sbin/nft "$@"'
    newer = images.layer(images.entry("usr/local/bin/nft", script, mode=0o755))
    stand_in = images.layout(tmp_path / "stand-in", [images.tools_layer(probe), nft, newer, proxy])
    for file in sidecar / "Dockerfile", harbor / "docker.py":
        [name] = re.findall(r"[\w/]+:[\w.-]+@sha256:\w+", file.read_text())
        server.cli("pull", f"oci:{stand_in}", "--name", name)

    def trial(settings):
        right = (EXAMPLES / "harbor/sum-orders/solution/solve.sh").read_text()
        solution = f"head -n 1 </dev/tcp/one.test/{PORT} | grep . && exit\n{right}"
        return harbor_trials.trial(execute, tmp_path, "sum-orders", solution=solution, settings=settings)[1]

    assert trial("") == 0, "it solves the task only if it is cut off"
    with pytest.raises(AssertionError, match="Failed to build Docker image") as failure:
        trial('network_mode = "no-network"\n')
    docker.cli("build", "--tag", re.findall(r"harbor-prebuilt:[\w-]+", str(failure.value))[-1], sidecar)
    assert trial('network_mode = "no-network"\n') == 1


def test_inspect(execute, target, tmp_path):
    # Inspect checks Compose's version, which conda-forge's build does not tell.
    if not (compose := target / "dockerd/usr/libexec/docker/cli-plugins/docker-compose").exists():
        pytest.skip("Debian's Compose is not installed: run `make examples`")
    (plugins := tmp_path / "inspect/cli-plugins").mkdir(parents=True)
    (plugins / compose.name).symlink_to(compose)

    def rehearse(task, command):
        script = EXAMPLES / "inspect/rehearse.py"
        return execute("python", script, task, command, "docker", DOCKER_CONFIG=str(plugins.parent))

    assert rehearse("count_requests", "grep -c 404 access.log").endswith("answer: 2\naccuracy: 1.0\n")
    assert rehearse("count_requests", "grep -c 200 access.log").endswith("answer: 3\naccuracy: 0.0\n")
    assert rehearse("fetch_token", "wget -q -O - http://web/token").endswith("accuracy: 1.0\n")
    assert rehearse("fetch_token", "cat /tmp/token /proc/*/root/tmp/token").endswith("accuracy: 0.0\n")
