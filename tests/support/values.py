"""Values that must arrive as they were, each with an annotation that allows it."""

import dataclasses
import enum
import functools
import html
import ipaddress
import re
import threading
import uuid
from collections import Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from http import HTTPStatus
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from urllib.parse import urlparse
from zoneinfo import ZoneInfo

import pendulum
import pydantic
import pytz
from dateutil import tz
from pydantic import (
    AfterValidator,
    Base64Bytes,
    BaseModel,
    ByteSize,
    Field,
    HttpUrl,
    IPvAnyAddress,
    Json,
    PlainSerializer,
    PlainValidator,
    PostgresDsn,
    PrivateAttr,
    RootModel,
    computed_field,
    field_serializer,
    field_validator,
    model_serializer,
    model_validator,
)
from typing_extensions import TypedDict

from bulkheads import register_codec

T = TypeVar("T")


class Event(BaseModel):
    id: int


class Charged(Event):
    cents: int


class Paid(BaseModel):
    order: int


class Failed(BaseModel, from_attributes=True):
    order: int
    error: str | None = None


class Twin(BaseModel):
    order: int


class Size(enum.Enum):
    SMALL = "small"


class Mode(enum.StrEnum):
    FAST = "fast"


class Rights(enum.IntFlag):
    READ, WRITE = 1, 2


class Log(BaseModel):
    events: list[Event] = []
    last: Failed | Paid | Twin | None = None
    size: Size | str = "none"
    anything: dict[str, Any] = {}


class Price(BaseModel):
    cents: int
    title: Annotated[str, AfterValidator(html.escape)] = ""
    tags: list[str] = []

    @field_validator("cents")
    @classmethod
    def _from_dollars(cls, dollars):
        return dollars * 100

    @field_validator("tags", mode="before")
    @classmethod
    def _split(cls, text):
        return text.split(",")


class Basket(BaseModel):
    prices: list[Price]
    total: int = 0

    @model_validator(mode="after")
    def _add_fees(self):
        self.total += 5
        for price in self.prices:
            price.cents += 1
        return self


@pydantic.dataclasses.dataclass
class Rate:
    percent: float

    @field_validator("percent")
    @classmethod
    def _from_fraction(cls, fraction):
        return fraction * 100


@dataclasses.dataclass
class Area:
    side: int
    scale: dataclasses.InitVar[int] = 1
    square: int = dataclasses.field(init=False)

    def __post_init__(self, scale):
        self.side *= 2 * scale
        self.square = self.side**2
        self.label = f"{self.side} wide"


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: int


@dataclasses.dataclass(frozen=True, slots=True)
class Point3(Point):
    z: int = 0


class Ticket(BaseModel):
    id: str = ""
    _seen: list[str] = PrivateAttr(default_factory=list)

    def __init__(self, **fields):
        super().__init__(**fields)
        self.id = uuid.uuid4().hex
        self._seen.append(self.id)

    @functools.cached_property
    def lock(self):
        return threading.Lock()


class Ordinary(BaseModel, use_enum_values=True):
    id: int = Field(alias="_id")
    external_id: int = Field(alias="id")
    zone: ZoneInfo
    pattern: re.Pattern
    link: HttpUrl
    text_link: Annotated[HttpUrl, AfterValidator(str)]
    database: PostgresDsn
    address: IPvAnyAddress
    network: ipaddress.IPv4Network
    room: ByteSize
    file: Path
    given: Size
    size: Size = Size.SMALL
    cursor: str = None
    hidden: int = Field(0, exclude=True)
    hits: Mapping[str, int] = Field(default_factory=lambda: defaultdict(int))
    names: Sequence[str] = ()

    @computed_field
    def double(self) -> int:
        return 2 * self.id


class Money:
    """It has no codec, and no equality."""

    def __init__(self, text):
        self.text = text

    def __repr__(self):
        return f"Money({self.text})"


class Serialized(BaseModel):
    blob: Base64Bytes
    settings: Json[dict[str, int]]
    day: Annotated[date, PlainValidator(date.fromisoformat), PlainSerializer(date.isoformat)]
    money: Annotated[Any, PlainValidator(Money), PlainSerializer(lambda money: money.text)]
    card: str

    @field_serializer("card")
    def _mask(self, card):
        return "****"


class Priced(BaseModel):
    money: Annotated[Any, PlainValidator(Money), PlainSerializer(lambda money: money.text, when_used="json")]


class Whole(BaseModel):
    n: int

    @model_serializer
    def _as_text(self):
        return f"n={self.n}"


class Open(BaseModel, extra="allow"):
    n: int = 0


class Strict(BaseModel, strict=True, extra="forbid", frozen=True):
    at: datetime
    size: Size
    point: Point


class Page(BaseModel, Generic[T]):
    items: list[T]


class Tree(BaseModel):
    kind: Literal["tree"] = "tree"
    children: "list[Annotated[Tree | Leaf, Field(discriminator='kind')]]" = []


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Row(NamedTuple):
    id: int
    event: Event

    def label(self):
        return f"row {self.id}"


class Entry(TypedDict):
    event: Event


class UserId(str):
    pass


class Tagged(dict):
    def __init__(self, tag, **items):
        super().__init__(**items)
        self.tag = tag


class Moment(datetime):
    pass


class Vector:
    def __init__(self, *parts):
        self.parts = parts

    def __repr__(self):
        return f"Vector{self.parts}"


register_codec(Vector, lambda vector: vector.parts, lambda parts: Vector(*parts))


@dataclasses.dataclass
class Holder:
    held: Any
    vector: Vector | None = None


@dataclasses.dataclass
class Response:
    status: int
    mode: str


def add_one(counter):
    counter.n += 1


def ticket():
    made = Ticket()
    assert made.lock
    return made


def nested(depth):
    return Tree(children=[nested(depth - 1)] if depth else [Leaf()])


ORDINARY = Ordinary(
    _id=1,
    id=2,
    zone="Europe/Paris",
    pattern="(?i)a+",
    link="https://example.com/a",
    text_link="https://example.com/b",
    database="postgres://me@a:1,b:2/shop",
    address="::1",
    network="10.0.0.0/8",
    room="1 KiB",
    file="a/b",
    given=Size.SMALL,
    hidden=3,
)
SERIALIZED = Serialized(blob=b"WVE9PQ==", settings='{"a": 1}', day="2026-01-02", money="5 EUR", card="4242")
SPRING = datetime(2026, 3, 7, 9)

CASES = {
    "a subclass": (Event, Charged(id=1, cents=5)),
    "subclasses in a list": (list[Event], [Event(id=1), Charged(id=2, cents=5)]),
    "a later member of a union": (Failed | Paid, Paid(order=1)),
    "twins in a union": (list[Paid | Twin], [Twin(order=1), Paid(order=1)]),
    "an enum beside text": (list[str | Size | Mode], ["small", Size.SMALL, Mode.FAST, "fast"]),
    "enums in fields of their base types": (Response, Response(HTTPStatus.OK, Mode.FAST)),
    "flags": (Rights, Rights.READ | Rights.WRITE),
    "classes in fields": (
        Log,
        Log(events=[Charged(id=1, cents=5)], last=Twin(order=1), size=Size.SMALL),
    ),
    "classes under Any in a field": (Log, Log(anything={"a": [Paid(order=1), Size.SMALL, Point(1)]})),
    "unset fields": (Failed, Failed(order=1)),
    "a field set to its default": (Failed, Failed(order=1, error=None)),
    "converting validators": (Price, Price(cents=1, title="R&D", tags="a,b")),
    "a model validator that changes": (list[Basket], [Basket(prices=[Price(cents=1)])]),
    "a pydantic dataclass": (Rate, Rate(0.5)),
    "a __post_init__": (Area, Area(2, 3)),
    "a dataclass's subclass": (dict[Point, frozenset[Point]], {Point3(1, 2): frozenset({Point3(3, 4)})}),
    "an __init__ and private attributes": (Ticket, ticket()),
    "ordinary fields": (Ordinary, ORDINARY),
    "serializers": (Serialized, SERIALIZED),
    "a model serializer": (Whole, Whole(n=1)),
    "extra fields": (Open, Open(more=Paid(order=1))),
    "a strict model": (Strict, Strict(at=SPRING, size=Size.SMALL, point=Point(1))),
    "a root model": (RootModel[list[Event]], RootModel[list[Event]]([Charged(id=1, cents=5)])),
    "a generic model": (Page[Event], Page[Event](items=[Charged(id=1, cents=5)])),
    "a bare generic model": (Page, Page[Event](items=[Charged(id=1, cents=5)])),
    "a deep tagged union": (Tree, nested(60)),
    "a named tuple": (Row, Row(1, Charged(id=1, cents=5))),
    "a named tuple under tuple": (tuple, urlparse("https://example.com/a")),
    "a named tuple with no home": (Holder, Holder(namedtuple("Pair", "a b")(1, 2))),
    "a typed dict": (Entry, {"event": Charged(id=1, cents=5)}),
    "a counter": (Counter[str], Counter("aab")),
    "a counter under dict": (dict[str, int], Counter("aab")),
    "an ordered dict": (dict[str, int], OrderedDict(b=1, a=2)),
    "a defaultdict": (dict[str, list[int]], defaultdict(list, a=[1])),
    "a defaultdict of constants": (Holder, Holder(defaultdict(lambda: defaultdict(lambda: 5)))),
    "a defaultdict of models": (
        defaultdict[str, Annotated[Log, Field(default_factory=Log)]],
        defaultdict(Log),
    ),
    "a bounded deque": (Holder, Holder(deque([1], 3))),
    "subclasses of built-in types": (
        Holder,
        Holder([UserId("a"), Tagged("t", a=1), Moment(2026, 1, 2, fold=1, tzinfo=UTC)]),
    ),
    "other mappings": (Holder, Holder([UserDict(a=1), MappingProxyType({"a": Decimal(1)})])),
    "a URL": (HttpUrl, HttpUrl("https://example.com/a")),
    "a zone of zoneinfo": (datetime, SPRING.replace(tzinfo=ZoneInfo("America/New_York"))),
    "a zone of dateutil": (datetime, SPRING.replace(tzinfo=tz.gettz("America/New_York"))),
    "the local zone": (datetime, SPRING.replace(tzinfo=tz.tzlocal())),
    "a zone of pytz": (datetime, pytz.timezone("America/New_York").localize(SPRING)),
    "a zone of pendulum": (datetime, pendulum.datetime(2026, 3, 7, tz="America/New_York")),
    "an offset of pendulum": (datetime, pendulum.parse("2026-03-07T09:00+02:00")),
    "classes in a codec's parts": (Vector, Vector(Size.SMALL, Paid(order=1))),
    "a serializer for JSON alone": (Priced, Priced(money="5 EUR")),
    "a named offset": (datetime, SPRING.replace(tzinfo=timezone(timedelta(hours=1), "CET"))),
    "a codec of one's own": (list[Vector], [Vector(1, (2, 3))]),
    "a codec in a field": (Holder, Holder(Vector(1), Vector(2))),
}


def portrait(value):
    """All that a program could tell of it."""
    name = type(value).__qualname__
    if isinstance(value, BaseModel):
        fields = {key: part for key, part in value if not hasattr(type(value), key)}
        held = fields, sorted(value.model_fields_set), getattr(value, "__pydantic_private__", None)
        return name, portrait(list(held))
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return name, portrait(fields | getattr(value, "__dict__", {}))
    if isinstance(value, Mapping):
        default = value.default_factory() if getattr(value, "default_factory", None) else None
        items = [(portrait(key), portrait(part)) for key, part in value.items()]
        return name, items, portrait(default), getattr(value, "tag", None)
    if isinstance(value, list | tuple | deque | frozenset):
        return name, getattr(value, "_fields", getattr(value, "maxlen", None)), list(map(portrait, value))
    if isinstance(value, datetime):
        later = value + timedelta(days=1)
        return name, repr(value), later.isoformat(), later.tzname()
    return name, repr(value)
