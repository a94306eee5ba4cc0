"""Gates, with real commands and real test runners."""

import sys

import pytest
from support import is_alive, notes
from support.actors.workflows import Echo, failure, flow

from bulkheads import Actor, Child, handler
from bulkheads.agents import Evidence, Gate, JsonProgram, Program, Review, Stage, Work
from bulkheads.agents.workflows.gates import count_passed

PYTHON = [sys.executable, "-I"]
TESTS = """
import unittest

class Tests(unittest.TestCase):
    def test_one(self): print("99 passed")
    def test_two(self): pass
    @unittest.skip("later")
    def test_three(self): pass
"""


@pytest.fixture
def gate(harness, tmp_path):
    """Gives the gate some evidence, and returns why it blocked, or None."""

    def make(**rules):
        run = harness(flow(Stage("claim", Echo), Gate("gate", **{"cwd": tmp_path} | rules))).ref("flow")

        def check(**evidence):
            reply = run.submit("run", {"evidence": evidence or None})
            return failure(reply).removeprefix("stage 'gate' failed ") if reply.exception(60) else None

        return check

    return make


def test_a_claim_without_evidence_is_refused_and_nothing_is_run(gate, tmp_path):
    check = gate(command=["touch", "ran"], files=[], tests=["touch", "ran"])
    assert check().count("There is no evidence of success") == 3
    assert "evidence.exit_code must be 0" in check(exit_code=1, files=["a"], tests_passed=1)
    assert "evidence.tests_passed must count" in check(exit_code=0, files=["a"], tests_passed=-1)
    assert "The evidence is not valid" in check(files="a")
    assert not (tmp_path / "ran").exists()


def test_an_exit_code_is_checked(gate, tmp_path):
    check = gate(command=["ls", "made"])
    assert "`ls made` exited with 2:\nls: " in check(exit_code=0)
    (tmp_path / "made").touch()
    assert check(exit_code=0) is None


def test_files_must_be_there_and_inside_the_folder(gate, tmp_path):
    (work := tmp_path / "work").mkdir()
    for path in (work / "a", tmp_path / "outside"):
        path.write_text("text")
    (work / "empty").touch()
    (work / "link").symlink_to(tmp_path / "outside")
    check = gate(files=[], cwd=work)
    assert check(files=["a", "empty"]) is None
    assert "'b' does not exist" in check(files=["a", "b"])
    assert "'empty' is empty" in check(files=["empty"])
    assert "'empty' is empty" in check(files=["empty", "./empty"])
    assert "not a file's path" in check(files=["a\0"])
    for name in ("../outside", str(tmp_path / "outside"), "link"):
        assert "is outside the folder" in check(files=[name])
    assert "'needed' does not exist" in gate(files=["needed"], cwd=work)(files=["a"])


@pytest.mark.parametrize("runner", ["unittest", "pytest"])
def test_a_real_runner_s_count_is_checked(gate, tmp_path, monkeypatch, runner):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_it.py").write_text(TESTS)
    check = gate(tests=[sys.executable, "-m", runner], min_tests=2)
    assert check(tests_passed=2) is None
    assert "says that 3 tests passed, but 2 did" in check(tests_passed=3)


def test_too_few_tests_and_failing_tests_block(gate):
    assert "1 tests passed, and at least 2 must" in gate(tests=["echo", "1 passed in 0.1s"], min_tests=2)(
        tests_passed=1
    )
    failing = [*PYTHON, "-c", "print('1 failed, 5 passed'); exit(1)"]
    assert "exited with 1:\n1 failed, 5 passed" in gate(tests=failing)(tests_passed=5)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("Test Suites: 1 passed, 1 total\nTests:       4 passed, 4 total", 4),
        ("test result: ok. 3 passed; 0 failed\ntest result: ok. 2 passed; 0 failed", 5),
        ("# tests 7\n# pass 6\n# skipped 1", 6),
        ("Ran 3 tests in 0.001s\n\n\x1b[32mOK\x1b[0m (\x1b[33mskipped=1\x1b[0m)", 2),
        ("no tests ran in 0.01s", None),
        ("all 99 passed, really", None),
        ("=== 2 passed, 1 skipped, 3 warnings in 0.12s ===\nat exit: 99 passed", 2),
        ("12 passed in 61.20s (0:01:01)", 12),
        ("Tests:       1 skipped, 4 passed, 5 total", 4),
    ],
)
def test_summaries_are_read(text, count):
    assert count_passed(text) == count


def test_a_hanging_command_is_killed_with_what_it_started(gate, tmp_path):
    check = gate(command=["sh", "-c", "sleep 600 & echo $! > pid; wait"], timeout_s=0.5)
    assert "did not end in time" in check(exit_code=0)
    assert not any(is_alive(int(pid)) for pid in notes(tmp_path / "pid"))


def test_a_command_that_cannot_run_is_the_gate_s_fault(gate):
    assert gate(command=["no-such-program"], back_to="claim")(exit_code=0).startswith("(cannot_run)")


class Learner(Actor):
    @handler
    def build(self, work: Work[str]) -> dict:
        return {"told": work.findings, "evidence": Evidence(exit_code=0) if work.findings else None}


def test_a_gate_sends_the_work_back_with_what_was_missing(harness):
    h = harness(flow(Stage("build", Learner), Gate("gate", command=["true"], back_to="build")))
    (told,) = h.ref("flow").call("run", "x")["told"]
    assert told == "There is no evidence of success: evidence.exit_code must be 0, from `true`."


def program(cls, script):
    return Child("program", cls, args={"command": [*PYTHON, "-c", script]}, max_attempts=1)


def test_a_program_claims_its_exit_code(harness, tmp_path):
    run = harness(
        flow(Stage("build", program(Program, "pass")), Gate("gate", command=["ls", "made"], cwd=tmp_path))
    )
    assert "`ls made` exited with 2" in failure(run.ref("flow").submit("run", "x"))
    (tmp_path / "made").touch()
    assert run.ref("flow").call("run", "x")["exit_code"] == 0


def test_a_program_that_prints_json_can_give_evidence_and_verdicts(harness, tmp_path):
    (tmp_path / "a").write_text("text")
    build = Stage("build", program(JsonProgram, "print(input())"))
    review = Review("review", program(JsonProgram, """print('{"approved": true}')"""))
    ref = harness(flow(build, Gate("gate", files=[], cwd=tmp_path), review)).ref("flow")
    assert ref.call("run", {"evidence": {"files": ["a"]}}) == {"evidence": {"files": ["a"]}}
    assert "'b' does not exist" in failure(ref.submit("run", '{"evidence": {"files": ["b"]}}'))
    assert "(invalid_output): " in (why := failure(ref.submit("run", "Done!")))
    assert "its stdout is not JSON" in why
