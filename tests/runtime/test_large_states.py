"""A large state is checked only where it has changed, and no less for that."""

from dataclasses import dataclass
from typing import Any

import pytest
from pydantic import BaseModel, Field, field_validator, model_validator

from bulkheads import Actor, CallFailed, Child, handler

checked = []


class Line(BaseModel):
    number: int = Field(ge=0)
    tags: list[str] = []

    @field_validator("number")
    @classmethod
    def note(cls, number):
        checked.append(number)
        return number


@dataclass
class Mark:
    number: int


class Ledger(BaseModel):
    lines: list[Line] = []
    marks: dict[str, Mark] = {}
    loose: list[Any] = []

    @model_validator(mode="after")
    def has_no_twins(self):
        assert len({line.number for line in self.lines}) == len(self.lines), "two lines have one number"
        return self


class Clerk(Actor):
    state: Ledger

    @handler
    def fill(self) -> None:
        self.state.lines += [Line(number=n) for n in range(1000)]
        self.state.marks |= {str(n): Mark(n) for n in range(100)}

    @handler
    def run(self, code: str) -> None:
        checked.clear()
        exec(code, globals() | {"state": self.state})

    @handler
    def show(self, code: str) -> Any:
        return eval(code, globals() | {"state": self.state})


@pytest.fixture
def node(run):
    node = run(Child("clerk", Clerk))
    node.ref("clerk").call("fill")
    return node


def test_only_the_records_that_changed_are_checked(node):
    clerk = node.ref("clerk")
    for number in (7, 500, 7):
        clerk.call("run", f"state.lines[{number}].tags.append('seen')")
        assert clerk.call("show", "checked") == [number]
    node.restart("clerk")
    assert clerk.call("show", "[state.lines[n].tags for n in (7, 8, 500)]") == [
        ["seen", "seen"],
        [],
        ["seen"],
    ]


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("state.lines[3].number = -1", r"lines\[3\]\.number"),
        ("state.lines[3].tags.append(None)", r"lines\[3\]\.tags"),
        ("state.marks['3'].number = 'three'", "number"),
        ("state.lines.append(state.lines[0])", "two lines have one number"),
    ],
)
def test_a_change_that_does_not_fit_is_refused_each_time_and_undone(node, code, complaint):
    clerk = node.ref("clerk")
    before = clerk.call("show", "repr(state)")
    for _ in range(2):
        with pytest.raises(CallFailed, match=complaint) as failed:
            clerk.call("run", code)
        assert failed.value.reason == "invalid_state"
    assert clerk.call("show", "repr(state)") == before


def test_a_record_that_passed_in_one_field_is_converted_in_another(node):
    clerk = node.ref("clerk")
    clerk.call("run", "state.marks['x'] = state.lines[5]")
    assert clerk.call("show", "repr(state.marks['x'])") == "Mark(number=5)"


def test_equal_records_stay_apart_after_a_conversion(node):
    clerk = node.ref("clerk")
    clerk.call("run", "state.loose += [Mark(1), Mark(1)]")
    clerk.call("run", "state.lines.append({'number': 1000})")
    clerk.call("run", "state.loose[0].number = 2")
    assert clerk.call("show", "[each.number for each in (*state.loose, state.lines[-1])]") == [2, 1, 1000]
