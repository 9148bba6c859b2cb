"""Each page of the web console, and who may see what."""

import os
import re
import secrets
import signal

import pytest
import stacks
from console import HOSTILE, answer, button, card, check_layout, figure, go, listed, row_of, sign_in, visit
from e2b import Template
from harness import fork, run, start, stopped, wait_until
from playwright.sync_api import expect
from projects import project

pytestmark = pytest.mark.vmm_neutral


def lose(server, sandbox):
    os.kill(server.processes()[sandbox.sandbox_id], signal.SIGKILL)
    wait_until(
        lambda: server.api("GET", f"/aenv/v1/sandboxes/{sandbox.sandbox_id}").json.get("reason") == "lost"
    )


def test_a_job_leads_to_its_failed_rollout_which_tells_its_story_after_its_end(server, page):
    job = f"{secrets.token_hex(4)}/{HOSTILE}"
    failed, killed, running = (server.create("tools", metadata={"job": job, "attempt": it}) for it in "123")
    run(failed, "echo fixed > /solution")
    failed.files.write("/hostile", HOSTILE)
    run(failed, "cat /hostile")
    with pytest.raises(Exception, match="code 3"):
        run(failed, "echo 2 tests have failed; exit 3")
    failed.create_snapshot()
    lose(server, failed)
    killed.kill()

    visit(page, "Jobs")
    expect(row_of(page, job)).to_contain_text(re.compile("1 running.*1 killed.*1 lost"))
    check_layout(page, "jobs")
    page.get_by_role("link", name=job).click()
    expect(listed(card(page, "Failed"))).to_have_text([failed.sandbox_id])
    expect(listed(card(page, "Slowest"))).to_have_count(3)
    expect(figure(card(page, "Cost"), "Running time")).to_have_text(re.compile(r"[1-9]"))
    looks = "it => [getComputedStyle(it).backgroundColor, getComputedStyle(it, '::before').content]"
    lost, ordinary = (card(page, "Sandboxes").locator(it).evaluate(looks) for it in (".lost", ".killed"))
    assert lost[0] != ordinary[0] and lost[1] != ordinary[1]
    check_layout(page, "job")
    for verb, state in ("Pause all", "paused"), ("Resume all", "running"), ("Delete all", "ended"):
        button(page, verb).click()
        answer(page, verb)
        expect(page.get_by_role("status")).to_contain_text("changed 1 sandbox.")
        assert server.api("GET", f"/aenv/v1/sandboxes/{running.sandbox_id}").json["state"] == state
        if state == "running":
            check_rollout(page, failed)
            page.go_back()


def check_rollout(page, failed):
    listed(card(page, "Failed")).click()
    expect(card(page, "Outcome")).to_contain_text("The platform failed it")
    timeline = card(page, "Timeline")
    expect(timeline.locator("summary code")).to_contain_text(["/solution", "cat /hostile", "exit 3"])
    expect(timeline.locator("pre:visible")).to_have_text(["2 tests have failed\n"])
    timeline.get_by_text("cat /hostile").click()
    expect(timeline.locator("pre:visible").first).to_have_text(HOSTILE)
    expect(figure(card(page, "Usage"), "CPU time")).to_be_visible()
    expect(page.locator(".lineage .lost")).to_contain_text(failed.sandbox_id[:8])
    button(page, "Compare the snapshot").click()
    button(
        solution := page.get_by_role("listitem").filter(has=page.locator("code:text-is('/solution')")),
        "Show patch",
    ).click()
    expect(solution.locator("pre")).to_contain_text("+fixed")
    check_layout(page, "rollout")


def test_a_sandbox_has_a_terminal_and_a_picture_of_its_lineage(server, page, sandbox):
    first = sandbox.create_snapshot(name=HOSTILE)
    sandbox.create_snapshot()
    server.client.rollback(sandbox, first)
    sandbox.create_snapshot()
    (child,) = fork(sandbox)
    visit(page, "Sandboxes")
    page.get_by_role("link", name=sandbox.sandbox_id).click()
    expect(page.locator(".lineage a")).to_have_count(6)
    expect(page.locator(".lineage")).to_contain_text(HOSTILE)

    button(page, "Open a shell").click()
    expect(screen := page.locator(".xterm-rows")).to_contain_text("#")
    page.keyboard.type("echo $((6 * 7))é > /typed; cat /typed; echo '<b>text</b>' $(stty size)\n")
    expect(screen).to_contain_text(re.compile(r"42é\s*<b>text</b> \d\d \d{3}"))
    button(page, "Take a snapshot and compare").click()
    expect(card(page, "Changed files")).to_contain_text("/typed")
    # Out of view, xterm.js takes a new width only when the browser is idle, which a busy one never is.
    page.evaluate("() => { requestIdleCallback = () => 0; scrollTo(0, document.body.scrollHeight) }")
    check_layout(page, "sandbox")

    page.locator(".lineage a").filter(has_text=child.sandbox_id[:8]).click()
    expect(page.get_by_role("heading", level=1)).to_contain_text(child.sandbox_id)
    wait_until(lambda: not sandbox.commands.list())
    server.cli("snapshot", "rm", first.snapshot_id)


def test_builds_are_listed_with_their_logs_and_a_failed_rebuild_shows(server, page):
    recipe = Template().from_template("tools").set_user("root").run_cmd(f"cat <<'END'\n{HOSTILE}\nEND")
    Template.build(recipe, "shown-twice")
    visit(page, "Templates")
    page.get_by_label("Search").fill("OWN-TW")
    expect(page.locator("tbody tr")).to_have_text([re.compile("shown-twice.*ready")])
    with pytest.raises(Exception, match="exit status 9"):
        Template.build(recipe.run_cmd("echo last words; exit 9"), "shown-twice")
    Template.build(Template().from_template("tools"), "shown-twice:other")
    expect(page.locator("tbody .state")).to_have_text(["ready", "rebuild: error"])
    check_layout(page, "templates")
    listed(page).last.click()
    expect(page.locator("pre")).to_contain_text(HOSTILE)
    expect(page.get_by_text("A later build has failed")).to_contain_text("exit status 9")
    check_layout(page, "template")

    visit(page, "Builds")
    page.get_by_label("Search").fill("shown-tw")
    expect(page.locator("tbody .state")).to_have_text(["ready", "error", "ready"])
    check_layout(page, "builds")
    listed(page).nth(1).click()
    expect(page.locator("pre")).to_contain_text("last words")
    check_layout(page, "build")
    server.cli("template", "delete", "shown-twice")


def test_containers_services_volumes_and_secrets_are_listed(server, page, docker, tmp_path):
    docker.cli("run", "--detach", "--name", "sleeper", "tools", "sleep", "9999")
    visit(page, "Containers")
    expect(row_of(page, "sleeper")).to_contain_text(re.compile("tools.*running"))
    check_layout(page, "containers")
    row_of(page, "sleeper").get_by_role("link").click()
    expect(card(page, "Services")).to_contain_text("sleeper")
    expect(figure(page, "Time left")).to_have_text("no limit")

    services = (
        "services: {main: {image: tools, command: sleep 9999}, side: {image: tools, command: sleep 9999}}"
    )
    stack = stacks.start(server, tmp_path, services)
    go(page, f"#/sandboxes/{stack.sandbox_id}")
    expect(rows := card(page, "Services").locator("tbody tr")).to_have_text(["mainrunning", "siderunning"])
    stack.kill()
    expect(rows).to_have_text(["mainended", "sideended"])

    volume = server.api("POST", "/volumes", {"name": "shown"}).json["volumeID"]
    server.api("POST", "/secrets", {"name": "shown", "value": "sesame-value"})
    for view in "Volumes", "Secrets":
        visit(page, view)
        expect(row_of(page, "shown")).to_contain_text(volume if view == "Volumes" else re.compile(r"^shown1"))
        check_layout(page, view.lower())
    assert "sesame-value" not in page.content()
    server.api("DELETE", f"/volumes/{volume}")
    server.cli("secret", "delete", "shown")


def test_a_key_opens_only_its_own_overview_and_a_revoked_one_nothing(server, page, sandbox, tools):
    button(page, "Sign out").click()
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("missing or wrong")
    check_layout(page, "sign-in")
    with project(server, tools) as red:
        red.limit("--running", "7")
        own = red.create()
        sign_in(page, red.key)
        expect(page.get_by_role("heading", level=1)).to_have_text(f"Project {red.name}")
        expect(figure(page, "Running sandboxes")).to_have_text("1 of 7")
        expect(figure(page, "Created")).to_have_text("1")
        check_layout(page, "project")
        visit(page, "Sandboxes")
        expect(listed(page)).to_have_text([own.sandbox_id])
    expect(page.get_by_label("API key")).to_be_visible()


@pytest.mark.one_node
def test_the_overview_shows_what_happened_before_it_was_opened(server, page, sandbox):
    visit(page, "Volumes")
    lose(server, sandbox)
    visit(page, "Overview")
    expect(card(page, "Nodes")).to_contain_text("ready")
    expect(card(page, "Mean latency").locator("canvas")).to_be_visible()
    expect(lost := card(page, "Totals").locator(".lost")).to_be_visible()
    expect(page.get_by_text("Not yet in the store")).to_be_visible()
    check_layout(page, "overview")
    with stopped(server.processes()["volume-server"]):
        expect(card(page, "Cache and store")).to_contain_text("storage daemon does not answer")
    lost.click()
    expect(listed(page).first).to_have_text(sandbox.sandbox_id)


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
