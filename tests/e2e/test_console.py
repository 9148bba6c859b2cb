"""The web console, in a real browser. SCREENSHOTS may name a directory for pictures of it."""

import contextlib
import json
import os
import re
import secrets
import shutil
import signal
import sqlite3
from pathlib import Path

import pytest
from e2b import Template
from harness import fork, run, start, wait_until
from playwright.sync_api import expect, sync_playwright
from projects import project

pytestmark = pytest.mark.vmm_neutral

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>&amp;'\""
expect.set_options(timeout=120_000)


@pytest.fixture
def browser():
    """For one test only, because Playwright keeps an event loop running in this thread."""
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        yield browser


@pytest.fixture
def page(server, browser):
    """Signed in. The test fails if a script does, a policy is broken, or anything comes from elsewhere."""

    def ask(dialog):
        dialog.accept() if dialog.type == "confirm" else (faults.append(dialog.message), dialog.dismiss())

    page, faults = browser.new_context(viewport={"width": 1200, "height": 860}).new_page(), []
    page.set_default_timeout(120_000)
    page.on("dialog", ask)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
    page.goto(server.url)
    sign_in(page, server.key)
    yield page
    assert faults == []


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Sign in").click()


def visit(page, view):
    page.get_by_role("navigation").get_by_role("link", name=view).click()


def row_of(page, id):
    return page.get_by_role("row").filter(has_text=id)


def photograph(page, name):
    for scheme in ("dark", "light") if "SCREENSHOTS" in os.environ else ():
        page.emulate_media(color_scheme=scheme)
        page.screenshot(path=Path(os.environ["SCREENSHOTS"], f"{name}-{scheme}.png"), full_page=True)


def test_sandboxes_are_found_paused_resumed_forked_and_deleted(server, page):
    sandbox, other = (
        server.create("tools", metadata={HOSTILE.replace("=", ""): HOSTILE}),
        server.create("tools"),
    )
    visit(page, "Sandboxes")
    expect(row_of(page, other.sandbox_id)).to_contain_text("running")
    photograph(page, "sandboxes")
    for search in f"{HOSTILE.replace('=', '')}={HOSTILE}", sandbox.sandbox_id[:10].upper():
        page.get_by_label("Search").fill("nothing-at-all")
        expect(page.get_by_text("None.")).to_be_visible()
        page.get_by_label("Search").fill(search)
        expect(row := page.locator("tbody tr")).to_have_count(1)
        expect(row).to_contain_text(HOSTILE)

    for action, state in ("Pause", "paused"), ("Resume", "running"):
        row.get_by_role("button", name=action).click()
        expect(row).to_contain_text(state)
        assert server.describe(sandbox)["state"] == state
    row.get_by_role("button", name="Fork").click()
    wait_until(lambda: page.wait_for_timeout(1) or len(server.api("GET", "/v2/sandboxes").json) == 3)
    row.get_by_role("button", name="Delete").click()
    expect(page.get_by_text("None.")).to_be_visible()
    assert server.ending(sandbox)["reason"] == "killed"
    page.get_by_label("State").select_option("ended")
    expect(row).to_contain_text("killed")


def test_a_templates_name_that_looks_like_an_id_is_found_too(server, page, sandbox):
    sandbox.create_snapshot(name="decade")
    own = server.create("decade")
    visit(page, "Sandboxes")
    page.get_by_label("Search").fill("decade")
    expect(page.locator("tbody a")).to_have_text([own.sandbox_id])
    server.cli("snapshot", "rm", "decade")


def test_a_sandbox_has_a_terminal_and_a_picture_of_its_lineage(server, page, sandbox):
    first = sandbox.create_snapshot(name=HOSTILE)
    sandbox.create_snapshot()
    server.client.rollback(sandbox, first)
    sandbox.create_snapshot()
    (child,) = fork(sandbox)
    run(sandbox, f"true {json.dumps(HOSTILE)}")
    visit(page, "Sandboxes")
    page.get_by_role("link", name=sandbox.sandbox_id).click()
    expect(page.locator(".lineage a")).to_have_count(6)
    expect(page.locator(".lineage")).to_contain_text(HOSTILE)
    expect(page.locator("pre").last).to_contain_text("<script>alert(2)</script>")

    page.get_by_role("button", name="Open a shell").click()
    expect(screen := page.locator(".xterm-rows")).to_contain_text("#")
    page.keyboard.type("echo $((6 * 7))é > /typed; cat /typed; echo '<b>text</b>' $(stty size)\n")
    expect(screen).to_contain_text(re.compile(r"42é\s*<b>text</b> \d\d \d{3}"))
    assert sandbox.files.read("/typed") == "42é\n"
    photograph(page, "sandbox")

    page.locator(".lineage a").filter(has_text=child.sandbox_id[:8]).click()
    expect(page.get_by_role("heading", level=1)).to_contain_text(child.sandbox_id)
    wait_until(lambda: not sandbox.commands.list())
    server.cli("snapshot", "rm", first.snapshot_id)


@pytest.mark.one_node
def test_the_overview_follows_the_node_and_templates_show_their_builds(server, page):
    expect(page.get_by_text("This node")).to_be_visible()
    for count in 1, 2, 3:
        server.create("tools").create_snapshot()
        expect(page.locator("section").filter(has_text="Mean latency")).to_contain_text(
            re.compile(r"create \d+ ms")
        )
        expect(page.get_by_text(f"promised {count} GiB")).to_be_visible()
    expect(page.locator("section").filter(has_text="Nodes")).to_contain_text("ready")
    expect(page.get_by_text("Not yet in the store")).to_be_visible()
    photograph(page, "overview")
    os.kill(volume_server := server.processes()["volume-server"], signal.SIGSTOP)
    try:
        expect(page.get_by_text("The volume server does not answer")).to_be_visible()
    finally:
        os.kill(volume_server, signal.SIGCONT)

    recipe = Template().from_template("tools").set_user("root").run_cmd(f"cat <<'END'\n{HOSTILE}\nEND")
    Template.build(recipe, "shown")
    with pytest.raises(Exception, match="exit status 9"):
        Template.build(recipe.run_cmd("echo last words; exit 9"), "broken")
    visit(page, "Templates")
    row_of(page, "shown").get_by_role("link").click()
    expect(page.locator("pre")).to_contain_text(HOSTILE)
    photograph(page, "template")
    visit(page, "Templates")
    page.get_by_label("Search").fill("broken")
    page.keyboard.press("Enter")
    expect(page.locator("pre")).to_contain_text("last words")


def test_a_key_opens_only_its_own_and_a_revoked_one_nothing(server, page, sandbox, tools):
    page.get_by_role("button", name="Sign out").click()
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("missing or wrong")
    with project(server, tools) as red:
        own = red.create()
        sign_in(page, red.key)
        expect(page.get_by_text("need the server's own key")).to_be_visible()
        visit(page, "Sandboxes")
        expect(page.locator("tbody tr")).to_have_text([re.compile(own.sandbox_id)])
    expect(page.get_by_label("API key")).to_be_visible()


@pytest.mark.one_node
def test_a_sandboxs_own_pages_get_none_of_the_consoles_authority(server, page, sandbox):
    start(sandbox, "probe serve 0.0.0.0:8000")[0].disconnect()
    attempt = """async ([api, id]) => {
        const read = (get) => { try { return get() } catch { return null } };
        const kill = { method: "DELETE", credentials: "include" };
        const blind = { method: "POST", mode: "no-cors", credentials: "include" };
        await fetch(`${api}/sandboxes/${id}/pause`, blind).catch(() => {});
        await fetch(`${api}/sandboxes/${id}`, kill).catch(() => {});
        return [read(() => sessionStorage.getItem("key")), read(() => opener.sessionStorage.getItem("key"))];
    }"""
    # A window that the console's has opened would inherit its storage, if it had its origin.
    with page.context.expect_page() as opened:
        page.evaluate("url => void open(url)", url := f"http://{sandbox.get_host(8000)}/console/")
    opened.value.wait_for_url(url)
    assert "API key" not in opened.value.content()
    assert opened.value.evaluate(attempt, [server.url, sandbox.sandbox_id]) == [None, None]

    # A signed URL has the console's address, so what it gives must not become a page of that origin.
    sandbox.files.write("/page.html", "<script>alert(sessionStorage.key)</script>")
    with page.expect_download(), page.expect_response(re.compile("/files")) as served:
        page.evaluate("url => void location.assign(url)", sandbox.download_url("/page.html"))
    assert served.value.headers["content-security-policy"] == "sandbox"
    assert server.describe(sandbox)["state"] == "running"
    assert page.context.cookies(server.url) == []


@pytest.mark.one_node
def test_of_ten_thousand_sandboxes_only_a_page_is_fetched(server, page, sandbox):
    sandbox.pause()
    with contextlib.closing(sqlite3.connect(server.home / "catalog/catalog.db", timeout=60)) as catalog:
        record, started_at = catalog.execute("SELECT record, started_at FROM sandboxes").fetchone()
        ids = sorted((f"cc{secrets.token_hex(11)}" for _ in range(10_000)), reverse=True)
        rows = ((id, json.dumps(json.loads(record) | {"id": id}), started_at) for id in ids)
        try:
            # Copies of a real record, because a list reads nothing else.
            with catalog:
                catalog.executemany(
                    "INSERT INTO sandboxes (id, record, started_at, is_paused) VALUES (?, ?, ?, TRUE)", rows
                )
            sandbox.kill()
            with page.expect_response(re.compile("/aenv/v1/sandboxes")) as listed:
                visit(page, "Sandboxes")
            assert len(listed.value.json()) == 50
            page.get_by_role("button", name="Older").click()
            expect(page.locator("tbody a")).to_have_text(ids[50:100])
            page.get_by_label("Search").fill(ids[-1][:16])
            expect(page.locator("tbody a")).to_have_text(ids[-1:])
        finally:
            with catalog:
                catalog.execute("DELETE FROM sandboxes WHERE founder IS NULL")
