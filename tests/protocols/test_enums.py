"""An enum arrives as its member, from itself or from its value, and no key is lost to an equal one."""

import dataclasses
import enum
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import pytest
from pydantic import BaseModel, ConfigDict, Field, RootModel
from pydantic_core import core_schema
from typing_extensions import TypedDict

from bulkheads import Actor, Child, handler
from bulkheads.agents import Agent, Parallel, Stage, Task, Workflow
from bulkheads.protocols.codec import decode, decode_classes, encode, plain
from bulkheads.protocols.literals import restore_members
from bulkheads.protocols.paths import NotRoundTrippable
from bulkheads.runtime.usercode.validator import SchemaError, Validator


class Kind(enum.Enum):
    CAT = "cat"
    DOG = "dog"
    ONE = 1
    PAIR = (1, 2)


class Other(enum.Enum):
    CAT = "cat"


IsCat = Literal[Kind.CAT]


class Cat(BaseModel):
    kind: IsCat = Field(Kind.CAT, validation_alias="Kind")
    lives: int = 9


class Lion(BaseModel):
    kind: Literal[Other.CAT]
    pride: str


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    kind: IsCat
    other: Other


@dataclasses.dataclass
class Basket:
    kind: IsCat
    label: str


class Row(NamedTuple):
    label: str
    kind: IsCat


class Entry(TypedDict):
    kind: IsCat


class Kitten(BaseModel):
    kind: IsCat = Kind.CAT


class Puppy(BaseModel):
    kind: Literal[Kind.DOG] = Kind.DOG
    friend: "Annotated[Kitten | Puppy, Field(discriminator='kind')] | None" = None


def litter(depth):
    return Puppy(friend=litter(depth - 1)) if depth else Kitten()


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (IsCat, Kind.CAT),
        (Literal[Kind.ONE, Kind.PAIR, "x"], Kind.PAIR),
        (Literal[Kind.ONE] | None, Kind.ONE),
        (list[IsCat | int], [Kind.CAT, 3]),
        (Sequence[IsCat], [Kind.CAT]),
        (deque[IsCat], deque([Kind.CAT])),
        (frozenset[IsCat], frozenset({Kind.CAT})),
        (tuple[str, IsCat], ("cat", Kind.CAT)),
        (tuple[IsCat, ...], (Kind.CAT, Kind.CAT)),
        (dict[IsCat, str], {Kind.CAT: "cat"}),
        (Mapping[str, IsCat], {"cat": Kind.CAT}),
        (OrderedDict[str, IsCat], OrderedDict(cat=Kind.CAT)),
        (Cat, Cat()),
        (RootModel[IsCat], RootModel[IsCat](Kind.CAT)),
        (Strict, Strict(kind=Kind.CAT, other=Other.CAT)),
        (Basket, Basket(Kind.CAT, "cat")),
        (Row, Row("cat", Kind.CAT)),
        (Entry, {"kind": Kind.CAT}),
        (list[Lion | Kitten | Puppy], [Puppy(), Kitten(), Lion(kind=Other.CAT, pride="cat")]),
        (Annotated[Kitten | Puppy, Field(discriminator="kind")], litter(30)),
    ],
)
def test_a_literal_of_an_enum_gets_its_member(annotation, value):
    assert Validator(annotation, "payload").load(encode(value), 0) == value
    assert Validator(annotation, "payload").load(encode(plain(value)), 0) == value


def test_a_named_tuple_is_followed_in_the_schema_of_an_older_pydantic():
    parameter = core_schema.arguments_parameter("kind", core_schema.literal_schema([Kind.CAT]))
    schema = core_schema.call_schema(core_schema.arguments_schema([parameter]), Row)
    assert restore_members(schema, ("cat",)).data == (Kind.CAT,)


def test_a_literal_is_found_by_alias_and_in_a_stored_step():
    assert Validator(Cat, "payload").load(encode({"Kind": "cat", "lives": 1}), 0) == Cat(lives=1)
    classes = {cls.__name__: cls for cls in (Kitten, Puppy, Kind)}
    stored = encode(litter(1))
    assert decode_classes(stored, lambda path: classes[path.partition(":")[2]]) == litter(1)


@pytest.mark.parametrize(
    ("annotation", "value", "fault"),
    [
        (IsCat, "dog", "payload: Input should be"),
        (Literal[Kind.ONE], True, "payload: Input should be"),
        (Cat, {"kind": "cat", "lives": "many"}, r"^payload\.lives: [^;]*$"),
        (tuple[IsCat], ("cat", "cat"), "at most 1 item"),
    ],
)
def test_what_does_not_fit_a_literal_is_still_refused(annotation, value, fault):
    with pytest.raises(SchemaError, match=fault):
        Validator(annotation, "payload").load(encode(value), 0)


class Shelter(Actor):
    state: Puppy

    @handler
    def admit(self, pet: Annotated[Kitten | Puppy, Field(discriminator="kind")]) -> Literal[Kind.CAT]:
        self.state.friend = pet
        return pet.kind


def test_literals_serve_as_payload_reply_and_state(harness):
    h = harness(Shelter)
    assert h.ref("shelter").call(Shelter.admit, Kitten()) is Kind.CAT
    h.inject_fault("kill", "shelter")
    assert h.actor("shelter").state == Puppy(friend=Kitten())


class Breeder(Actor):
    @handler
    def run(self, depth: int) -> Puppy:
        return litter(depth)


class Buyer(Agent):
    @handler
    def buy(self) -> bool:
        return self.delegate([Task(Breeder, 1)]) == [litter(1)]


def kind_of_friend(only: Puppy) -> str:
    return only.friend.kind.name


class Kennel(Workflow):
    stages = (Parallel("breed", {"only": [Stage("one", Breeder)]}, reducer=kind_of_friend),)


def test_literals_reach_a_delegating_agent_and_a_reducer(harness, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    h = harness(
        Child(
            "buyer",
            Buyer,
            args={"base_url": "http://127.0.0.1:9", "api_key_env": "ANTHROPIC_API_KEY", "budget": False},
        ),
        Kennel,
    )
    assert h.ref("buyer").call("buy") is True
    assert h.ref("kennel").call("run", 1) == "CAT"


class Holder(BaseModel):
    held: dict[Kind | str, int]


class Handle(tuple):
    __hash__ = object.__hash__

    def __eq__(self, other):
        return self is other


@dataclasses.dataclass
class Box:
    held: Any


@dataclasses.dataclass(frozen=True)
class Point:
    x: int


@pytest.mark.parametrize(
    ("value", "fault"),
    [
        ({Point(1): 1}, "cannot become a dict, and its class .*:Point is not known"),
        (Box({(Point(1),): 1}), "cannot become a dict"),
        ({Kind.CAT: 1, "cat": 2}, "two of its keys would both arrive as 'cat'"),
        ({Kind.CAT: 1, Other.CAT: 2}, "keys would both arrive as 'cat'"),
        ({Kind.ONE: 1, 1.0: 2}, "keys would both arrive as 1"),
        ({(Kind.CAT, 1): 1, ("cat", 1): 2}, r"keys would both arrive as \('cat', 1\)"),
        ({"a": [({Kind.PAIR: 1, (1, 2): 2},)]}, "two of its keys"),
        ({Kind.CAT, "cat"}, "two of its members would both arrive as 'cat'"),
        ({Handle("a"), Handle("a")}, r"members would both arrive as \('a',\)"),
        (Box(frozenset({(Kind.CAT,), (Other.CAT,)})), "two of its members"),
        (Holder(held={Kind.CAT: 1, "cat": 2}), "two of its keys"),
    ],
)
def test_keys_and_members_that_would_merge_as_plain_data_are_refused(value, fault):
    with pytest.raises(NotRoundTrippable, match=fault):
        decode(encode(value))
    assert len(decode_classes(encode([value]), globals().get)) == 1


def test_keys_that_stay_apart_travel():
    assert decode(encode({Kind.CAT: Kind.CAT, "dog": {Kind.DOG}})) == {"cat": "cat", "dog": {"dog"}}
    twins = {Kind.CAT: 1, "cat": 2}
    assert decode_classes(encode(twins), lambda _: Kind) == twins
