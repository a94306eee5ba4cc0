"""One-way throughput while an operator watches: the dashboard in a real browser, and metrics scraped."""

from __future__ import annotations

import contextlib
import functools
import json
import shutil
import socket
import statistics
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from on_bulkheads import chain, send_all, tree
from playwright.sync_api import sync_playwright
from work import Figures, Setup, expect, rate

from bulkheads import start

_PAIRS = 6
_SCRAPE_S = 1.0
_QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync".split()


@contextlib.contextmanager
def _command(state_dir: Path, *words: str) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "bulkheads.cli", *words, "--state-dir", str(state_dir)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def _scraping(port: int) -> Iterator[None]:
    opener, done, seen = urllib.request.build_opener(urllib.request.ProxyHandler({})), threading.Event(), []

    def scrape() -> None:
        while not (seen and done.wait(_SCRAPE_S)):
            seen.append(
                b"bulkheads_up 1" in opener.open(f"http://127.0.0.1:{port}/metrics", timeout=30).read()
            )

    thread = threading.Thread(target=scrape)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    expect("scrapes that saw the node", bool(seen) and all(seen), True)


def watched(setup: Setup) -> Figures:
    """With and without take turns on one node. Without Chromium there are no figures."""
    if (chromium := shutil.which("chromium")) is None:
        return {}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    state_dir, rates = setup.scratch / "state", {"rate": [], "unwatched_rate": []}
    with (
        start(tree(chain(1)), state_dir=state_dir) as node,
        _command(state_dir, "metrics", "--port", str(port)),
        _command(state_dir, "dashboard", "--json") as dashboard,
        sync_playwright() as playwright,
    ):
        assert dashboard.stdout
        url = json.loads(dashboard.stdout.readline())["url"]
        page = playwright.chromium.launch(executable_path=chromium, args=_QUIET).new_page()
        measure = functools.partial(rate, functools.partial(send_all, node.ref("actor-0")), setup.seconds * 4)
        for _ in range(1 if setup.quick else _PAIRS):
            page.goto(url)
            page.get_by_text("actor-0").first.wait_for()
            page.wait_for_timeout(1000)  # loading the page is not watching it
            with _scraping(port):
                rates["rate"].append(measure())
            page.goto("about:blank")
            page.wait_for_timeout(1000)
            rates["unwatched_rate"].append(measure())
    return {key: statistics.median(found) for key, found in rates.items()}
