"""A default is checked if pydantic would validate it, and only then."""

import pytest
from pydantic import BaseModel, Field, field_validator

from bulkheads import Actor, CallFailed, Child, handler


class Stock(BaseModel):
    most: int = 10
    sizes: list[int] = [5]

    @field_validator("sizes")
    @classmethod
    def fit(cls, sizes, info):
        assert max(sizes) <= info.data["most"], "too large"
        return sizes


class StrictField(Stock):
    sizes: list[int] = Field([5], validate_default=True)


class StrictClass(Stock, validate_default=True):
    pass


class Shelf(Actor):
    state: Stock

    @handler
    def limit(self, most: int) -> int:
        self.state.most = most
        return most


class StrictFieldShelf(Shelf):
    state: StrictField


class StrictClassShelf(Shelf):
    state: StrictClass


def test_a_default_that_pydantic_lets_by_is_let_by(run):
    assert run(Child("a", Shelf)).ref("a").call("limit", 1) == Stock(most=1).most


@pytest.mark.parametrize("shelf", [StrictFieldShelf, StrictClassShelf])
def test_a_default_that_pydantic_validates_is_checked(run, shelf):
    ref = run(Child("a", shelf)).ref("a")
    assert ref.call("limit", 6) == 6
    with pytest.raises(CallFailed, match="too large") as failed:
        ref.call("limit", 1)
    assert failed.value.reason == "invalid_state"
