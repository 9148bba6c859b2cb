"""The console in use: double clicks, searches, deadlines, and a server that stops answering."""

import contextlib
import json
import os
import re
import secrets
import signal
import sqlite3
from datetime import UTC, datetime

import pytest
from console import HOSTILE, answer, button, card, check_layout, figure, go, listed, row_of, visit
from harness import wait_until
from playwright.sync_api import expect

pytestmark = pytest.mark.vmm_neutral


def minutes_left(server, sandbox_id):
    deadline = datetime.fromisoformat(server.api("GET", f"/sandboxes/{sandbox_id}").json["endAt"])
    return (deadline - datetime.now(UTC)).total_seconds() / 60


def test_a_search_finds_what_people_type_and_back_returns_to_it(server, page, sandbox):
    job, long = f"a{secrets.token_hex(4)}", "swe-bench/django__django-16379/" * 4
    sandbox.create_snapshot(name="decade")
    one = server.create("decade", metadata={"job": job, "attempt": "1", "task": long})
    two = server.create("tools", metadata={"job": job, "attempt": "2", "Größe, b": HOSTILE})
    two.kill()
    visit(page, "Sandboxes")
    for search, found in [
        (f"job={job}, attempt=1", [one]),
        (f"job = {job}", [two, one]),
        (f"JOB={job} attempt = 2", [two]),
        (job, [two, one]),
        (f"reason=killed, job={job}", [two]),
        (f"{job} running", [one]),
        (f"reason=lost, job={job}", []),
        (f"{job} ecad", [one]),
        (f"GRÖßE, b={HOSTILE}", [two]),
        (f"Größe, b={HOSTILE}, state=ended", [two]),
        (one.sandbox_id[:10].upper(), [one]),
        (f"job={job}", [two, one]),
    ]:
        page.get_by_label("Search").fill("nothing-at-all")
        expect(page.get_by_text("None.")).to_be_visible()
        with page.expect_response(lambda it: "limit=50" in it.url and "nothing" not in it.url):
            page.get_by_label("Search").fill(search)
        expect(page.locator(".count")).to_have_text(re.compile(f"^{len(found)} sandbox"))
        expect(listed(page)).to_have_text([it.sandbox_id for it in found])
    expect(page.locator("tbody")).to_contain_text(HOSTILE)
    expect(page.locator("tbody")).to_contain_text(long)
    check_layout(page, "sandboxes")

    page.get_by_label("State").select_option("ended")
    expect(listed(page)).to_have_text([two.sandbox_id])
    listed(page).click()
    expect(card(page, "Outcome")).to_contain_text("Its client ended it")
    page.go_back()
    expect(page.get_by_label("Search")).to_have_value(f"job={job}")
    expect(listed(page)).to_have_text([two.sandbox_id])
    for address in "#/sandboxes/%E0%A4%A", "#/nothing", "#/volumes/x":
        go(page, address)
        expect(page.get_by_text("There is no such page")).to_be_visible()
        visit(page, "Volumes")
    go(page, "#/sandboxes/nothing")
    expect(page.get_by_role("alert")).to_contain_text("not found")
    server.cli("snapshot", "rm", "decade")


def test_a_click_does_one_thing_to_its_own_row_and_sets_no_deadline_unasked(server, page):
    sandbox, neighbour = server.create("tools"), server.create("tools")
    sandbox.set_timeout(20 * 60)
    go(page, "#/sandboxes?state=running,paused")
    row = row_of(page, sandbox.sandbox_id)
    changes = []
    page.on("request", lambda it: it.method != "GET" and changes.append(it.url.removeprefix(server.url)))

    button(row, "Pause").dblclick()
    expect(row.locator(".state")).to_have_text("paused")
    page.mouse.down()
    page.mouse.up()
    button(row, "Resume").click()
    expect(row.locator(".state")).to_have_text("running")
    assert 10 < minutes_left(server, sandbox.sandbox_id) <= 20

    place = button(row, "Fork").bounding_box()
    button(row, "Fork").dblclick()
    page.get_by_role("dialog").get_by_label("Minutes").fill("9")
    # The pointer stays where it was, as for a second click.
    page.keyboard.press("Enter")
    expect(notice := page.get_by_role("status")).to_contain_text("The fork is")
    page.mouse.move(place["x"] + 1, place["y"] + 1)
    expect(page.get_by_text("Newer rows appear")).to_be_visible()
    assert button(row, "Fork").bounding_box() == place
    assert 0 < minutes_left(server, notice.get_by_role("link").inner_text()) <= 9
    assert [it.split("/")[-2:] for it in changes] == [
        [sandbox.sandbox_id, it] for it in ("pause", "resume", "fork")
    ]

    page.mouse.move(0, 0)
    delete = button(row_of(page, neighbour.sandbox_id), "Delete")
    delete.press("Enter")
    button(page.get_by_role("dialog"), "Delete").press("Enter")
    expect(row_of(page, neighbour.sandbox_id)).to_contain_text("killed")
    expect(delete).to_be_focused()

    page.set_viewport_size({"width": 390, "height": 300})
    button(row, "Fork").click()
    sandbox.kill()
    answer(page, "Fork", 1)
    assert page.evaluate("scrollY") > 0
    expect(page.get_by_role("alert")).to_contain_text("killed")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=0.9)


def test_a_shell_outlasts_a_pause_and_keeps_its_sandbox_running(server, page, sandbox):
    go(page, f"#/sandboxes/{sandbox.sandbox_id}")
    button(page, "Set deadline").click()
    answer(page, "Set", 2)
    expect(figure(page, "Time left")).to_have_text(re.compile(r"^\d+ s|^2 min"))
    button(page, "Open a shell").click()
    expect(screen := page.locator(".xterm-rows")).to_contain_text("#")
    wait_until(lambda: minutes_left(server, sandbox.sandbox_id) > 3)
    page.keyboard.type("kept=21; echo set$kept\n")
    expect(screen).to_contain_text("set21")
    top = card(page, "Terminal").evaluate(place := "it => it.getBoundingClientRect().top + scrollY")
    sandbox.commands.run("echo one more row")
    expect(card(page, "Timeline")).to_contain_text("one more row")
    assert card(page, "Terminal").evaluate(place) == top, "a click on a button that moves is lost"

    sandbox.pause()
    expect(card(page, "Terminal").get_by_role("status")).to_contain_text("is paused")
    button(page, "Resume").click()
    expect(card(page, "Terminal").get_by_role("status")).to_be_hidden()
    page.locator(".xterm-screen").click()
    page.keyboard.type("echo $((kept * 2))!\n")
    expect(screen).to_contain_text("42!")

    # A shell that was left during a pause is found again.
    sandbox.pause()
    expect(card(page, "Terminal").get_by_role("status")).to_contain_text("is paused")
    page.reload()
    button(page, "Resume").click()
    button(page, "Open a shell").click()
    expect(page.locator(".screen > div:not(.dimmed) .xterm")).to_be_visible()
    page.keyboard.type("echo $((kept * 3))!\n")
    expect(screen).to_contain_text("63!")
    assert len(sandbox.commands.list()) == 1
    button(page, "Close the shell").click()
    expect(screen).to_be_hidden()
    wait_until(lambda: not sandbox.commands.list())


def test_a_shell_that_is_closed_while_it_starts_does_not_stay(page, sandbox):
    go(page, f"#/sandboxes/{sandbox.sandbox_id}")
    held = []
    page.route(start := "**/process.Process/Start", lambda it: held.append(it))
    with page.expect_request(start):
        button(page, "Open a shell").click()
    button(page, "Close the shell").click()
    expect(page.locator(".screen")).to_be_hidden()
    with page.expect_response("**/process.Process/SendSignal") as killed:
        held.pop().continue_()
    assert killed.value.ok
    wait_until(lambda: not sandbox.commands.list())


def test_a_shell_is_ended_however_it_is_left(page, sandbox):
    def open_shell():
        button(page, "Open a shell").click()
        expect(page.locator(".screen > div:not(.dimmed) .xterm")).to_be_visible()
        assert len(sandbox.commands.list()) == 1

    def expect_no_shell():
        # The page's routes are served only while Playwright waits.
        wait_until(lambda: page.wait_for_timeout(100) or not sandbox.commands.list())

    go(page, f"#/sandboxes/{sandbox.sandbox_id}")
    # The request that kills it is lost.
    open_shell()
    page.route("**/process.Process/SendSignal", lambda it: it.abort(), times=1)
    button(page, "Close the shell").click()
    expect_no_shell()

    # It is closed while its connection is broken.
    open_shell()
    page.route(calls := re.compile(r"/process\.Process/(SendInput|Connect)"), lambda it: it.abort())
    page.keyboard.type("x")
    expect(card(page, "Terminal").get_by_role("status")).to_contain_text("Not connected")
    button(page, "Close the shell").click()
    expect_no_shell()
    page.unroute(calls)

    open_shell()
    page.reload()
    expect_no_shell()

    open_shell()
    button(page, "Sign out").click()
    expect_no_shell()


def test_a_page_says_when_it_is_out_of_date(server, page, sandbox):
    go(page, f"#/sandboxes?search={sandbox.sandbox_id}")
    expect(state := page.locator("tbody .state")).to_have_text("running")
    # The fault is injected in the browser, because no real one strikes this route alone.
    page.route(
        route := "**/aenv/v1/sandboxes?*", lambda it: it.fulfill(status=503, json={"message": "No catalog."})
    )
    expect(page.get_by_role("alert")).to_contain_text("No catalog. This is as of")
    expect(state).to_have_text("unknown")
    page.unroute(route)
    expect(state).to_have_text("running")

    visit(page, "Overview")
    expect(state := card(page, "Nodes").locator(".state").first).to_have_text("ready")
    workers = [worker for node in getattr(server, "nodes", [server]) for worker in node.workers()]
    for worker in workers:
        os.kill(worker, signal.SIGSTOP)
    try:
        expect(page.locator(".banner")).to_contain_text("The server does not answer")
        expect(state).to_have_text("unknown")
    finally:
        for worker in workers:
            os.kill(worker, signal.SIGCONT)
    expect(state).to_have_text("ready")


@pytest.mark.one_node
def test_of_many_sandboxes_only_a_page_is_fetched(server, page, soak):
    count = 100_000 if soak else 11_000
    sandbox = server.create("tools", metadata={"crowd": "all"})
    sandbox.pause()
    with contextlib.closing(sqlite3.connect(server.home / "catalog/catalog.db", timeout=60)) as catalog:
        record, started_at = catalog.execute("SELECT record, started_at FROM sandboxes").fetchone()
        ids = sorted((f"cc{secrets.token_hex(11)}" for _ in range(count)), reverse=True)
        rows = (
            (id, json.dumps(json.loads(record) | {"id": id}, separators=(",", ":")), started_at) for id in ids
        )
        try:
            # Copies of a real record, because a list reads nothing else.
            with catalog:
                catalog.executemany(
                    "INSERT INTO sandboxes (id, record, started_at, is_paused) VALUES (?, ?, ?, TRUE)", rows
                )
            sandbox.kill()
            with page.expect_response(re.compile(r"/aenv/v1/sandboxes\?")) as fetched:
                go(page, "#/sandboxes?state=paused")
            assert len(fetched.value.json()) == 50
            expect(page.locator(".count")).to_have_text(f"{count:,} sandboxes")
            button(page, "Older").click()
            expect(listed(page)).to_have_text(ids[50:100])
            page.get_by_label("Search").fill(ids[-1][:16])
            expect(listed(page)).to_have_text(ids[-1:])
            page.get_by_label("Search").fill("crowd=all")
            expect(page.locator(".count")).to_have_text("At least 10,000 sandboxes")
            go(page, "#/jobs?key=crowd")
            expect(page.locator("tbody tr")).to_contain_text(f"{count:,} paused")
        finally:
            with catalog:
                catalog.execute("DELETE FROM sandboxes WHERE founder IS NULL")
