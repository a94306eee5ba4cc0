"""The actor behind a gate. It runs the gate's own commands, and never one that a stage names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from bulkheads import Actor, Child, Reject, handler

from ...protocols.spec_codec import decode_child
from ...runtime.sandbox import command as sandboxed
from ...runtime.system.statedir import workspace_of
from ..programs import MAX_OUTPUT_BYTES, Output, run_to_end, tail
from ..text import problems
from .messages import Evidence, Verdict

_OUTPUT_CHARS = 2_000
_MAX_FILES = 1_000
_NOT_THE_WORK = ("tmp", "tasks")
"""What a sandbox and an agent keep in a workspace for themselves."""
_UNITTEST = re.compile(r"^Ran (\d+) tests? in .*\n+OK(?: \((.*)\))?", re.MULTILINE)
_PASSED = re.compile(
    r"^(?:=+ )?(?:\d+ \w+, )*(\d+) passed(?:, [\w ]+)* in [\d.]+s"  # pytest
    r"|^Tests: +(?:\d+ \w+, )*(\d+) passed, \d+ total"  # Jest
    r"|^(?:#|ℹ) pass (\d+)",  # noqa: RUF001
    re.MULTILINE,
)


class Author(BaseModel):
    """A stage that ran before the gate."""

    address: str
    spec: bytes | None
    """Encoded, unless it is a listed child."""
    is_checked: bool
    """The gate checks its result, or sends the work back to it."""


class Inspection(BaseModel):
    evidence: Any
    command: list[str] | None
    files: list[str] | None
    tests: list[str] | None
    min_tests: int
    cwd: str
    timeout_s: float
    has_cwd: bool = True
    authors: list[Author] = []
    """The one whose result it is comes first."""


class GateRunner(Actor):
    @handler
    def check(self, inspection: Inspection) -> Verdict:
        try:
            claimed = Evidence.model_validate(inspection.evidence or {})
        except ValidationError as error:
            return Verdict(approved=False, findings=[f"The evidence is not valid: {problems(error)}"])
        if not inspection.has_cwd:
            workspaces = (self._workspace(author) for author in inspection.authors if author.is_checked)
            inspection.cwd = str(next(filter(_holds_work, workspaces), inspection.cwd))
        findings = list(_unclaimed(inspection, claimed)) or list(self._findings(inspection, claimed))
        return Verdict(approved=not findings, findings=findings)

    def _workspace(self, author: Author) -> Path:
        return workspace_of(self.ctx._state_dir, author.address)

    def _sandboxed_author(self, wanted: Inspection) -> tuple[Child, Path] | None:
        """The first whose result this is, or who may have written what the gate is to run."""
        folder = Path(wanted.cwd).resolve()
        for place, author in enumerate(wanted.authors):
            child = decode_child(author.spec) if author.spec else self.ctx._spec_of(author.address)
            if not (child and child.sandbox):
                continue
            workspace = self._workspace(author)
            paths = [Path(path).resolve() for path in sandboxed.rules_of(child).write]
            is_writer = folder == workspace.resolve() or any(
                folder.is_relative_to(path) or path.is_relative_to(folder) for path in paths
            )
            if is_writer or (place == 0 and author.is_checked):
                return child, workspace
        return None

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
        words, env = command, None
        if author := self._sandboxed_author(wanted):
            state_dir = Path(os.fsdecode(self.ctx._state_dir))
            words, env = sandboxed.confined(command, author[0], state_dir, author[1])
        try:
            output = run_to_end(words, b"", wanted.cwd, wanted.timeout_s, MAX_OUTPUT_BYTES, env=env)
            if author and output.stderr.startswith(sandboxed.REFUSAL):
                raise ValueError(output.stderr.removeprefix(sandboxed.REFUSAL).strip())
        except (OSError, ValueError) as error:  # the gate is at fault, so sending the work back is no use
            raise Reject(f"{command[0]} cannot be run: {error}", reason="cannot_run") from None
        self.ctx.record(
            "program", Path(command[0]).name, duration_s=output.duration_s, exit_code=output.exit_code
        )
        return output


def _holds_work(workspace: Path) -> bool:
    return any(
        not entry.name.startswith(".") and entry.name not in _NOT_THE_WORK for entry in workspace.glob("*")
    )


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
