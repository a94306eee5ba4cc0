"""A misspelt key in a payload is refused, and a payload that merely has more than is wanted is not."""

import dataclasses
from typing import Literal, NotRequired

import pytest
from pydantic import BaseModel, ConfigDict, Field, model_validator
from typing_extensions import TypedDict

from bulkheads import Actor, CallFailed, Child, handler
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
@pytest.mark.parametrize("key", ["qyt", "QTY", "qty ", "qtty"])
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


def test_a_class_that_has_a_rule_keeps_it():
    assert load(Ignoring, {"item": "tea", "qyt": 5}) == Ignoring(item="tea")
    assert load(Keeping, {"item": "tea", "qyt": 5}).qyt == 5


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
