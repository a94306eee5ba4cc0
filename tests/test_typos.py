"""A misspelt key in a payload is refused, and a payload that merely has more than is wanted is not."""

import dataclasses
import enum
from typing import Annotated, Any, Literal, NotRequired

import pytest
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    OnErrorOmit,
    PlainValidator,
    RootModel,
    TypeAdapter,
    ValidationError,
    WrapValidator,
    computed_field,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic.dataclasses import dataclass
from typing_extensions import TypedDict

from bulkheads import Actor, CallFailed, Child, handler
from bulkheads.agents.mcp.messages import Call
from bulkheads.protocols.codec import encode
from bulkheads.runtime.schema import Mismatch, Shape


class Line(BaseModel):
    item: str
    qty: int = 1


class Order(BaseModel):
    lines: list[Line]
    gift_note: str = Field("", alias="giftNote")


@dataclasses.dataclass
class Plain:
    item: str
    qty: int = 1


class Typed(TypedDict):
    item: str
    qty: NotRequired[int]


class Refund(BaseModel):
    kind: Literal["refund"]


class Ignoring(Line):
    model_config = ConfigDict(extra="ignore")


class Keeping(Line):
    model_config = ConfigDict(extra="allow")


class Renaming(Line):
    @model_validator(mode="before")
    @classmethod
    def _rename(cls, data):
        data["item"] = data.pop("name")
        return data


def load(annotation, value):
    return Shape(annotation, "payload").load(encode(value), 0)


@pytest.mark.parametrize("annotation", [Line, Plain, Typed, Line | None, Line | Refund])
@pytest.mark.parametrize("key", ["qyt", "QTY", "qty ", "qtty", "qt", "qtys", "kty"])
def test_a_misspelt_key_is_refused_by_name(annotation, key):
    with pytest.raises(Mismatch, match=f"{key} is not a field. Did you mean 'qty'"):
        load(annotation, {"item": "tea", key: 5})


def test_at_any_depth_and_for_an_alias():
    with pytest.raises(Mismatch, match=r"payload.lines\[1\].qyt is not a field"):
        load(Order, {"lines": [{"item": "tea"}, {"item": "jam", "qyt": 5}]})
    with pytest.raises(Mismatch, match="Did you mean 'giftNote'"):
        load(Order, {"lines": [], "giftnote": "hi"})
    assert load(Order, {"lines": [], "gift_note": "hi"}).gift_note == "hi"


def test_other_keys_pass():
    assert load(Line, {"item": "tea", "colour": "green"}) == Line(item="tea")
    assert load(Line, {"item": "tea", "qty": 2, "qty2": 3}) == Line(item="tea", qty=2)
    assert load(Renaming, {"name": "tea", "colour": "green"}).item == "tea"


def test_a_key_that_is_no_slip_is_warned_of_once_if_a_field_was_left_out(caplog):
    shape = Shape(list[Line], "payload")
    for _ in range(2):
        assert shape.load(encode([{"item": "tea", "count": 2}] * 3), 0) == [Line(item="tea")] * 3
        shape.load(encode([{"item": "tea", "qty": 2, "colour": "green"}]), 0)
    (warning,) = caplog.messages
    assert "payload[0].count is not a field, and was dropped. Was it meant for qty?" in warning


class Tag(enum.Enum):
    ONE, MANY = 1, 2


class One(BaseModel):
    tag: Literal[Tag.ONE]
    name: str


class Many(BaseModel):
    tag: Literal[Tag.MANY]
    names: list[str] = []


class View(BaseModel):
    many: Many
    updated_at: int = 0
    size: int = Field(0, validation_alias=AliasChoices("width", "breadth"))


def test_a_key_is_compared_only_with_the_class_that_took_it():
    assert load(Many | One, {"tag": 1, "name": "x", "more": 1}) == One(tag=Tag.ONE, name="x")
    assert load(View, {"many": {"tag": 2}, "name": "x", "created_at": 5}).updated_at == 0
    with pytest.raises(Mismatch, match="Did you mean 'breadth'"):
        load(View, {"many": {"tag": 2}, **{f"key{n}": n for n in range(50)}, "bredth": 1})
    with pytest.raises(Mismatch, match=r"payload\[1\].qyt"):
        load(tuple[Ignoring, Line], [{"item": "tea", "qyt": 5}] * 2)


def test_a_class_that_has_a_rule_keeps_it():
    assert load(Ignoring, {"item": "tea", "qyt": 5}) == Ignoring(item="tea")
    assert load(Keeping, {"item": "tea", "qyt": 5}).qyt == 5


def test_a_class_that_keeps_extras_does_not_excuse_its_neighbour():
    with pytest.raises(Mismatch, match=r"payload\[1\].qyt"):
        load(tuple[Keeping, Line], [{"item": "tea", "qyt": 5}] * 2)


def or_none(value, validate):
    try:
        return validate(value)
    except ValidationError:
        return None


class Copying(BaseModel):
    color: str = ""
    size: int = 0

    @model_validator(mode="before")
    @classmethod
    def _copy(cls, data):
        return {"color": data["colour"]} | data


class Pathed(BaseModel):
    name: str = Field("", validation_alias=AliasPath("names", 0))


@dataclasses.dataclass
class Inner:
    user_name: str = ""


class Camel(BaseModel, alias_generator=to_camel):
    inner: Inner


class Noting(BaseModel):
    note: str | None = None

    @computed_field(alias="notes")
    def all_notes(self) -> list[str]:
        return [self.note] if self.note else []


def with_qty(lines):
    return [line | {"qty": line["qyt"]} for line in lines]


def as_many(data):
    return Many(tag=Tag.MANY, names=[data["name"]])


NOTED = {"item": "tea", "qty": 2, "note": "x"}


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (list[OnErrorOmit[Line]], [NOTED]),
        (list[OnErrorOmit[Line]], [{"qyt": 1}, {"item": "tea"}]),
        (Annotated[Line | None, WrapValidator(or_none)], NOTED),
        (Line | dict[str, Any], NOTED),
        (Copying, {"colour": "red"}),
        (Noting, {"notes": []}),
        (Annotated[list[Line], BeforeValidator(with_qty)], [{"item": "tea", "qyt": 5}]),
        (Annotated[Many, PlainValidator(as_many)] | Many, {"name": "a"}),
        (Annotated[dict[str, str], AfterValidator(as_many)] | Many, {"name": "a"}),
        (Pathed, {"names": ["a"], "more": 1}),
        (Camel, {"inner": {"userName": "a"}}),
        (dict[int, Line] | Typed, {"1": NOTED}),
    ],
)
def test_a_valid_payload_becomes_what_pydantic_makes_of_it(annotation, value, caplog):
    assert load(annotation, value) == TypeAdapter(annotation).validate_python(value)
    assert caplog.messages == []


def test_a_validator_runs_once():
    seen = []
    load(tuple[Annotated[int, AfterValidator(seen.append)], Line], [1, NOTED])
    assert seen == [1]


def test_a_list_that_a_validator_reorders_is_not_refused():
    backwards = Annotated[list[Many | One], AfterValidator(lambda items: items[::-1])]
    assert len(load(backwards, [{"tag": 1, "name": "x"}, {"tag": 2}])) == 2


class Frozen(Line, frozen=True):
    pass


class Filling(Line):
    @model_validator(mode="after")
    def _fill(self):
        self.qty += 1
        return self


@dataclasses.dataclass
class FillingLater(Plain):
    def __post_init__(self):
        self.qty += 1


@dataclass
class Factory:
    item: str
    qty: int = Field(default_factory=int)


SLIP = {"item": "tea", "qyt": 5}


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (RootModel[list[Line]], [SLIP]),
        (dict[int, Line], {"1": SLIP}),
        (frozenset[Frozen], [{"item": "jam", "qty": 2}, SLIP]),
        (list[OnErrorOmit[Line]], [SLIP]),
        (dict[str, list[Typed]], {"a": [SLIP]}),
        (Renaming, {"name": "tea", "qyt": 5}),
        (Filling, SLIP),
        (FillingLater, SLIP),
        (Factory, SLIP),
        (Annotated[list[Line], AfterValidator(lambda lines: lines[::-1])], [SLIP, {"item": "jam", "qty": 2}]),
    ],
)
def test_it_is_found_in_any_container(annotation, value):
    with pytest.raises(Mismatch, match="qyt is not a field"):
        load(annotation, value)


class Address(BaseModel):
    id: int = 0
    line1: str = ""
    café: str = ""


def test_a_digit_or_a_leading_underscore_makes_another_name_but_an_accent_s_encoding_does_not(caplog):
    assert load(Address, {"_id": 1, "line2": "x"}) == Address()
    assert len(caplog.messages) == 2
    with pytest.raises(Mismatch, match="Did you mean 'café'"):
        load(Address, {"cafe\u0301": "x"})


def test_stored_state_may_have_a_field_that_was_renamed():
    assert Shape(Line, "state").load(encode({"item": "tea", "qtty": 5}), 0) == Line(item="tea")


class Shop(Actor):
    @handler
    def order(self, line: Line) -> int:
        return line.qty


def test_the_caller_is_told(harness):
    with pytest.raises(CallFailed, match="Did you mean 'qty'") as failed:
        harness(Child("shop", Shop)).ref("shop").call("order", {"item": "tea", "qyt": 5})
    assert failed.value.reason == "invalid_payload"


class Carrying(Line):
    anything: Any


def test_free_data_may_be_as_deep_as_a_message_can():
    nested = []
    for _ in range(990):
        nested = [nested]
    assert load(Carrying, {"item": "tea", "anything": nested}).item == "tea"


def test_an_mcp_call_takes_no_other_key():
    with pytest.raises(Mismatch, match=r"payload\.args"):
        load(Call, {"tool": "read", "args": {"path": "a"}})
