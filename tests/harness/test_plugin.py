"""The fixtures, as a user's own run of pytest meets them."""

import subprocess
import sys

import pytest
from support import ROOT

USERS_TESTS = """
from pathlib import Path
from bulkheads import Actor, handler

class OrderBook(Actor):
    @handler
    def divide(self, by: int) -> float:
        return 6 / by

def test_real(start_node):
    node = start_node(OrderBook)
    Path("pid").write_text(str(node.pid))
    node.ref("order_book").send("divide", 0)
    node.drain()
    assert not node.dead_letters()

def test_it_was_stopped():
    assert not Path("/proc", Path("pid").read_text()).exists()

def test_fake(harness):
    h = harness(OrderBook)
    h.crash("order_book", in_step="hidden by the failure")
    h.ref("order_book").call("divide", "\\x1b[2J")

def test_unreached(harness):
    harness(OrderBook).crash("order_book", in_step="absent")
"""


def python(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, timeout=100)


@pytest.mark.slow
def test_a_failed_test_shows_crashes_and_dead_letters(tmp_path):
    (tmp_path / "test_user.py").write_text(USERS_TESTS)
    out = python("-m", "pytest", "--color=no", f"--basetemp={tmp_path / 'tmp'}", cwd=tmp_path).stdout
    assert "2 failed, 2 passed, 1 error" in out
    assert "Crash: 'order_book' crashed on 'divide'" in out
    assert "Dead letter: 'divide' to 'order_book', crashed: 0\n    ZeroDivisionError" in out
    assert "Dead letter: 'divide' to 'order_book', invalid_payload: '\\x1b[2J'" in out
    assert "CrashNotReached: 'order_book' was to crash at in_step='absent'" in out
    assert "crash at in_step='hidden" not in out


def test_the_example_in_the_docs(tmp_path):
    page = (ROOT / "docs" / "testing.md").read_text()
    example = page.split("```python")[1].split("```")[0]
    (tmp_path / "example.py").write_text(f"{example}\ntest_a_crash_charges_once()\nprint('passed')")
    assert python("example.py", cwd=tmp_path).stdout == "passed\n"


def test_the_plugin_is_light_and_the_harness_needs_no_pytest(tmp_path):
    code = """
import sys, pytest
before = set(sys.modules)
import bulkheads.testing.plugin
print(*sorted(set(sys.modules) - before))
"""
    assert python("-c", code, cwd=tmp_path).stdout == "bulkheads bulkheads.testing bulkheads.testing.plugin\n"
    code = "import sys; sys.modules['pytest'] = None; from bulkheads.testing import *; Harness().close()"
    done = python("-c", code, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
