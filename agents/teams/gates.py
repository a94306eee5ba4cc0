"""The actor behind a gate. It runs the gate's own commands, and never one that a stage names."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from bulkheads import Actor, Reject, handler

from ..programs import Output, run_program, tail
from ..text import problems
from .messages import Evidence, Verdict

_OUTPUT_CHARS = 2_000
_MAX_FILES = 1_000
_UNITTEST = re.compile(r"^Ran (\d+) tests? in .*\n+OK(?: \((.*)\))?", re.MULTILINE)
_PASSED = re.compile(
    r"^(?:=+ )?(?:\d+ \w+, )*(\d+) passed(?:, [\w ]+)* in [\d.]+s"  # pytest
    r"|^Tests: +(?:\d+ \w+, )*(\d+) passed, \d+ total"  # Jest
    r"|^(?:#|ℹ) pass (\d+)",  # noqa: RUF001
    re.MULTILINE,
)


class Inspection(BaseModel):
    evidence: Any
    command: list[str] | None
    files: list[str] | None
    tests: list[str] | None
    min_tests: int
    cwd: str
    timeout_s: float


class Gatekeeper(Actor):
    @handler
    def check(self, inspection: Inspection) -> Verdict:
        try:
            claimed = Evidence.model_validate(inspection.evidence or {})
        except ValidationError as error:
            return Verdict(approved=False, findings=[f"The evidence is not valid: {problems(error)}"])
        findings = list(_unclaimed(inspection, claimed)) or list(self._findings(inspection, claimed))
        return Verdict(approved=not findings, findings=findings)

    def _findings(self, wanted: Inspection, claimed: Evidence) -> Iterator[str]:
        if wanted.files is not None:
            yield from _missing_files(Path(wanted.cwd), wanted.files, claimed.files)
        if wanted.command and (why := _failure(wanted.command, self._run(wanted.command, wanted))):
            yield why
        if wanted.tests:
            output = self._run(wanted.tests, wanted)
            passed = count_passed(f"{output.stdout}\n{output.stderr}")
            if why := _failure(wanted.tests, output):
                yield why
            elif passed is None:
                yield f"`{' '.join(wanted.tests)}` printed no summary of a known test runner, so none count."
            elif passed < (claimed.tests_passed or 0):
                yield f"The evidence says that {claimed.tests_passed} tests passed, but {passed} did."
            elif passed < wanted.min_tests:
                yield f"{passed} tests passed, and at least {wanted.min_tests} must."

    def _run(self, command: list[str], wanted: Inspection) -> Output:
        try:
            output = run_program(command, cwd=wanted.cwd, timeout_s=wanted.timeout_s)
        except (OSError, ValueError) as error:  # the gate is at fault, so sending the work back is no use
            raise Reject(f"{command[0]} cannot be run: {error}", reason="cannot_run") from None
        self.ctx.record(
            "program", Path(command[0]).name, duration_s=output.duration_s, exit_code=output.exit_code
        )
        return output


def count_passed(text: str) -> int | None:
    """From the last summary of pytest, unittest, Jest, cargo or node's test runner."""
    text = re.sub(r"\x1b\[[\d;]*m", "", text)
    if found := _UNITTEST.findall(text):
        ran, notes = found[-1]
        return int(ran) - sum(map(int, re.findall(r"=(\d+)", notes)))
    if found := re.findall(r"^test result: ok\. (\d+) passed", text, re.MULTILINE):
        return sum(map(int, found))
    return int("".join(found[-1])) if (found := _PASSED.findall(text)) else None


def _unclaimed(wanted: Inspection, claimed: Evidence) -> Iterator[str]:
    lack = "There is no evidence of success"
    if wanted.command and claimed.exit_code != 0:
        yield f"{lack}: evidence.exit_code must be 0, from `{' '.join(wanted.command)}`."
    if wanted.files is not None and not claimed.files:
        yield f"{lack}: evidence.files must list the files that were written."
    if wanted.tests and (claimed.tests_passed or 0) < 1:
        yield f"{lack}: evidence.tests_passed must count those of `{' '.join(wanted.tests)}`."


def _missing_files(folder: Path, required: list[str], claimed: list[str]) -> Iterator[str]:
    if len(claimed) > _MAX_FILES:
        yield f"The evidence lists over {_MAX_FILES:,} files."
        return
    empty: list[str] = []
    for name in dict.fromkeys([*required, *claimed]):
        try:
            path = (folder / name).resolve()
            if name not in required and not path.is_relative_to(folder.resolve()):
                yield f"The file {name!r:.200} is outside the folder of the work."
            elif not path.is_file():
                yield f"The file {name!r:.200} does not exist."
            elif not path.stat().st_size:
                empty.append(name)
        except (OSError, ValueError, RuntimeError):
            yield f"{name!r:.200} is not a file's path."
    # An empty file, such as __init__.py, may be part of the work, but not all of it.
    is_all = set(claimed) <= set(empty)
    yield from (f"The file {name!r:.200} is empty." for name in empty if is_all or name in required)


def _failure(command: list[str], output: Output) -> str | None:
    if not (output.timed_out or output.exit_code):
        return None
    ending = "did not end in time" if output.timed_out else f"exited with {output.exit_code}"
    return f"`{' '.join(command)}` {ending}:\n{tail(output, _OUTPUT_CHARS)}".strip()
