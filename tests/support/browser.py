"""Headless Chromium, which can reach nothing but loopback."""

import contextlib
import os
import shutil
import warnings

import pytest
from playwright.sync_api import expect, sync_playwright

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-first-run",
    "--no-proxy-server",
]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which(os.environ.get("BULKHEADS_CHROMIUM", "chromium"))):
        why = "Browser tests need `chromium` on PATH, or its path in BULKHEADS_CHROMIUM."
        if os.environ.get("BULKHEADS_REQUIRE_BROWSER"):
            pytest.fail(why)
        warnings.warn(f"Skipped. {why}", stacklevel=1)  # pytest prints warnings, but not reasons for skips
        pytest.skip(why)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@contextlib.contextmanager
def visit(browser, web, tolerated=(), width=1400):
    """A page that must ask no other origin, put its token in no request's URL, and log no error."""
    urls, errors = [], []
    with browser.new_context(viewport={"width": width, "height": 900}) as context:
        page = context.new_page()
        page.on("request", lambda request: urls.append(request.url.partition("#")[0]))
        page.on("console", lambda entry: entry.type in ("error", "warning") and errors.append(entry.text))
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.goto(web.url)
        yield page
    assert urls and [url for url in urls if not url.startswith(f"{web.origin}/") or web.token in url] == []
    assert [error for error in errors if not any(text in error for text in tolerated)] == []


def row(page, name):
    return page.locator("tr.row", has=page.get_by_role("link", name=name, exact=True))


def open_view(page, title):
    page.get_by_role("navigation").get_by_role("link", name=title).click()
