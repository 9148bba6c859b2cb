"""Driving the web console in a real browser. SCREENSHOTS may name a directory for pictures of it."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>&amp;'\""
WIDE, NARROW = {"width": 1280, "height": 800}, {"width": 390, "height": 800}
expect.set_options(timeout=120_000)


@contextlib.contextmanager
def signed_in(server):
    """Fails if a script does, a policy is broken, or anything comes from elsewhere."""
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    # For one test only, because Playwright keeps an event loop running in this thread.
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        page, faults = browser.new_context(viewport=WIDE).new_page(), []
        page.set_default_timeout(120_000)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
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


def go(page, address):
    page.evaluate("address => void (location.hash = address)", address)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def figure(within, name):
    return within.locator(f"dt:text-is('{name}') + dd")


def row_of(page, text):
    return page.get_by_role("row").filter(has_text=text)


def listed(page):
    """The IDs in a list."""
    return page.locator("tbody td:first-child code")


def answer(page, verb, minutes=None):
    dialog = page.get_by_role("dialog")
    if minutes is not None:
        dialog.get_by_label("Minutes").fill(str(minutes))
    button(dialog, verb).click()


def check_layout(page, name):
    """On a wide and on a narrow screen, nothing is cut off, and no button needs scrolling sideways."""
    cut_off = """() => [...document.querySelectorAll("html, section, td, dd")]
        .filter((it) => it.scrollWidth > it.clientWidth + 1).map((it) => it.outerHTML.slice(0, 200))"""
    for width, viewport in ("narrow", NARROW), ("wide", WIDE):
        page.set_viewport_size(viewport)
        page.evaluate("() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        for scheme in ("dark", "light") if "SCREENSHOTS" in os.environ else ():
            page.emulate_media(color_scheme=scheme)
            page.screenshot(
                path=Path(os.environ["SCREENSHOTS"], f"{name}-{width}-{scheme}.png"), full_page=True
            )
        assert page.evaluate(cut_off) == [], width
