"""What is refused before a workflow starts, and what is not."""

import collections
import enum
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, NotRequired, TypeVar

import pytest
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, RootModel, field_validator
from support.actors.workflows import (
    Critic,
    Doubler,
    Draft,
    Echo,
    Measurer,
    Shouter,
    Writer,
    caption,
    flow,
    size_of,
)
from typing_extensions import TypeAliasType, TypedDict

from bulkheads import Actor, Child, InvalidSpec, StartFailed, handler
from bulkheads.agents import END, Branch, Gate, Parallel, Review, Stage, Workflow, mermaid

T = TypeVar("T")
WRITE, SHOUT, MEASURE = Stage("write", Writer), Stage("shout", Shouter), Stage("measure", Measurer)
DOUBLE, ECHO = Stage("double", Doubler), Stage("echo", Echo)


class Titled(Draft):
    title: str


@dataclass
class Plain:
    text: str


class Keyed(TypedDict):
    text: str
    more: "NotRequired[int]"


@dataclass
class Box(Generic[T]):
    text: T


class Page(BaseModel, Generic[T]):
    items: list[T]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")
    text: str


class Lenient(BaseModel):
    text: list[str]

    @field_validator("text", mode="before")
    @classmethod
    def _split(cls, text):
        return text.split()


class Tree(BaseModel):
    a: "Tree | None"
    b: "Tree | None"
    c: "list[Tree]"
    d: "dict[str, Tree]"


class Bush(BaseModel):
    a: "Bush | None"
    b: "Bush | None"
    c: "list[Bush]"
    d: "dict[str, Bush]"


class Pair(NamedTuple):
    x: int
    y: int


class Size(enum.Enum):
    SMALL = "small"


def typed(gives, takes):
    """Two stages: one that gives the first type, and one that takes the second."""

    def give(self, value): ...
    def take(self, value): ...

    give.__annotations__, take.__annotations__ = {"return": gives}, {"value": takes}
    cls = globals()["Typed"] = type("Typed", (Actor,), {"give": handler(give), "take": handler(take)})
    return Stage("give", cls, kind="give"), Stage("take", cls, kind="take")


@pytest.mark.parametrize(
    ("gives", "takes"),
    [
        (Draft, Draft | None),
        (Draft | None, Draft),
        (Titled, Draft),
        (Draft, Plain),
        (Plain, Keyed),
        (Keyed, Draft),
        (Box[str], Draft),
        (Page[Titled], Page[Draft]),
        (Draft, Mapping[str, Any]),
        (dict, Draft),
        (Draft, Lenient),
        (Draft, JsonValue),
        (Tree, Bush),
        (datetime, datetime | None),
        (int, float),
        (list[Titled], Sequence[Draft]),
        (set[int], Collection[int]),
        (tuple[int, int], list[float]),
        (Pair, list[int]),
        (list[int], collections.deque[int]),
        (collections.Counter[str], dict[str, int]),
        (RootModel[list[int]], list[int]),
        (Size, Literal["small", "large"]),
        (Literal["small"], Size),
        (NewType("Id", int), Annotated[int, Field(gt=0)]),
        (TypeAliasType("Either", int | str), int | str | None),
        (str, Annotated[int, BeforeValidator(len)]),
    ],
)
def test_types_that_fit_are_not_refused(gives, takes):
    assert 's2["take"]' in mermaid(flow(*typed(gives, takes)))


@pytest.mark.parametrize(
    ("gives", "takes", "why"),
    [
        (str, int, "str is not int"),
        (float, int, "float is not int"),
        (Draft, Titled, "it has no field 'title'"),
        (Draft, Strict, "it forbids the field 'size'"),
        (Draft, list[str], "Draft is not list[str]"),
        (str, list[str], "str is not list[str]"),
        (int | str, int, "str is not int"),
        (Box[int], Draft, "in the field 'text', int is not str"),
        (Page[int], Page[Draft], "in the field 'items', int is not Draft"),
        (tuple[int, str], list[int], "str is not int"),
        (dict[str, str], dict[str, int], "str is not int"),
        (Literal["huge"], Size, "is not Size"),
        (datetime, int, "datetime is not int"),
        (None, Draft, "'give' returns nothing"),
    ],
)
def test_types_that_do_not_fit_are_refused(gives, takes, why):
    with pytest.raises(InvalidSpec, match=re.escape(why)):
        mermaid(flow(*typed(gives, takes)))


def test_a_branch_may_sort_a_union():
    give, _ = typed(Draft | int, None)
    branch = Branch("sort", lambda value: isinstance(value, int), {True: "double", False: "shout"})
    assert "sort" in mermaid(flow(give, branch, Stage("double", Doubler, next=END), SHOUT))


async def later(a): ...


def both(reducer=caption, loud=SHOUT):
    return Parallel("both", {"loud": [loud], "length": [MEASURE]}, reducer=reducer)


@pytest.mark.parametrize(
    ("stages", "why"),
    [
        ([], "a list of one stage or more"),
        ([Writer], "Wrap an actor as Stage"),
        ([ECHO, ECHO], "two stages are named 'echo'"),
        ([Stage("a", 5)], "stage 'a': A task goes to an actor class"),
        ([Stage("a", Echo, kind="rum")], "has the handlers ['run']"),
        ([Stage("a", Echo, next=END), ECHO], "stage 'echo' is unreachable"),
        ([Stage("a", Echo, next="ecko"), ECHO], "Did you mean 'echo'?"),
        ([ECHO, Stage("a", Echo, next="echo")], "no way leads to the end"),
        (
            [
                WRITE,
                Branch("b", "size", {"small": "shout"}, default="double"),
                Stage("shout", Shouter, next=END),
                DOUBLE,
            ],
            "'write' gives Draft, and stage 'double' takes int",
        ),
        ([WRITE, Branch("b", "sise", {"small": END})], "Did you mean 'size'?"),
        ([WRITE, Branch("b", "size.of", {"small": END})], "looks at 'size.of'"),
        ([DOUBLE, Branch("b", size_of, {"small": END})], "the branch 'b' takes Draft"),
        ([WRITE, MEASURE, Branch("b", "", {1: "measure"}, default=END)], "'measure' gives int"),
        ([WRITE, both(loud=Stage("again", Measurer))], "the reducer of 'both' takes str"),
        ([WRITE, both(size_of)], "must take the tracks ['loud', 'length']"),
        ([WRITE, both(), DOUBLE], "stage 'both' gives str"),
        ([WRITE, both(None), Stage("c", Critic)], "it has no field 'text'"),
        ([Parallel("p", {"a": [ECHO]}, reducer=later)], "is async"),
        ([Parallel("p", {"a": [ECHO], "b": [Stage("b", Echo, sees=["echo"])]})], "runs beside it"),
        ([WRITE, Stage("s", Shouter, sees=["write"])], "must take Work[Draft]"),
        ([WRITE, Review("r", Shouter)], "a review takes Verdict"),
        ([Review("r", Critic, back_to="write"), WRITE], "no earlier Stage"),
        ([SHOUT, Review("r", Echo, back_to="shout")], "must take Work[Draft]"),
        ([Stage("in", flow(WRITE)), Review("r", Critic, back_to="in")], "a workflow cannot take"),
        ([Stage("in", flow(WRITE)), DOUBLE], "stage 'in' gives Draft"),
        ([DOUBLE, Stage("in", flow(WRITE))], "stage 'double' gives int, and stage 'write' takes str"),
        ([Stage("in", flow(WRITE), kind="fast")], "it has no subset 'fast'"),
        ([WRITE, Gate("g", files=[])], "it has no field 'evidence'"),
        ([Gate("g")], "checks nothing"),
        ([Gate("g", command="make test")], "no shell is used"),
        ([Stage("a", Echo, timeout_s=float("nan"))], "timeout_s = nan must be seconds"),
        ([{"name": "a", "type": "reveiw"}], "Did you mean 'review'?"),
        ([{"name": "a", "to": "b", "timeout": 1}], "Did you mean 'timeout_s'?"),
        ([{"name": "a", "to": "b", "cwd": "."}], "cwd goes with actor"),
        ([{"name": "a"}], "has no to or actor"),
        ([{"name": "a", "actor": "support.actors.workflows:Nobody"}], "stage 'a'"),
        ([{"name": "a", "type": "branch", "on": "no_such:f", "cases": {}}], "cannot be loaded"),
    ],
)
def test_a_workflow_that_cannot_finish_is_refused(stages, why):
    with pytest.raises(InvalidSpec, match=re.escape(why)):
        mermaid(flow(*stages))


@pytest.mark.parametrize(
    ("subsets", "why"),
    [
        ({"s": ["write", "double"]}, "the subset 's': stage 'write' gives Draft"),
        ({"s": ["wrote"]}, "Did you mean 'write'?"),
        ({"s": "write"}, "must be a list"),
        ({"run": ["write"]}, "other than 'run'"),
    ],
)
def test_subsets_are_checked_too(subsets, why):
    with pytest.raises(InvalidSpec, match=re.escape(why)):
        mermaid(flow(WRITE, MEASURE, DOUBLE, subsets=subsets))


@pytest.mark.parametrize(
    ("args", "why"),
    [
        (
            {
                "stages": [
                    {"name": "w", "actor": "support.actors.workflows:Writer"},
                    {"name": "d", "to": "later"},
                ]
            },
            "takes int",
        ),
        ({"stages": [{"name": "d", "to": "nobody"}]}, "no actor is named 'nobody'"),
        ({"stagse": []}, "stages"),
    ],
)
def test_the_start_fails_and_listed_children_are_checked(harness, args, why):
    with pytest.raises((StartFailed, InvalidSpec), match=why):
        harness(Child("flow", Workflow, args=args), Child("later", Doubler))
