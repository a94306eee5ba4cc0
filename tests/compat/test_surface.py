"""What a release exports keeps working in every later one."""

import difflib
import inspect

import pytest
import surface

import bulkheads


def test_the_surface_is_as_released():
    released, now = surface.SNAPSHOT.read_text().splitlines(), list(surface.lines())
    if now != released:
        changes = "\n".join(difflib.unified_diff(released, now, "released", "now", n=0, lineterm=""))
        pytest.fail(
            f"{changes}\n\nA name, argument, default or flag that goes or changes breaks users' programs. "
            "If that is meant, put the upgrade step in CHANGELOG.md. "
            "Then run `python tests/surface.py` and commit the snapshot.",
            pytrace=False,
        )


def test_the_snapshot_would_notice_a_renamed_argument(monkeypatch):
    before = set(surface.lines())
    monkeypatch.setattr(bulkheads.Node, "pause", lambda self, actor: None)
    assert before ^ set(surface.lines()) == {"bulkheads.Node.pause(name)", "bulkheads.Node.pause(actor)"}


def test_each_command_takes_the_names_of_its_own_options():
    for path, command in surface.commands():
        given = {parameter.name: None for parameter in command.params if parameter.expose_value}
        if not hasattr(command.callback, "__wrapped__"):
            assert inspect.signature(command.callback).bind(**given), path
