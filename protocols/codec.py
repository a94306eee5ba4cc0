"""Values as msgpack. A value arrives equal and of its class, or is refused by the name of its field.

Models, dataclasses and enums travel with the name of their class. `decoding.py` reads them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from datetime import datetime, time, tzinfo
from typing import Any

import msgpack

from . import arrays, instances, models, zones
from .class_paths import class_path
from .decoding import MAX_EXTENSION_NESTING, PLAIN, TEXT_ERRORS, Decoder, split_record, unpack_shallow
from .errors import InvalidMessage
from .extensions import ARRAY, BY_TYPE, EMBEDDED_CODE, INSTANCE_CODE, ZONE
from .instances import FLAT, Constant
from .paths import NotRoundTrippable, fields_of, is_equal, parts_of

MAX_PAYLOAD_BYTES = 100 * 2**20
MAX_NESTING = 1000
"""Lists and dicts this deep always travel. msgpack refuses them a few levels further on."""

_KEPT_BUFFER_BYTES = 2**18
_SECRETS = ("Secret", "SecretStr", "SecretBytes")

decode = PLAIN.decode


class Encoded:
    """A value that is passed on as it came, by code that does not have its classes."""

    __slots__ = ("data",)

    def __init__(self, data: bytes) -> None:
        self.data = data


def encode(value: Any, name: str = "payload") -> bytes:
    """Encode `value`, or raise `InvalidMessage` with the path from `name` to the part at fault."""
    try:
        data = value.data if type(value) is Encoded else _pack(value, 0)
    except Exception as error:
        raise InvalidMessage(_explain(value, name, error)) from None
    if len(data) > MAX_PAYLOAD_BYTES:
        raise InvalidMessage(
            f"{_largest_part(value, name)} makes the value {len(data):,} bytes, over the limit of "
            f"{MAX_PAYLOAD_BYTES // 2**20} MiB. Write it to a file and send the path."
        )
    return data


def decode_classes(data: bytes, resolve: Callable[[str], Any]) -> Any:
    """Decode a child's arguments. `resolve` imports a class by "module:Class"."""
    return Decoder(resolve=resolve, checks=False).decode(data)


def plain(value: Any) -> Any:
    """What a receiver that names no class would get."""
    return decode(encode(value))


def encoded_fields(data: bytes) -> dict[bytes, bytes]:
    """Of a record or a dict, without reading them. Of anything else, none."""
    fields = record[1] if (record := split_record(data)) else unpack_shallow(data)
    return {_pack(key, 0): _pack(part, 0) for key, part in fields.items()} if type(fields) is dict else {}


def replace_fields(data: bytes, old: Any, new: Any) -> bytes:
    """Encode `new`, which is the plain form `old` of `data` after a change.

    If `data` is a record, the fields that did not change stay as they were, with their classes.
    """
    if not (isinstance(old, dict) and isinstance(new, dict) and (record := split_record(data))):
        return encode(new)
    header, fields, extras = record
    kept = {key for key in new.keys() & old.keys() & fields.keys() if is_equal(old[key], new[key])}
    kept |= fields.keys() - old.keys() - new.keys()  # those that its serializers leave out
    extras = {
        "unset": [key for key in extras.get("unset", ()) if key in kept],
        "unvalidated": [*(new.keys() - kept), *extras.get("unvalidated", ())],
    } | {key: extras[key] for key in extras.keys() & {"private", "lost"}}
    body = _pack([new | {key: fields[key] for key in kept}, extras], 1)
    return _pack(msgpack.ExtType(INSTANCE_CODE, header + body), 0)


_idle_packers: list[list[Callable[[Any], bytes]]] = [[] for _ in range(MAX_EXTENSION_NESTING + 1)]
"""For each depth of extension types, since a packer cannot be re-entered."""


def _pack(value: Any, depth: int) -> bytes:
    if depth > MAX_EXTENSION_NESTING:
        raise NotRoundTrippable(
            f"it is nested over {MAX_EXTENSION_NESTING} deep, or holds itself. Flatten it"
        )
    idle = _idle_packers[depth]
    try:
        pack = idle.pop()  # taken, not shared: another thread may run inside `_convert`
    except IndexError:
        options: dict[str, Any] = {"strict_types": True, "unicode_errors": TEXT_ERRORS, "buf_size": 4096}
        pack = msgpack.Packer(default=functools.partial(_convert, depth + 1), **options).pack
    if FLAT.issuperset(map(type, value.values())) if type(value) is dict else type(value) is not list:
        data = pack(value)
    else:
        # msgpack packs one level more than it unpacks. The list takes that level up, and costs a copy.
        data = pack([value])[1:]
    if len(data) <= _KEPT_BUFFER_BYTES:
        idle.append(pack)  # a larger value has grown its buffer, which is freed with it
    return data


def _extension(code: int, data: bytes) -> msgpack.ExtType:
    return tuple.__new__(msgpack.ExtType, (code, data))  # its own constructor is slow


def _convert(depth: int, value: Any) -> msgpack.ExtType:
    cls: Any = type(value)
    if cls is Encoded:
        return _extension(EMBEDDED_CODE, value.data)
    code, header, flatten = _format_of(cls, cls in instances.codecs)
    return _extension(code, header + _pack(flatten(value, depth), depth))


@functools.lru_cache(maxsize=1024)
def _format_of(cls: Any, has_codec: bool) -> tuple[int, bytes, Callable[[Any, int], Any]]:
    """Its extension code, what goes before its parts, and the function that gives those."""
    library = ARRAY if arrays.format_of(cls) else ZONE if issubclass(cls, tzinfo) else None
    if not has_codec and (extension := BY_TYPE.get(cls, library)):
        return extension.code, b"", lambda value, _: extension.flatten(value)
    if kind := instances.kind_of(cls):
        flatten = _FLATTENERS[kind]
        if flatten is _flatten_record and models.is_only_fields(cls):
            flatten = functools.partial(_flatten_simple_model, len(cls.__pydantic_fields__))
        return INSTANCE_CODE, instances.header_of(cls, kind), flatten
    if any(base.__name__ in _SECRETS for base in cls.__mro__):
        raise NotRoundTrippable(
            "a secret would be stored in the journal as plain text. "
            "Pass it through the environment, or send get_secret_value() if that is what you want"
        )
    raise NotRoundTrippable(
        f"the type {cls.__name__} cannot be encoded. "
        "Send plain data, a dataclass or a model, or give the type a codec with bulkheads.register_codec"
    )


def can_travel(cls: type) -> bool:
    """Whether its instances can, or those of a subclass."""
    with contextlib.suppress(NotRoundTrippable):
        return cls in FLAT or cls in (list, dict) or bool(_format_of(cls, cls in instances.codecs))
    return any(map(can_travel, type.__subclasses__(cls)))


def _try_each(values: dict[str, Any], depth: int) -> dict[str, Encoded]:
    """Those that can be encoded."""
    encoded = {}
    for name, value in values.items():
        with contextlib.suppress(Exception):
            encoded[name] = Encoded(_pack(value, depth + 1))
    return encoded


def _flatten_simple_model(count: int, model: Any, depth: int) -> Any:
    """The same as `_flatten_record`, in a third of the time."""
    if len(fields := model.__dict__) != count:
        return _flatten_record(model, depth)
    if len(given := model.__pydantic_fields_set__) == count:
        return fields
    return [fields, {"unset": [name for name in fields if name not in given]}]


def _flatten_record(record: Any, depth: int) -> Any:
    fields, extras = fields_of(record) or {}, dict[str, Any]()
    if unset := instances.unset_of(record, fields):
        extras["unset"] = unset
    if private := instances.private_of(record, fields):
        extras["private"] = _try_each(private, depth)
        if len(extras["private"]) < len(private):
            extras["lost"] = True
    cls: Any = type(record)
    if models.serialized_fields(cls):
        extras["shown"] = _dump(record, "python")
    if special := models.fields_with_serializers(cls) & fields.keys():
        fields = _with_serializers(record, fields, extras, special, depth)
    return [fields, extras] if extras else fields


def _dump(record: Any, mode: str, **options: Any) -> Any:
    serializer = record.__pydantic_serializer__
    try:
        return serializer.to_python(
            record, mode=mode, by_alias=False, round_trip=True, warnings=False, **options
        )
    except (ValueError, TypeError) as error:
        raise NotRoundTrippable(f"{type(record).__name__} cannot be dumped: {error}") from None


def _with_serializers(
    record: Any, fields: dict[str, Any], extras: dict[str, Any], special: frozenset[str], depth: int
) -> dict[str, Any]:
    """A field that cannot travel as it is goes as its serializer gives it, if it can be made from that."""
    encoded = _try_each({name: fields[name] for name in special}, depth)
    fields, is_root = fields | encoded, instances.kind_of(type(record)) == "root"
    for name in sorted(special - encoded.keys()):
        for mode in ("python", "json"):
            with contextlib.suppress(Exception):  # the field then fails as it is, which names the cause
                dumped = _dump(record, mode) if is_root else _dump(record, mode, include={name})[name]
                data = _pack(dumped, depth + 1)
                given, trial = (fields_of(record) or {}) | {name: dumped}, models.Extras(unvalidated=[name])
                made = getattr(models.restore(type(record), given, trial, checks=False)[0], name)
                if is_equal(made, fields[name]) or _is_alike(made, fields[name]):
                    fields[name] = Encoded(data)
                    extras.setdefault("unvalidated", []).append(name)
                    break
    return fields


def _is_alike(first: Any, second: Any) -> bool:
    """For a class that does not say when two of its instances are equal."""
    return type(first) is type(second) and is_equal(*map(instances.attributes_of, (first, second)))


def _flatten_subclass(value: Any, depth: int) -> list[Any]:
    attributes = instances.attributes_of(value)
    encoded = _try_each(attributes, depth)
    base = instances.as_base(value)
    is_whole = len(encoded) == len(attributes) and _zone_class(base) is _zone_class(value)
    return [base, encoded if is_whole else None]


def _zone_class(value: Any) -> type:
    """As it would arrive. A subclass of `datetime` may work only with its library's own zones."""
    zone = value.tzinfo if isinstance(value, datetime | time) else None
    return type(zones.restore(zones.flatten(zone)) if zone and type(value) in BY_TYPE else zone)


def _flatten_factory(factory: Any, depth: int) -> list[Any]:
    if factory is None or instances.FACTORIES.get(getattr(factory, "__name__", "")) is factory:
        return ["builtin", factory and factory.__name__]
    if isinstance(factory, type):
        return ["named", class_path(factory)]
    if isinstance(factory, Constant) or instances.names_only_classes(factory):
        with contextlib.suppress(Exception):
            if (data := _pack(factory(), depth + 1)) == _pack(factory(), depth + 1):
                return ["constant", data]
    return ["named", class_path(factory) if hasattr(factory, "__qualname__") else None]


_FLATTENERS: dict[instances.Kind, Callable[[Any, int], Any]] = {
    "record": _flatten_record,
    "root": _flatten_record,
    "enum": lambda member, _: member.value,
    "tuple": lambda value, _: [list(value._fields), list(value)],
    "text": lambda value, _: str(value),
    "defaultdict": lambda value, depth: [dict(value), _flatten_factory(value.default_factory, depth)],
    "subclass": _flatten_subclass,
    "registered": lambda value, _: instances.codecs[type(value)].encode(value),
}


def _explain(value: Any, path: str, error: Exception) -> str:
    """Follow the parts that fail alone, down to the one at fault."""
    for _ in range(8):
        for step, part in parts_of(value):
            try:
                _pack(part, 0)
            except Exception as inner:
                value, path, error = part, path + step, inner
                break
        else:
            break
    if inspect.isawaitable(value):
        return f"{path}: {models.NOT_AWAITED}."
    if isinstance(error, NotRoundTrippable):
        return f"{path}{error.path}: {error}."
    if isinstance(error, RecursionError) or "recursion limit" in str(error):
        return f"{path}: it is nested over {MAX_NESTING:,} deep, or holds itself. Flatten it."
    return f"{path}: it cannot be encoded ({type(error).__name__}: {error})."


def _largest_part(value: Any, path: str) -> str:
    for _ in range(4):
        parts = parts_of(value)
        if (heavy := next((each for each in parts if _size(each[1]) > MAX_PAYLOAD_BYTES // 2), None)) is None:
            break
        path, value = path + heavy[0], heavy[1]
    return path


def _size(value: Any) -> int:
    try:
        return len(_pack(value, 0))
    except Exception:  # it travels by way of its field's serializer
        return 0
