"""Run a command under an actor's sandbox, from a process that has none."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from pathlib import Path

from ...protocols.specs import Child, Sandbox
from ..system import launch
from . import CannotConfine, confine, environment, seal_sockets

REFUSAL = "bulkheads: the sandbox cannot run it: "
"""Begins the stderr of a command that was never started."""


def rules_of(child: Child) -> Sandbox:
    """With absolute paths. A relative one starts from the child's working directory."""
    assert child.sandbox

    def absolute(paths: list[str | os.PathLike[str]]) -> list[str]:
        return [os.path.abspath(Path(child.cwd or ".", path)) for path in paths]

    rules = child.sandbox
    return dataclasses.replace(rules, read=absolute(list(rules.read)), write=absolute(list(rules.write)))


def confined(
    command: list[str], child: Child, state_dir: Path, workspace: Path
) -> tuple[list[str], dict[str, str]]:
    """The command to run in its place, and the environment to run that with."""
    rules = rules_of(child)
    search = [os.path.abspath(entry) for entry in sys.path if entry]
    order = json.dumps([dataclasses.asdict(rules), str(state_dir), str(workspace), search, command])
    variables = environment(rules, os.environ) | dict(child.env)
    return launch.python_command("bulkheads sandbox", _run, order), variables


def _run(order: str) -> None:
    fields, state_dir, workspace, search, command = json.loads(order)
    rules = Sandbox(**fields)
    sys.path += search  # the code there is readable to the actor
    try:
        confine(rules, Path(state_dir), Path(workspace), [])
        seal_sockets(rules)
        os.execvp(command[0], command)
    except (CannotConfine, OSError, ValueError) as error:
        sys.exit(f"{REFUSAL}{error}")
