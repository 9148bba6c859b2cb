"""What the commands and the code in the manual's guides need in order to run with no route out.

Each page has one entry for each of its blocks of shell or Python, in order: a `Run`, or the reason why the
block is not run here.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[2]


@dataclass
class Run:
    # A pattern that its output must have.
    prints: str = ""
    # Code in the block's language. What comes after often prints what the block has done.
    before: str = ""
    after: str = ""
    # Placeholders, and what would need the internet.
    replace: dict = field(default_factory=dict)


def blocks(page):
    return re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def guides():
    """The pages that the index has before its reference."""
    index = (ROOT / "docs/README.md").read_text().split("## Reference")[0]
    return ["README.md", *(f"docs/{name}" for name in re.findall(r"\]\(([a-z0-9-]+\.md)\)", index))]


START = "ID=$(aenv start -d base)"
SNAPSHOT = f"""{START}
aenv exec --user root $ID sh -c 'mkdir /testbed /tests; echo fix >/testbed/a'
aenv snapshot create $ID --name saved"""
SDK = "from e2b import ALL_TRAFFIC, Sandbox"
UBUNTU = 'aenv pull "oci:$TOOLS" --name ubuntu:24.04'
SWEBENCH = {"aenv with-docker python -m swebench": "# test_examples_docker.py runs this: "}
CONTAINER = "ID=$(aenv with-docker docker run --detach base sleep 9999 | cut -c1-12)"
INSTALL = {"pip install ./python": "", 'eval "$(aenv env)"': 'unset E2B_API_KEY; eval "$(aenv env)"'}
HAS_KEY = Run("e2b_", after="echo $E2B_API_KEY", replace=INSTALL | {"aenv template base ": "#"})
OWN_SERVER = "it starts a server of its own, as %s does"

PAGES = {
    "README.md": [
        "these two commands run the tests, and check their own results",
        Run("hello", before=UBUNTU, replace=SWEBENCH),
        Run(r"(hello\s+){4}"),
        Run("^True$"),
    ],
    "docs/quick-start.md": [
        "make installs runs the set-up",
        Run("hello", replace={"sudo aenv template base": "#"}),
        Run("^hello$"),
        "make demo runs it",
    ],
    "docs/installing.md": ["make installs runs it"],
    "docs/docker-api.md": [
        Run("hello", before=UBUNTU, replace=SWEBENCH),
        "it needs Harbor, and images from the internet",
        Run("^17$", CONTAINER, "aenv with-docker docker ps --quiet | wc -l", {"3f2a9c81d7e4": "$ID"}),
    ],
    "docs/e2b.md": [HAS_KEY],
    "docs/python.md": [HAS_KEY],
    "docs/rollouts.md": [
        HAS_KEY,
        *["test_examples.py runs the training step"] * 4,
        Run(
            "^hidden$",
            f"{START}; mkdir hidden-tests; echo hidden >hidden-tests/a; aenv pull oci:$TOOLS --name tests:v2",
            "aenv exec $ID cat /tests/a",
            {"start swe-task": "start -d base", "registry.example.com/toolkit:3": "tools"},
        ),
        Run("^fix$", f"{SNAPSHOT}; git init -q", "cat a", {"SNAPSHOT": "saved", "OLD NEW": "base saved"}),
    ],
    "docs/grading.md": [
        Run(
            "^True fix",
            "import os, aenv, e2b; os.mkdir('hidden'); open('hidden/test.sh', 'w').write('cat /testbed/a')\n"
            "client, sandbox = aenv.Client(), e2b.Sandbox.create()\n"
            "sandbox.commands.run('mkdir /testbed; echo fix >/testbed/a', user='root')",
            replace={"swe-task": "base", "python -m pytest /hidden": "sh test.sh"},
        ),
        Run(
            r"(?s)touch a exited with 0.*cat b exited with 1\n.*No such file",
            "import aenv; client = aenv.Client(); rollout_id = client.create('base').sandbox_id\n"
            "client.run(rollout_id, 'touch a')\n"
            "client.grade(rollout_id, 'base', 'cat b', include='/home/user'); client.kill(rollout_id)",
        ),
        Run(
            "^fix$",
            SNAPSHOT,
            "aenv exec $GRADER cat /testbed/a",
            {
                "aenv start swe-task": "GRADER=$(aenv start -d base",
                "SNAPSHOT": "saved",
                ":/hidden": ":/hidden)",
            },
        ),
    ],
    "docs/records.md": [
        Run('"totals"', "ID=$(aenv start -d base --metadata job=run-7)", replace={"record ID": "record $ID"})
    ],
    "docs/services.md": [
        Run(
            "SELECT 1",
            "echo 'services: {main: {image: tools, command: sleep 9999}, "
            "db: {image: tools, command: sleep 9999}}' >compose.yaml",
            replace={"psql": "echo"},
        ),
        Run("^8$", SDK, "print(sum(isinstance(child, Sandbox) for child in children))"),
    ],
    "docs/volumes.md": [
        Run("hello"),
        Run(
            "Read-only",
            SDK,
            "print(sandbox.commands.run('touch /mnt/data/a 2>&1 || true').stdout)",
            {"Sandbox.create": "sandbox = Sandbox.create"},
        ),
    ],
    "docs/secrets.md": [
        Run("api.example.com", after="print(sandbox.get_info().network)", replace={"…": "sesame"})
    ],
    "docs/events.md": [
        Run("sandbox.lifecycle.created", START),
        Run('"endings"', replace={"hooks.example.com": "203.0.113.9", "…": "sesame"}),
    ],
    "docs/docker.md": ["it needs images from the internet, and test_docker.py runs an engine in a sandbox"],
    "docs/images.md": [
        Run(
            "4096",
            "ln -s $BASE app.tar",
            "aenv template list",
            {"ubuntu:22.04   ": "oci:$TOOLS --name ubuntu:22.04"},
        )
    ],
    "docs/registries.md": ["it needs registries on the internet", "it needs Docker Hub"],
    "docs/templates.md": [
        Run(
            "requirements.txt",
            "import os; os.mkdir('app'); open('app/requirements.txt', 'w')\n"
            "open('app/main.py', 'w').write('import http.server as s; s.test(s.SimpleHTTPRequestHandler)')",
            "print(sandbox.commands.run('curl -s localhost:8000; ls /srv/app').stdout)",
            {
                'from_image("python:3.12")': 'from_template("base")',
                "pip install -r": "cat",
                "python /": "python3 /",
            },
        )
    ],
    "docs/dockerfiles.md": [
        Run(
            "^3$",
            "mkdir docker; echo FROM tools >Dockerfile\n"
            "printf 'FROM tools AS test\\nARG VERSION\\nRUN echo $VERSION >/version' >docker/test.Dockerfile",
            "aenv exec $(aenv start -d app:test) cat /version",
        )
    ],
    "docs/code-interpreter.md": ["its build needs a mirror, which test_code_interpreter.py has"] * 2,
    "docs/keys.md": [
        Run("^e2b_"),
        Run(
            '"public":true',
            after='curl -H "X-API-KEY: $E2B_API_KEY" "$E2B_API_URL/v2/templates/shared"',
            before="aenv pull oci:$TOOLS --name shared",
            replace={"templates/base": "templates/shared"},
        ),
    ],
    "docs/storage.md": [
        Run("cachedBytes", START, replace={"create ID": "create $ID"}),
        OWN_SERVER % "test_s3.py",
        Run(
            "index.json",
            SNAPSHOT,
            "ls DIR",
            {"aenv snapshot export SNAPSHOT registry": "# It needs a registry.", "SNAPSHOT": "saved"},
        ),
    ],
    "docs/networking.md": [
        Run(
            r"served\s+served",
            "ID=$(aenv start -d tools); aenv exec $ID sh -c "
            "'echo served >/tmp/index.html; httpd -p 3000 -h /tmp'",
            replace={":8080": ":$PORT"},
        ),
        OWN_SERVER % "test_ingress.py",
        OWN_SERVER % "test_egress.py",
        Run("False", SDK, "print(sandbox.get_info().allow_internet_access)"),
        Run(
            "203.0.113.9",
            SDK,
            "print(sandbox.get_info().network)",
            {"Sandbox.create": "sandbox = Sandbox.create", "proxy.example.com": "203.0.113.9", "…": "sesame"},
        ),
    ],
    "docs/cluster.md": [OWN_SERVER % "test_cluster.py"] * 4,
    "docs/deploying.md": ["make deployments runs it"] * 4,
}
