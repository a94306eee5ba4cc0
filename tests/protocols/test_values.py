"""A payload, reply, state, step or stream item arrives equal and of its class, or is refused by name."""

import dataclasses
import html
import os
import sys
import threading
import time
import types
from collections import Counter, defaultdict, namedtuple
from collections.abc import Iterator
from datetime import datetime, tzinfo
from typing import Annotated, Any, Generic, TypeVar

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    FutureDatetime,
    HttpUrl,
    PrivateAttr,
    create_model,
    field_validator,
)
from support.values import (
    CASES,
    ORDINARY,
    SERIALIZED,
    Basket,
    Charged,
    Event,
    Holder,
    Log,
    Mode,
    Paid,
    Price,
    Row,
    Size,
    Twin,
    Vector,
    portrait,
)

from bulkheads import (
    Actor,
    CallFailed,
    Child,
    InvalidMessage,
    InvalidSpec,
    Result,
    Retry,
    handler,
    register_codec,
    upgrades,
)
from bulkheads.agents import Parallel, Stage, Task, Work, Workflow, delegate
from bulkheads.protocols import codec
from bulkheads.runtime.usercode.validator import SchemaError, Validator

T = TypeVar("T")


@dataclasses.dataclass
class Kept(Generic[T]):
    value: T | None = None


class Relay(Actor, Generic[T]):
    """Takes a value through a payload, a step that is skipped, the state, a reply and a stream."""

    state: Kept[T]

    @handler
    def keep(self, value: T) -> None:
        self.state.value = self.ctx.step("value", lambda: value if self.ctx.message.attempt == 1 else None)
        if self.ctx.message.attempt == 1:
            raise Retry(after_s=0)

    @handler
    def give(self) -> T:
        return self.state.value

    @handler
    def stream(self) -> Iterator[T]:
        yield self.state.value


def relay_for(case):
    name = "Relay_" + "".join(filter(str.isalpha, case))
    cls = types.new_class(
        name, (Relay[CASES[case][0]],), exec_body=lambda body: body.update(__module__=__name__)
    )
    return globals().setdefault(name, cls)


RELAYS = {case: relay_for(case) for case in CASES}


@pytest.mark.parametrize("case", CASES)
def test_it_arrives_as_it_was(case):
    annotation, value = CASES[case]
    before, data = portrait(value), codec.encode(value)
    for name in ("payload", "state"):
        assert portrait(Validator(annotation, name).load(data, 0)) == before
    reply = Validator(annotation, "reply")
    assert portrait(reply.load(codec.encode(reply.check(value)), 0)) == before
    assert portrait(value) == before


@pytest.mark.slow
def test_it_arrives_as_it_was_by_every_way_between_processes(run):
    node = run(*(Child(cls.__name__, cls) for cls in RELAYS.values()))
    for case, cls in RELAYS.items():
        relay, value = node.ref(cls.__name__), CASES[case][1]
        relay.call(cls.keep, value)
        node.restart(cls.__name__)
        assert portrait([relay.call(cls.give), *relay.stream(cls.stream)]) == portrait([value] * 2), case


@pytest.mark.parametrize("case", CASES)
def test_it_arrives_as_it_was_by_every_way(harness, case):
    cls, value = RELAYS[case], CASES[case][1]
    node = harness(Child("relay", cls))
    relay = node.ref("relay")
    relay.call(cls.keep, value)
    node.restart("relay")
    assert portrait([relay.call(cls.give), *relay.stream(cls.stream)]) == portrait([value] * 2)


def test_a_receiver_that_names_no_class_gets_plain_data():
    assert codec.plain([Charged(id=1, cents=5), Size.SMALL, HttpUrl("https://a.example")]) == [
        {"id": 1, "cents": 5},
        "small",
        "https://a.example/",
    ]
    assert "hidden" not in codec.plain(ORDINARY)
    assert codec.plain(SERIALIZED) == SERIALIZED.model_dump(round_trip=True)
    assert codec.plain(Row(1, Event(id=2))).event == {"id": 2}


def load(annotation, value, name="payload", version=0):
    return Validator(annotation, name).load(codec.encode(value), version)


def test_another_class_is_converted_as_plain_data_is():
    assert portrait(load(Twin, Paid(order=1))) == portrait(Twin(order=1))
    assert load(Price, {"cents": 1}).cents == 100


def test_an_instance_in_plain_data_is_not_validated_again():
    basket = Basket(prices=[Price(cents=1)])
    assert load(Work[Basket], {"input": basket}).input == basket


def changed(model, **fields):
    return model.model_copy(update=fields)


class Order(BaseModel):
    qty: int = Field(gt=0)
    path: str = "a"
    events: list[Event] = []

    @field_validator("path")
    @classmethod
    def _stays_inside(cls, path):
        assert ".." not in path
        return path


@pytest.mark.parametrize("name", ["payload", "reply", "state"])
@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"qty": -1}, ".qty: Input should be greater"),
        ({"qty": "many"}, ".qty: Input should be a valid integer"),
        ({"path": "../etc"}, ".path: Assertion failed"),
        ({"events": [Event(id=1), changed(Event(id=2), id="x")]}, ".events[1].id: Input should be"),
    ],
)
def test_an_instance_that_was_made_invalid_is_refused(name, fields, fault):
    with pytest.raises(SchemaError) as caught:
        load(Order, changed(Order(qty=1), **fields), name)
    assert (caught.value.reason, str(caught.value)[: len(name + fault)]) == (f"invalid_{name}", name + fault)


def test_a_field_of_the_wrong_type_is_converted_and_its_neighbours_are_not():
    arrived = load(Price, changed(Price(cents=1, title="&"), tags="a,b"))
    assert (arrived.cents, arrived.title, arrived.tags) == (100, "&amp;", ["a", "b"])


@pytest.fixture
def stranger(tmp_path, monkeypatch):
    """Encodes a class under the name of a module that can be imported, and is not loaded."""
    (tmp_path / "stranger.py").write_text(
        "from support.values import Event\nclass Odd(Event):\n    n: int = 1"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def encode(value, cls=Charged):
        name = f"support.values:{cls.__name__}".encode()
        data = codec.encode(value)
        assert name in data
        return data.replace(name, b"stranger:Odd".ljust(len(name), b"d"))

    yield encode
    assert "stranger" not in sys.modules


@pytest.mark.parametrize(
    ("annotation", "value", "path"),
    [
        (Event, Charged(id=1, cents=5), ""),
        (Log, Log(events=[Event(id=1), Charged(id=1, cents=5)]), ".events[1]"),
        (Holder, Holder({"a": [Charged(id=1, cents=5)]}), ".held['a'][0]"),
    ],
)
def test_a_class_that_the_receiver_lacks_is_refused_and_not_imported(stranger, annotation, value, path):
    with pytest.raises(SchemaError) as caught:
        Validator(annotation, "payload").load(stranger(value), 0)
    assert str(caught.value).startswith(f"payload{path}: its class stranger:Odd")


def test_nor_is_it_imported_once_the_receiver_has_stored_it(stranger):
    sent = Holder([Row(1, None), defaultdict(lambda: Row(2, None))])
    held = Validator(Holder, "payload").load(stranger(sent, Row), 0)
    held = Validator(Holder, "state").load(codec.encode(held), 0).held
    assert (held[0].id, held[1]["new"].id) == (1, 2)


def test_a_name_chooses_only_among_the_classes_that_the_annotation_allows():
    assert load(dict[str, Any], {"a": Paid(order=1)}) == {"a": {"order": 1}}
    with pytest.raises(SchemaError, match=r"payload\.id: Field required"):
        load(Event, Paid(order=1))


def later(cls, **fields):
    """A class of the same name, as after a deployment."""
    return create_model(cls.__name__, __module__="moved", __base__=fields.pop("base", BaseModel), **fields)


Escaped = Annotated[str, AfterValidator(html.escape)]


class Note(BaseModel):
    text: Escaped
    mode: str = "fast"
    event: Event | None = None
    gone: int = 0


NOTE = Note(text="R&D", event=Charged(id=1, cents=5))


@pytest.mark.parametrize("name", ["payload", "state"])
def test_a_class_may_move_and_gain_lose_and_retype_fields(name):
    new = later(Note, text=Escaped, mode=Mode, event=Event | None, added=(list[int], []))
    arrived = load(new, NOTE, name)
    assert portrait(dict(arrived)) == portrait(
        {"text": "R&amp;D", "mode": Mode.FAST, "event": NOTE.event, "added": []}
    )
    with pytest.raises(SchemaError, match=rf"{name}\.needed: Field required"):
        load(later(Note, text=Escaped, needed=int), NOTE, name)


@pytest.mark.parametrize("name", ["payload", "state"])
def test_an_upgrade_validates_only_the_fields_that_it_changed(name):
    new = later(Note, text=Escaped, event=Event | None, title=Escaped)
    upgrades(lambda old: {"text": old["text"], "event": old["event"], "title": "<"})(new)
    arrived = load(new, NOTE, name, version=1)
    assert portrait(dict(arrived)) == portrait({"text": "R&amp;D", "event": NOTE.event, "title": "&lt;"})


class OldLine(BaseModel):
    sku: str
    note: Any = None


class NewLine(BaseModel):
    sku: str
    note: Any = None


class OldCart(BaseModel):
    items: list[OldLine]
    meta: dict


@upgrades(lambda old: {"lines": old["items"], "meta": old["meta"]})
class NewCart(BaseModel):
    lines: list[NewLine]
    meta: dict


class RetypedCart(BaseModel):
    items: list[NewLine]
    meta: dict


@pytest.mark.parametrize(("cls", "field"), [(NewCart, "lines"), (RetypedCart, "items")])
def test_state_takes_its_new_class_while_the_old_one_is_still_defined(cls, field):
    meta = {"last": OldLine(sku="b")}
    stored = codec.encode(OldCart(items=[OldLine(sku="a")], meta=meta))
    assert Validator(cls, "state").load(stored, 1) == cls(**{field: [NewLine(sku="a")]}, meta=meta)


def test_a_named_tuple_may_gain_a_field():
    new = namedtuple("Row", ["id", "event", "note"], defaults=["none"])
    assert portrait(load(new | None, Row(1, None))) == portrait(new(1, None))


class Lease(BaseModel):
    until: FutureDatetime


def test_a_time_that_was_in_the_future_need_not_stay_there():
    lapsed = changed(Lease(until=datetime.max), until=datetime.min)
    assert load(Lease, lapsed, "state") == lapsed


class Guarded(BaseModel):
    price: Escaped = "&"
    _lock: Any = PrivateAttr(default_factory=threading.Lock)
    _uses: int = 0


@dataclasses.dataclass
class Pool:
    sizes: list[int]

    def __post_init__(self):
        self.sizes.append(0)
        self.lock = threading.Lock()


def test_an_attribute_that_cannot_travel_is_made_again_by_its_class():
    sent = Guarded(price="&")
    sent._uses = 2
    arrived, pool = load(Guarded, sent), load(Pool, Pool([1]))
    assert (arrived.price, arrived._uses, arrived._lock.locked()) == ("&amp;", 2, False)
    assert (pool.sizes, pool.lock.locked()) == ([1, 0], False)


class Lunar(tzinfo):
    def utcoffset(self, moment):
        return moment and datetime.resolution * moment.day


def test_a_zone_whose_rules_have_no_name_is_refused():
    with pytest.raises(InvalidMessage, match=r"payload\.held: its time zone, a Lunar"):
        codec.encode(Holder(datetime(2026, 1, 2, tzinfo=Lunar())))


def local_model():
    class Local(BaseModel):
        n: int = 0

    return Local()


def by_letter():
    return defaultdict(by_letter)


UNKEEPABLE = {
    "local": (local_model, "is defined inside a function"),
    "clock": (lambda: defaultdict(lambda: time.time()), "its default_factory cannot be found by name"),
    "struct": (time.gmtime, "would come back as a tuple"),
    "environ": (lambda: os.environ, "would come back as a dict"),
}


class Keeper(Actor):
    state: dict[str, Any]

    @handler
    def put(self, case: str) -> None:
        self.state["it"] = UNKEEPABLE[case][0]()

    @handler
    def step(self, case: str) -> str:
        try:
            self.ctx.step("make", lambda: [UNKEEPABLE[case][0]()])
        except InvalidMessage as error:
            return str(error)
        return "kept"

    @handler
    def grow(self, word: str) -> int:
        tree = self.state.setdefault("tree", by_letter())
        for letter in word:
            tree = tree[letter]
        return len(self.state["tree"])


@pytest.mark.parametrize("case", UNKEEPABLE)
def test_what_could_not_be_loaded_as_it_is_is_refused_when_it_is_stored(harness, case):
    keeper, why = harness(Keeper).ref("keeper"), UNKEEPABLE[case][1]
    with pytest.raises(CallFailed, match=rf"invalid_state: state\['it'\]: .*{why}"):
        keeper.call("put", case)
    refusal = keeper.call("step", case)
    assert refusal.startswith("the result of the step 'make'[0]: ") and why in refusal


def test_state_keeps_a_factory_that_is_a_named_function(harness):
    node = harness(Keeper)
    node.ref("keeper").call("grow", "ab")
    node.restart("keeper")
    assert node.ref("keeper").call("grow", "cd") == 2


class Page(Actor):
    @handler
    def title(self) -> Escaped:
        return "R&D"

    @handler
    def titles(self) -> Iterator[Escaped]:
        yield "R&D"

    @handler
    def link(self) -> HttpUrl:
        return "https://example.com/a"

    @handler
    def counts(self) -> dict[str, int]:
        return Counter("aab")

    @handler
    def basket(self, cents: int) -> Basket:
        return Basket(prices=[Price(cents=cents)])


class Sloppy(Actor):
    state: Note = Note(text="")

    @handler
    def change(self) -> None:
        self.state.mode, self.state.gone, self.state.event = Size.SMALL, "5", {"id": 1}

    @handler
    def result(self, result: Result[Basket]) -> None:
        self.state.gone = result.value.total

    @handler
    def show(self) -> str:
        return repr([self.state.mode, self.state.gone, self.state.event])


def test_state_of_the_wrong_type_is_converted_at_once_and_not_at_the_next_start(harness):
    sloppy = harness(Sloppy).ref("sloppy")
    sloppy.call("change")
    assert sloppy.call("show") == "['small', 5, Event(id=1)]"


def test_a_result_holds_the_reply_as_it_was(harness):
    node = harness(Sloppy, Page)
    node.ref("page").send("basket", 1, reply_to="sloppy")
    node.drain()
    assert node.state("sloppy").gone == 5


def test_a_reply_is_validated_once(harness):
    page = harness(Page).ref("page")
    assert page.call(Page.title) == page.call("title") == "R&amp;D"
    assert page.call(Page.titles) == list(page.stream(Page.titles)) == ["R&amp;D"]
    assert (page.call(Page.link), page.call("link")) == (HttpUrl(link := "https://example.com/a"), link)
    assert page.call(Page.counts).most_common(1) == [("a", 2)]


class Till(Actor):
    @handler
    def run(self, basket: Basket) -> Basket:
        return basket


class Shopper(Actor):
    @handler
    def shop(self) -> Basket:
        return delegate(self.ctx, [Task(Page, 1, kind=Page.basket)])[0]


def first(only: Basket) -> Basket:
    return only


class Checkout(Workflow):
    stages = (Stage("one", Till), Parallel("join", {"only": [Stage("two", Till)]}, reducer=first))


def test_a_value_keeps_its_class_through_a_task_and_a_workflow(harness):
    node, basket = harness(Shopper, Checkout), Basket(prices=[Price(cents=1)])
    assert node.ref("shopper").call(Shopper.shop) == basket
    assert node.ref("checkout").call("run", basket) == basket.model_dump()


class Socketed(Actor):
    @handler
    def take(self, lock: threading.Thread): ...


def test_a_type_with_no_codec_is_refused_with_the_mend(harness):
    with pytest.raises(InvalidSpec, match=r"Thread cannot travel.*register_codec"):
        harness(Socketed)
    with pytest.raises(InvalidMessage, match=r"payload\.held: the type object cannot be.*register_codec"):
        codec.encode(Holder(object()))
    with pytest.raises(TypeError, match="its encoding is fixed"):
        register_codec(dict, list, dict)
    assert repr(codec.plain(Vector(1))) == "Vector(1,)"
