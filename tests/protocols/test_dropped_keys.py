"""The class's `extra` rule decides about a key that is no field. One that is dropped is logged once."""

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

from bulkheads import Actor, Child, handler
from bulkheads.agents.mcp.messages import Call
from bulkheads.protocols.codec import encode
from bulkheads.runtime.usercode.validator import SchemaError, Validator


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


SLIP = {"item": "tea", "qyt": 5}


def load(annotation, value):
    return Validator(annotation, "payload").load(encode(value), 0)


class Forbidding(Line, extra="forbid"):
    pass


def dropped(caplog):
    return [message.split()[2] for message in caplog.messages]


@pytest.mark.parametrize("annotation", [Line, Plain, Typed, Line | None, Line | Refund])
def test_a_key_is_dropped_however_like_a_field_it_is(annotation, caplog):
    assert load(annotation, SLIP) == TypeAdapter(annotation).validate_python(SLIP)
    assert dropped(caplog) == ["payload.qyt"]


def test_each_is_logged_once_at_any_depth(caplog):
    shape = Validator(Order, "payload")
    for _ in range(2):
        shape.load(encode({"lines": [SLIP] * 3, "giftNote": "", "giftnote": ""}), 0)
    assert dropped(caplog) == ["payload.lines[].qyt", "payload.giftnote"]


def test_the_warnings_are_bounded(caplog):
    load(Line, {"item": "tea"} | {f"key{number}": 1 for number in range(1000)})
    assert len(caplog.messages) == 100


def test_a_field_of_another_class_is_logged_too(caplog):
    assert load(Line, Keeping(item="tea", note="x").model_dump()) == Line(item="tea")
    assert load(Plain, Noting(note="x").model_dump() | {"item": "tea"}) == Plain("tea")
    assert dropped(caplog) == ["payload.note", "payload.note", "payload.all_notes"]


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


def test_a_key_is_compared_only_with_the_class_that_took_it(caplog):
    assert load(Many | One, {"tag": 1, "name": "x"}) == One(tag=Tag.ONE, name="x")
    assert load(View, {"many": {"tag": 2}, "breadth": 5}).size == 5
    assert caplog.messages == []


def test_a_class_that_has_a_rule_keeps_it(caplog):
    assert load(Ignoring, SLIP) == Ignoring(item="tea")
    assert load(Keeping, SLIP).qyt == 5
    assert load(Renaming, {"name": "tea"}).item == "tea"
    with pytest.raises(SchemaError, match=r"payload\.qyt: Extra inputs"):
        load(Forbidding, SLIP)
    assert caplog.messages == []
    load(tuple[Keeping, Line], [SLIP] * 2)
    assert dropped(caplog) == ["payload[].qyt"]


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


NOTED = {"item": "tea", "qty": 2}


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
        (Pathed, {"names": ["a"]}),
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


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (RootModel[list[Line]], [SLIP]),
        (dict[int, Line], {"1": SLIP}),
        (list[OnErrorOmit[Line]], [SLIP]),
        (dict[str, list[Typed]], {"a": [SLIP]}),
        (Filling, SLIP),
        (FillingLater, SLIP),
        (Factory, SLIP),
    ],
)
def test_it_is_found_in_any_container(annotation, value, caplog):
    load(annotation, value)
    (path,) = dropped(caplog)
    assert path.endswith(".qyt")


def test_stored_state_may_have_a_field_that_was_renamed():
    assert Validator(Line, "state").load(encode({"item": "tea", "qtty": 5}), 0) == Line(item="tea")


class Shop(Actor):
    @handler
    def order(self, line: Line) -> int:
        return line.qty


def test_the_message_is_handled(harness, caplog):
    harness(Child("shop", Shop)).ref("shop").call("order", SLIP)
    assert dropped(caplog) == ["payload.qyt"]


class Carrying(Line):
    anything: Any


def test_free_data_may_be_as_deep_as_a_message_can():
    nested = []
    for _ in range(990):
        nested = [nested]
    assert load(Carrying, {"item": "tea", "anything": nested}).item == "tea"


def test_an_mcp_call_takes_no_other_key():
    with pytest.raises(SchemaError, match=r"payload\.args"):
        load(Call, {"tool": "read", "args": {"path": "a"}})
