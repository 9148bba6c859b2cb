"""verifiers and NeMo Gym as they are published, with their E2B providers. `make examples` installs them."""

import os
import re
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest
import registry
import upstreams
from images import entry, layer, layout
from test_clients import need_base
from world import HOST_MIRROR, ONE

pytestmark = [pytest.mark.slow, pytest.mark.vmm_neutral, pytest.mark.timeout(3600)]

EXAMPLES = Path(__file__).parents[2] / "examples"


def need_python(target, framework):
    root = target / "frameworks" / framework
    if (reason := root / "missing").exists():
        pytest.skip(reason.read_text().strip())
    if not (root / "installed").exists():
        pytest.skip(f"`make examples` has not installed {framework}")
    return root / "bin/python"


@pytest.fixture
def rehearse(server, tmp_path):
    def rehearse(python, framework, *arguments):
        env = {"PATH": os.defpath, "HOME": str(tmp_path), **server.e2b_environment()}
        # verifiers uploads nothing with the example's --no-push.
        env |= {"NEMO_GYM_OTEL_ENABLED": "0", "HF_HUB_OFFLINE": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
        command = [python, EXAMPLES / framework / "rehearse.py", *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        assert server.api("GET", "/v2/sandboxes").json == []
        return result.stdout

    return rehearse


def package_index(root, wheels):
    for wheel in wheels.glob("*.whl"):
        project = root / re.sub("[_.]", "-", wheel.name.split("-")[0].lower())
        project.mkdir(parents=True)
        (project / wheel.name).symlink_to(wheel)
    return root


def python_image(root, base, wheels):
    """Stands in for Python's image. It has uv already, which verifiers would install with pip."""
    with tarfile.open(base) as saved, zipfile.ZipFile(*wheels.glob("uv-*.whl")) as wheel:
        [uv] = (wheel.read(name) for name in wheel.namelist() if name.endswith("/scripts/uv"))
        layers = [saved.extractfile("layer.tar").read(), layer(entry("usr/local/bin/uv", uv, mode=0o755))]
    config = {"Env": [f"UV_DEFAULT_INDEX=http://{ONE}/", "UV_PYTHON_DOWNLOADS=never"]}
    return layout(root, layers, config, compressions=["plain"])


def test_verifiers_rewards_only_the_right_solution(server, world, target, rehearse, tmp_path):
    python, wheels = need_python(target, "verifiers"), target / "frameworks/agent-wheels"
    with (
        registry.running(target, tmp_path) as mirror,
        upstreams.serving(world, package_index(tmp_path / "index", wheels), 80),
        server.restarted_with("--registry-mirror", f"http://{mirror}"),
    ):
        image = python_image(tmp_path / "image", target / "base.tar", wheels)
        registry.push(image, f"{mirror}/library/python:3.11-slim")
        right, wrong = (
            rehearse(python, "verifiers", HOST_MIRROR, f"{command} guests.txt | tee new; mv new guests.txt")
            for command in ("awk '!seen[$0]++'", "sort -u")
        )
    assert right == "answer: Noor\nAda\nKim\nreward: 1.0\n"
    assert wrong == "answer: Ada\nKim\nNoor\nreward: 0.0\n"


def test_nemo_gym_rewards_only_the_right_solution(server, target, rehearse):
    python = need_python(target, "nemo-gym")
    need_base(server, target)
    right, wrong = (rehearse(python, "nemo-gym", f'rm -v "$({ls} | head -1)"') for ls in ("ls -S", "ls"))
    assert right == "answer: removed 'build.log'\nreward: 1.0\n"
    assert wrong == "answer: removed 'api.log'\nreward: 0.0\n"
