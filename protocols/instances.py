"""Values that travel with the name of their class: how each is taken apart, and put together unchanged."""

from __future__ import annotations

import builtins
import enum
import functools
import types
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Literal, NamedTuple, TypeVar

from .class_paths import name_of
from .extensions import EXTENSIONS
from .paths import fields_of, is_model, is_record_class

T = TypeVar("T")

Kind = Literal["record", "root", "enum", "tuple", "text", "defaultdict", "subclass", "registered"]
"""The journal stores these. A record is a model or a dataclass, and a root is a `RootModel`."""

FLAT = frozenset({str, bytes, int, float, bool, type(None)})
FACTORIES: dict[str, type] = {
    cls.__name__: cls
    for cls in (int, float, str, bytes, bool, list, dict, set, tuple, Counter, OrderedDict, deque, Decimal)
}
"""The factories of a `defaultdict` that travel by name."""

BUILT_IN = "builtins"
"""Among an enum's bases: its members are text or numbers too."""
STAND_IN = "?"
"""Among a header's bases: its name came from another process, and so is never to be imported."""

_IMMUTABLE = (str, bytes, int, float, complex, tuple, frozenset, Decimal)
_MUTABLE = (Counter, OrderedDict, list, dict, set, deque)
_CLOCKS = (datetime, date, time, timedelta)
_BASES: tuple[Any, ...] = (str, bytes, int, float, *(extension.type for extension in EXTENSIONS), list, dict)


class Codec(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


codecs: dict[type, Codec] = {}


def register_codec(cls: type[T], encode: Callable[[T], Any], decode: Callable[[Any], T]) -> None:
    """Let a type of your own travel. `encode` gives any value that travels, and `decode` takes it back.

    Call it where the class is defined, so that each process that has the class has its codec.
    """
    if not (isinstance(cls, type) and callable(encode) and callable(decode)):
        raise TypeError("register_codec takes a class and two functions: (Money, str, Money.parse).")
    if cls in FLAT or cls in _BASES:
        raise TypeError(f"{cls.__name__} travels already, and its encoding is fixed. Register a subclass.")
    codecs[cls] = Codec(encode, decode)


class Header(NamedTuple):
    kind: str
    name: str
    bases: tuple[str, ...] = ()
    """Of a record. They tell a subclass that the receiver lacks from a class that is merely alike."""


def header_of(cls: type, kind: Kind) -> bytes:
    bases = [base for base in cls.__mro__[1:] if is_record_class(base)] if kind in ("record", "root") else []
    names = [name_of(base) for base in bases if not base.__module__.startswith("pydantic.")]
    names += [BUILT_IN] * (kind == "enum" and issubclass(cls, str | int))
    names += [STAND_IN] * (STAND_IN in vars(cls))
    return "\n".join([kind, name_of(cls), *names]).encode(errors="replace") + b"\0"


def read_header(data: bytes) -> Header:
    kind, name, *bases = data.decode().split("\n")
    return Header(kind, name, tuple(bases))


def kind_of(cls: Any) -> Kind | None:
    if cls in codecs:
        return "registered"
    if issubclass(cls, enum.Enum):
        return "enum"
    if is_record_class(cls):
        return "root" if getattr(cls, "__pydantic_root_model__", False) else "record"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "tuple"
    if cls is defaultdict:
        return "defaultdict"
    if _is_address(cls):
        return "text"
    return "subclass" if issubclass(cls, (*_BASES, Mapping)) and cls not in _BASES else None


def _is_address(cls: type) -> bool:
    """A URL or an IP address, which is made again from its text."""
    names = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__}
    return not names.isdisjoint(
        ("ipaddress._IPAddressBase", "pydantic._BaseUrl", "pydantic._BaseMultiHostUrl", "pydantic_core.Url")
    )


# Records


def private_of(record: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Its attributes that are no fields, less those that it makes again on demand."""
    cls, held = type(record), getattr(record, "__dict__", {})
    private = dict(getattr(record, "__pydantic_private__", None) or {}) if is_model(record) else {}
    if not held.keys() <= fields.keys():
        private |= {name: held[name] for name in held.keys() - fields.keys() if _is_private(cls, name)}
    return dict(sorted(private.items()))


def _is_private(cls: type, name: str) -> bool:
    """Nor may a name on the wire hide a method or a property."""
    return not (name.startswith("__") or hasattr(type(getattr(cls, name, None)), "__get__"))


def build_record(cls: Any, fields: dict[str, Any], unset: Any = (), private: Any = None) -> Any:
    """Runs none of the class's code, since that ran when the original was made."""
    record, put = object.__new__(cls), object.__setattr__
    if not hasattr(cls, "__pydantic_fields_set__"):
        for name, value in fields.items():
            put(record, name, value)
    else:
        known, extra = cls.__pydantic_fields__, None
        put(record, "__pydantic_fields_set__", fields.keys() - unset)
        if cls.model_config.get("extra") == "allow":
            extra = {name: value for name, value in fields.items() if name not in known}
            fields = {name: value for name, value in fields.items() if name in known}
        put(record, "__dict__", fields)
        if not cls.__pydantic_root_model__:
            put(record, "__pydantic_extra__", extra)
        if cls.__private_attributes__ or not cls.__pydantic_root_model__:
            put(record, "__pydantic_private__", {} if cls.__private_attributes__ else None)
    if private:
        set_private(record, private)
    return record


def set_private(record: Any, private: dict[str, Any]) -> None:
    declared = getattr(type(record), "__private_attributes__", ())
    for name, value in private.items():
        if name in declared:
            record.__pydantic_private__[name] = value
        elif hasattr(record, "__dict__") and _is_private(type(record), name):
            vars(record)[name] = value


def unset_of(record: Any, fields: dict[str, Any]) -> list[str]:
    given = record.__pydantic_fields_set__ if is_model(record) else fields
    return [name for name in fields if name not in given]


def clone(value: Any) -> Any:
    """A copy for code that may change it. Unlike `deepcopy`, it shares what is no container, as a lock is."""
    cls = type(value)
    if cls in FLAT:
        return value
    if cls is list or cls is tuple:
        return cls(map(clone, value))
    if cls in (dict, defaultdict, OrderedDict, Counter):
        copy = value.copy()
        dict.update(copy, {key: clone(part) for key, part in value.items()})
        return copy
    if (fields := fields_of(value)) is not None and not isinstance(value, enum.Enum):
        return build_record(cls, clone(fields), unset_of(value, fields), clone(private_of(value, fields)))
    return value.copy() if cls in (set, deque) else value


# Named tuples, and other subclasses of built-in types


@functools.lru_cache(maxsize=256)
def tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    """Stands in for a named tuple's class where that is not known."""
    module, _, qualified = name.partition(":")
    cls: Any = namedtuple(qualified.rpartition(".")[2], fields, rename=True, module=module)  # type: ignore[misc]
    cls.__qualname__ = qualified  # so that it travels on under the first name
    setattr(cls, STAND_IN, True)
    return cls


def as_base(value: Any) -> Any:
    """The built-in value that it equals."""
    base = next((base for base in _BASES if isinstance(value, base)), dict)
    if base is str:
        return str.__str__(value)
    if extension := next((each for each in EXTENSIONS if each.type is base and base is not int), None):
        return extension.restore(extension.flatten(value))
    return base(value)


def attributes_of(value: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})


def build_subclass(cls: Any, plain: Any, attributes: dict[str, Any]) -> Any:
    """Raises `TypeError` for a class that keeps part of its state out of sight, as those written in C do."""
    base: Any = type(plain)
    if not issubclass(cls, base):
        value = object.__new__(cls)  # a mapping that is no dict, and so is all in its attributes
    elif base in _IMMUTABLE:
        value = base.__new__(cls, plain)
    elif base in _CLOCKS:
        value = base.__new__(cls, *plain.__reduce_ex__(4)[1])
    elif base in _MUTABLE and not issubclass(cls, defaultdict):
        value = base.__new__(cls)
        (dict if base is Counter else base).__init__(
            value, *((plain, plain.maxlen) if base is deque else [plain])
        )
    else:
        raise TypeError(cls)
    for name, part in attributes.items():
        if _is_private(cls, name) or isinstance(getattr(cls, name, None), types.MemberDescriptorType):
            object.__setattr__(value, name, part)
    return value


# The factories of a `defaultdict`


class Constant:
    """A factory that arrived as the value that it makes."""

    def __init__(self, data: bytes, decode: Callable[[bytes], Any]) -> None:
        self._data = data
        self._decode = decode

    def __call__(self) -> Any:
        return self._decode(self._data)

    def __deepcopy__(self, _: object) -> Constant:
        return self


def names_only_classes(factory: Any) -> bool:
    """Whether it is like `lambda: defaultdict(int)`, whose result no variable or function has a say in."""
    if isinstance(factory, functools.partial):
        return isinstance(factory.func, type)
    if not isinstance(factory, types.FunctionType) or factory.__closure__ or factory.__defaults__:
        return False
    scopes = [factory.__globals__, vars(builtins)]
    for name in factory.__code__.co_names:
        found = next((scope[name] for scope in scopes if name in scope), factory)
        if isinstance(found, types.ModuleType):
            scopes.insert(0, vars(found))
        elif not (isinstance(found, type | enum.Enum) or type(found) in FLAT):
            return False
    return True
