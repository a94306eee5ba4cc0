"""A value arrives equal and with the same types, or its sender is told which field is at fault."""

import dataclasses
import enum
import subprocess
import sys
from collections import deque
from datetime import UTC, datetime, time, timedelta, timezone
from fractions import Fraction
from pathlib import Path, PurePosixPath
from typing import Any

import msgpack
import pytest
from hypothesis import example, given, settings, strategies as st
from pydantic import BaseModel, ConfigDict, Field, SecretBytes, SecretStr
from support import sized

from bulkheads import InvalidMessage
from bulkheads.protocols import codec
from bulkheads.protocols.extensions import BY_CODE, EMBEDDED_CODE, INSTANCE_CODE
from bulkheads.protocols.paths import fields_of
from bulkheads.runtime.usercode.validator import Validator

repeatable = settings(deadline=None, derandomize=True, database=None, max_examples=sized(50, 150))

any_text = st.text(st.characters(exclude_categories=()) | st.characters(categories=["Cs"]), max_size=8)
offsets = st.timedeltas(timedelta(hours=-23), timedelta(hours=23)).map(timezone)
zones = st.none() | offsets | st.timezones()
edges = st.sampled_from([-(2**63) - 1, -(2**63), 2**63, 2**64 - 1, 2**64, 10**400, -(10**400)])
atoms = st.one_of(
    st.none(),
    st.booleans(),
    st.integers() | edges,
    st.floats(),
    any_text,
    st.binary(max_size=8),
    st.datetimes(timezones=zones),
    st.dates(),
    st.times(timezones=zones),
    st.timedeltas(),
    st.decimals().filter(lambda value: not value.is_snan()),
    st.fractions(),
    st.complex_numbers(),
    st.uuids(),
    any_text.map(Path) | any_text.map(PurePosixPath),
)
keys = st.recursive(
    atoms, lambda part: st.lists(part, max_size=3).map(tuple) | st.frozensets(part, max_size=3), max_leaves=4
)
values = st.recursive(
    keys,
    lambda part: st.one_of(
        st.lists(part, max_size=4),
        st.lists(part, max_size=4).map(tuple),
        st.builds(deque, st.lists(part, max_size=4), st.none() | st.integers(0, 5)),
        st.dictionaries(keys, part, max_size=4),
        st.sets(keys, max_size=4),
    ),
    max_leaves=8,
)


def portrait(value):
    """Stricter than `==`: it tells 1 from True, 0.0 from -0.0 and zone from zone, and NaN matches itself."""
    if (fields := fields_of(value)) is not None:
        return type(value), portrait(fields)
    if isinstance(value, dict):
        return dict, [(portrait(key), portrait(part)) for key, part in value.items()]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(portrait(part)) for part in value)
    if isinstance(value, list | tuple | deque):
        return type(value), getattr(value, "maxlen", None), [portrait(part) for part in value]
    if isinstance(value, datetime | time):
        return type(value), value.isoformat(), value.fold, getattr(value.tzinfo, "key", None)
    return type(value), repr(value)


def travel(value, annotation=Any):
    return Validator(annotation, "payload").load(codec.encode(value), 0)


def refusal(value):
    with pytest.raises(InvalidMessage) as caught:
        codec.encode(value)
    return str(caught.value)


@repeatable
@given(values)
@example({1: "int", (1, (2,)): "tuple", b"1": "bytes", "1": "text", None: "none"})
@example("\ud83d\ude00 is two surrogates, and \U0001f600 is one character")
@example([float("nan"), -0.0, float("inf"), True, 1, 1.0])
@example(datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=UTC))
def test_plain_data_arrives_with_the_same_types(value):
    assert portrait(travel(value)) == portrait(value)


class Colour(enum.Enum):
    RED = "red"
    PAIR = (1, 2)


@dataclasses.dataclass(frozen=True)
class Point:
    x: int
    tags: frozenset[str]


class Item(BaseModel):
    model_config = ConfigDict(validate_by_name=True)
    item_id: int = Field(alias="itemId")
    blob: bytes
    weight: float
    colour: Colour
    seen_at: datetime


class Order(BaseModel):
    items: list[Item]
    by_cell: dict[tuple[int, int], Point]
    parent: "Order | None" = None


points = st.builds(Point, st.integers() | edges, st.frozensets(st.text(max_size=3), max_size=3))
items = st.builds(Item, itemId=st.integers() | edges, seen_at=st.datetimes(timezones=zones))


def orders(parents):
    cells = st.dictionaries(st.tuples(st.integers(), st.integers()), points, max_size=2)
    return st.builds(Order, items=st.lists(items, max_size=2), by_cell=cells, parent=parents)


@repeatable
@given(orders(st.none() | orders(st.none())))
def test_nested_models_are_rebuilt_by_their_annotation(order):
    assert portrait(travel(order, Order)) == portrait(order)


@repeatable
@given(st.lists(items | points | st.sampled_from(Colour) | st.frozensets(points, max_size=2), max_size=3))
def test_kept_classes_need_no_annotation(value):
    data = codec.encode(value)
    arrived = codec.decode_classes(data, lambda path: globals()[path.partition(":")[2]])
    assert portrait(arrived) == portrait(value)


class Loose(BaseModel):
    anything: Any


@repeatable
@given(values)
@example(Fraction(1, 2))
def test_a_field_typed_any_arrives_the_same(value):
    assert portrait(travel(Loose(anything=value), Loose).anything) == portrait(value)


def test_as_plain_data_a_model_is_a_dict_by_field_name():
    item = Item(itemId=1, blob=b"\xff", weight=0.5, colour=Colour.RED, seen_at=datetime(2020, 1, 1))
    assert travel(item) == dict(item) | {"colour": "red"}


class Login(BaseModel):
    password: SecretStr


@dataclasses.dataclass
class Box:
    inside: Any


unsendable = st.sampled_from(
    [
        (object(), ""),
        (len, ""),
        (range(3), ""),
        (SecretStr("hunter2"), ""),
        (SecretBytes(b"hunter2"), ""),
        (Login(password="hunter2"), ".password"),
    ]
)
WRAPPERS = {
    "[1]": lambda part: [0, part],
    "[2]": lambda part: (0, 0, part),
    "['key']": lambda part: {"fine": 1, "key": part},
    "[7]": lambda part: {7: part},
    ".inside": Box,
}


@repeatable
@given(unsendable, st.lists(st.sampled_from(list(WRAPPERS)), max_size=5))
def test_a_refusal_names_the_field_and_shows_no_secret(culprit, steps):
    value, own_path = culprit
    for step in reversed(steps):
        value = WRAPPERS[step](value)
    text = refusal(value)
    assert text.startswith(f"payload{''.join(steps)}{own_path}: ")
    assert "hunter2" not in text
    assert travel([(1, {2})]) == [(1, {2})], "the refusal left something in the encoder"


def nest(wrap, depth):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    ("wrap", "limit"),
    [
        (lambda part: [part], codec.MAX_NESTING),
        (lambda part: {0: part}, codec.MAX_NESTING),
        (lambda part: (part,), codec.MAX_EXTENSION_NESTING),
    ],
    ids=["list", "dict", "tuple"],
)
def test_whatever_nesting_is_accepted_can_be_decoded(wrap, limit):
    accepted = []
    for depth in (limit, *range(limit + 20, limit + 26), limit + 39):
        try:
            data = codec.encode(nest(wrap, depth))
        except InvalidMessage as error:
            assert "nested over" in str(error)
        else:
            accepted.append(depth)
            assert codec.encode(codec.decode(data)) == data  # `==` on the values would overflow the stack
    assert limit in accepted
    assert limit + 39 not in accepted


def test_a_value_that_holds_itself_is_refused():
    value = []
    value.append(value)
    assert "holds itself" in refusal(value)


def test_the_size_limit_names_the_large_field(monkeypatch):
    monkeypatch.setattr(codec, "MAX_PAYLOAD_BYTES", limit := 4 * 2**20)
    assert len(codec.encode(bytes(limit - 5))) == limit
    assert "over the limit" in refusal(bytes(limit - 4))
    assert refusal({"name": "x", "files": [b"", bytes(limit)]}).startswith("payload['files'][1] makes")


def extension(code, body):
    return msgpack.packb(msgpack.ExtType(code, body))


codes = st.sampled_from([*BY_CODE, INSTANCE_CODE, EMBEDDED_CODE, 0])
garbage = st.recursive(
    st.binary(max_size=30) | keys.map(codec.encode),
    lambda part: st.builds(extension, codes, part) | st.builds(lambda a, b: b"\x92" + a + b, part, part),
    max_leaves=5,
)
DECODE_ALL = """
import contextlib, sys, threading, msgpack
from bulkheads.protocols import codec

def decode_all():
    for data in msgpack.unpackb(sys.stdin.buffer.read()):
        with contextlib.suppress(Exception):
            codec.decode(data)
    print("survived")

threading.stack_size(4 * 2**20)
threading.Thread(target=decode_all).start()
"""


def test_no_bytes_crash_the_process_that_decodes_them():
    inputs = [
        b"\x91" * 100_000,
        b"\xdd\xff\xff\xff\xff",
        nest(lambda body: extension(64, b"\x91" + (body or b"\x00")), 2000),
        nest(lambda body: extension(64, b"\x91" * 1000 + (body or b"\x00")), 199),
    ]

    @repeatable
    @given(garbage)
    def gather(data):
        inputs.append(data)

    gather()
    done = subprocess.run(
        [sys.executable, "-c", DECODE_ALL], input=msgpack.packb(inputs), capture_output=True
    )
    assert (done.returncode, done.stdout) == (0, b"survived\n"), done.stderr
