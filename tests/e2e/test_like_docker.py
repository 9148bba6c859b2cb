"""A task gives the same result in aenv as in Docker. The cases are in like_docker/."""

import difflib
import re
import subprocess

import pytest
from e2b import BuildException, CommandExitException, Template
from like_docker import api, builds, commands, sources
from like_docker.judge import Judge, base_archive, check_build, outcome, run_commands

pytestmark = pytest.mark.heavy
QUICK = "reported"


def slow_unless_quick(name, *values):
    return pytest.param(*values, id=name, marks=[] if name.startswith(QUICK) else [pytest.mark.slow])


def every_way(cases):
    ways = [(case, way) for case in cases for way in ["cli", "docker", "sdk"][: 2 + case.by_sdk]]
    # Docker's CLI passes secrets only to BuildKit.
    ways = [(case, way) for case, way in ways if way != "docker" or "--secret" not in str(case.flags)]
    return pytest.mark.parametrize(
        ("case", "way"), [slow_unless_quick(f"{case.name}, by {way}", case, way) for case, way in ways]
    )


@pytest.fixture(scope="module")
def judge(target):
    if not (target / "dockerd/complete").exists():
        pytest.skip("apt has no Docker engine with BuildKit")
    with Judge(target) as judge:
        yield judge


@pytest.fixture(scope="module")
def context(server, judge, target, tmp_path_factory):
    work = tmp_path_factory.mktemp("like-docker")
    for name in "tasks", *sources.BASES:
        server.cli("pull", f"docker-archive:{base_archive(target, name, work)}", "--name", name)
    context = sources.make_context(work)
    with sources.serving(context):
        yield context


def run(sandbox, script, **options):
    try:
        result = sandbox.commands.run(script, timeout=0, request_timeout=600, **options)
    except CommandExitException as failure:
        result = failure
    return [result.exit_code, result.stdout, result.stderr]


@pytest.mark.parametrize("kind", [slow_unless_quick(kind, kind) for kind in commands.KINDS])
def test_commands(server, judge, context, kind):
    def outcomes(case):
        sandbox = server.create("tasks") if case.alone else shared
        if not case.terminal:
            return [run(sandbox, script, user=case.user, envs=case.env, cwd="/") for script in case.scripts]
        # E2B's SDK gives a terminal only to an interactive shell.
        start = [
            server.program,
            "--home",
            server.home,
            "exec",
            "--tty",
            f"--user={case.user}",
            sandbox.sandbox_id,
        ]
        quiet = {"stdin": subprocess.DEVNULL, "capture_output": True, "env": {}}
        return [outcome(subprocess.run([*start, "/bin/bash", "-c", it], **quiet)) for it in case.scripts]

    cases, shared = commands.KINDS[kind], server.create("tasks")
    expected = judge.of_commands(cases)
    assert len(expected) == len(cases) and all(first[1] for first, *_ in expected.values()), (
        "each shows something"
    )
    assert_same(expected, {case.name: outcomes(case) for case in cases})


@pytest.mark.parametrize("kind", [slow_unless_quick(kind, kind) for kind in commands.KINDS])
@pytest.mark.long
def test_commands_through_dockers_api(docker, judge, context, kind):
    assert_same(judge.of_commands(commands.KINDS[kind]), run_commands(docker, commands.KINDS[kind]))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in api.QUICK else [pytest.mark.slow]) for name in api.CASES]
)
def test_dockers_api(docker, judge, context, name):
    expected = judge.of_api(name)
    assert len(expected) > 2, "it shows something"
    found = api.observe(docker, name)
    assert found == expected, "\n".join(
        difflib.unified_diff(expected, found, "docker", "aenv", n=4, lineterm="")
    )


def assert_same(expected, found):
    differing = [
        f"{name}:\n docker {it}\n aenv   {found[name]}" for name, it in expected.items() if it != found[name]
    ]
    assert not differing, "\n".join(differing)


def build(server, docker, case, way, context, dockerfile):
    """Returns the error, if it fails."""
    dockerfile.write_text(case.dockerfile)
    if way == "cli":
        result = server.try_cli("build", dockerfile, "--context=.", "--name=case", *case.flags, cwd=context)
        return result.stderr if result.returncode else None
    if way == "docker":
        result = docker.try_cli("build", "--tag=result", "--file", dockerfile, *case.flags, context)
        return result.stderr if result.returncode else None
    try:
        Template.build(Template(file_context_path=context).from_dockerfile(str(dockerfile)), "case")
    except BuildException as error:
        return str(error)


def compare(server, docker, judge, case, way, context, tmp_path):
    expected = judge.of_build(case)
    failure = build(server, docker, case, way, case.context or context, tmp_path / "Dockerfile")
    assert bool(failure) == ("failure" in expected), failure or expected["failure"]
    if failure:
        assert case.check == "true", failure
        return None
    if way == "docker":
        assert check_build(docker, case) == expected["outcome"]
        return expected["outcome"][1]
    # Where a Dockerfile is silent, the SDK names its own user and directory, and harnesses override those.
    says = set(re.findall(r"^(USER|WORKDIR) ", case.instructions, re.MULTILINE))
    config = sources.BASES.get(case.base, {})
    options = {} if "WORKDIR" in says else {"cwd": config.get("WorkingDir", "/")}
    options |= {} if "USER" in says or way == "cli" else {"user": config.get("User", "root")}
    assert run(server.create("case"), case.check, **options) == expected["outcome"]
    return expected["outcome"][1]


@every_way([builds.REPORTED, *builds.INSTRUCTIONS])
def test_dockerfiles(server, docker, judge, context, tmp_path, case, way):
    assert compare(server, docker, judge, case, way, context, tmp_path) != "", "the check shows something"


@every_way(builds.TASK_BUILDS)
def test_tasks(server, docker, judge, context, tmp_path, case, way):
    report = compare(server, docker, judge, case, way, context, tmp_path)
    assert "before: 0" not in report and report.endswith("after: 0\n"), "only its solution passes"
