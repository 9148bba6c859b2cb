"""E2B's published code interpreter SDK, on the template that `aenv template code-interpreter` builds."""

import base64

import pytest
import upstreams
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox
from harness import fork, run

pytestmark = [pytest.mark.slow, pytest.mark.vmm_neutral, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def template(server, world, target, tmp_path_factory):
    with upstreams.python_packages(world, target, tmp_path_factory.mktemp("packages")) as base:
        server.cli("pull", f"oci:{base}", "--name", "base")
        server.cli("template", "code-interpreter")
    server.cli("template", "rm", "base")


@pytest.fixture
def box(template):
    return Sandbox.create(timeout=3600, request_timeout=600, envs={"GREETING": "hello"})


def printed(execution):
    assert not execution.error, execution.error
    return "".join(execution.logs.stdout)


def test_cells_share_state_and_give_output_and_results(box):
    first = box.run_code("x = 6")
    assert (first.results, first.error, first.execution_count) == ([], None, 1)
    code = "import os, sys; print('é\\u2028'); os.system('echo child'); print('oh', file=sys.stderr); x * 7"
    second = box.run_code(code)
    assert (printed(second), "".join(second.logs.stderr)) == ("é\u2028\nchild\n", "oh\n")
    assert (second.text, second.execution_count) == ("42", 2)
    assert box.run_code("import asyncio; await asyncio.sleep(0, 'awaited')").text == "'awaited'"
    assert box.run_code("{'a': [1, None]}").results[0].json == {"a": [1, None]}

    [table] = box.run_code("import pandas; pandas.DataFrame({'n': [1, 2], 'x': [0.5, None]})").results
    assert table.data == {"n": [1, 2], "x": [0.5, None]} and "<table" in table.html

    shown = box.run_code("from IPython.display import Markdown; display(Markdown('*a*')); 1").results
    assert [(result.markdown, result.is_main_result) for result in shown] == [("*a*", False), (None, True)]


def test_a_plot_comes_back_as_a_picture(box):
    [plot] = box.run_code("import matplotlib.pyplot as plt; plt.plot([1, 4, 9]); plt.show()").results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG")
    assert box.run_code("pass").results == [], "and only once"


def test_errors_and_timeouts_keep_the_state_and_a_crash_is_reported(box):
    error = box.run_code("kept = 1\nkept / 0").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "kept / 0" in error.traceback and "\x1b" not in error.traceback
    assert box.run_code("def (").error.name == "SyntaxError"
    assert box.run_code("input()").error.name == "StdinNotImplementedError"
    with pytest.raises(TimeoutException):
        box.run_code("while True: pass", timeout=2)
    assert box.run_code("kept").text == "1"

    error = box.run_code("import os; os._exit(3)").error
    assert error.name == "ContextEnded" and "status 3" in error.value
    assert box.run_code("kept").error.name == "NameError"


def test_contexts_are_apart_and_can_be_restarted_and_removed(box):
    context = box.create_code_context(cwd="/tmp/elsewhere")
    assert box.run_code("import os; own = os.getcwd(); own", context=context).text == "'/tmp/elsewhere'"
    assert box.run_code("own").error.name == "NameError"
    assert [listed.id for listed in box.list_code_contexts()] == ["python", context.id]

    box.restart_code_context(context)
    assert box.run_code("own", context=context).error.name == "NameError"
    box.remove_code_context(context)
    with pytest.raises(NotFoundException):
        box.run_code("1", context=context)
    with pytest.raises(SandboxException, match="choose python or bash"):
        box.create_code_context(language="cobol")


def test_bash_keeps_its_state_too(box):
    def bash(code, **options):
        return box.run_code(code, language="bash", **options)

    assert printed(bash("cd /tmp; kept=1; echo $GREETING $OWN", envs={"OWN": "a b"})) == "hello a b\n"
    with pytest.raises(TimeoutException):
        bash("sleep 600", timeout=2)
    failed = bash("echo $PWD $kept $OWN; echo oh >&2; (exit 4)")
    assert (failed.logs.stdout, failed.logs.stderr) == (["/tmp 1\n"], ["oh\n"])
    assert (failed.error.name, failed.error.value) == ("ExitStatus", "4")


def test_variables_come_from_the_sandbox_and_from_the_cell(box):
    code = "import os; print(os.environ['GREETING'], os.environ.get('OWN'))"
    assert printed(box.run_code(code, envs={"GREETING": "hi", "OWN": "1"})) == "hi 1\n"
    assert printed(box.run_code(code)) == "hello None\n"


def test_forks_keep_the_state_and_draw_their_own_numbers(box):
    box.run_code("import numpy, os, random; kept = 1")
    code = "print(kept, os.environ['E2B_SANDBOX_ID'], random.random(), numpy.random.random())"
    children = fork(box, 2)
    kept, names, *draws = zip(*(printed(child.run_code(code)).split() for child in children), strict=True)
    assert (kept, list(names)) == (("1", "1"), [child.sandbox_id for child in children])
    assert all(one != other for one, other in draws)


def test_commands_share_the_kernels_python_and_files(box):
    box.files.write("mine.py", "answer = 42")
    assert box.run_code("import mine; mine.answer").text == "42"
    assert printed(box.run_code("import sys; print(sys.prefix)")) == "/opt/venv\n"
    assert run(box, "command -v pip") == "/opt/venv/bin/pip"
