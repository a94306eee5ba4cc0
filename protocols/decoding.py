"""The one decoder of values. A receiver gets the classes that it allows, and plain data for any other."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import msgpack
import msgspec
from msgspec import UNSET

from . import instances, models
from .class_paths import find_loaded
from .classes import Classes, annotations_of
from .extensions import ARRAY, BY_CODE, BY_TYPE, EMBEDDED_CODE, FORMAT_2_INSTANCE_CODE, INSTANCE_CODE
from .instances import Header, kind_of
from .known_records import KnownRecords
from .paths import Fields, NotRoundTrippable, fields_of, path_to, walk

MAX_EXTENSION_NESTING = 100
"""Models, tuples and sets inside each other."""
TEXT_ERRORS = "surrogatepass"  # file names that are not UTF-8 hold lone surrogates

_SHALLOW = 16
_SMALL_EXTENSIONS = {b"\xc7": 3, b"\xc8": 4}
"""The first byte of an extension type of under 64 KiB, and where its data starts."""
_SETS = (BY_TYPE[set], BY_TYPE[frozenset])

Resolve = Callable[[str], Any]


class Decoder:
    """With no arguments it gives plain data, and looks up no class."""

    def __init__(
        self,
        classes: Classes | None = None,
        *,
        takes_any: bool = False,
        resolve: Resolve | None = None,
        checks: bool = True,
        top: type | None = None,
    ) -> None:
        """`takes_any` allows each class that is loaded, and `resolve` each that it can import.

        That is only for what an actor stored itself. With `checks`, each record is held to its annotations.
        `top` is the class of the whole value, for which no other will do even with `takes_any`.
        """
        self.classes = classes
        self.takes_any = takes_any or (resolve is not None and classes is None)
        self.resolve = resolve
        self.checks = checks
        self.top = top
        self.is_for_fields = resolve is not None
        """What it gives is not validated again, so nothing converts a subclass to its base."""
        self._found: dict[bytes, tuple[Header, Any]] = {}
        self._was_plain = True
        """The last value had only msgpack's own types, so the next is likely to."""

    def decode(self, data: bytes) -> Any:
        """Bad input raises almost any `Exception`."""
        return self.read(data)[0]

    def read(self, data: bytes, known: KnownRecords | None = None) -> tuple[Any, Reading]:
        # msgspec takes a fifth of the time. It has a type of its own for the extension that 0xFF names.
        if self._was_plain and 0xFF not in data:
            try:
                return _unpack_plain(data), _UNEVENTFUL
            except Exception:
                self._was_plain = False
        start = _SMALL_EXTENSIONS.get(data[:1])
        if start and (value := self._read_flat_model(data, start)) is not None:
            return value, _AS_DICT if self is PLAIN else _AS_MODEL
        reading = Reading(self, 0, known=known)
        value = reading.unpack(data)
        self._was_plain = not reading.has_extensions
        if reading.has_instances:
            if reading.fault:
                reading.raise_fault(value)
            if reading.may_merge:
                again = Reading(self, 0, counts_keys=True)
                again.raise_fault(again.unpack(data))
        return value, reading

    def _read_flat_model(self, data: bytes, start: int) -> Any:
        """The usual message, a small model of msgpack's own types, in half the time. None for any other."""
        try:
            if data[start - 1] != INSTANCE_CODE or int.from_bytes(data[1 : start - 1]) != len(data) - start:
                return None
            end = data.index(0, start)
            header, cls = self.find(data[start:end])
            fields = msgpack.unpackb(data[end + 1 :], max_ext_len=0)
        except ValueError:
            return None
        if header.kind != "record" or type(fields) is not dict:
            return None
        if cls and self.checks and (self.top is None or cls is self.top):
            return models.restore_simple(cls, fields, models.NO_EXTRAS)
        return fields if self is PLAIN else None

    def find(self, text: bytes) -> tuple[Header, Any]:
        """The header, and the class that it names if that is allowed here."""
        if (found := self._found.get(text)) is None:
            header = instances.read_header(text)
            found = header, self._find(header)
            # A class that is not known may be loaded later.
            is_final = found[1] is not None or (self is PLAIN and header.kind != "registered")
            if is_final and len(self._found) < 1024:
                self._found[text] = found
        return found

    def _find(self, header: Header) -> Any:
        classes = self.classes
        if classes and (cls := classes.find(header)):
            return cls
        if header.kind == "registered" and not self.resolve:
            cls = find_loaded(header.name)
            return cls if isinstance(cls, type) and cls in instances.codecs else None
        # A subclass of a built-in type will do wherever that type will.
        is_like_builtin = classes is not None and (
            header.kind in ("subclass", "tuple")
            or (self.is_for_fields and instances.BUILT_IN in header.bases)
        )
        is_lazy = self.resolve and classes and classes.base_of(header)
        if not (self.takes_any or is_like_builtin or is_lazy or header.kind == "registered"):
            return None
        for name in dict.fromkeys((header.name, header.name.partition("[")[0])):
            cls = find_loaded(name) if instances.STAND_IN in header.bases else self.look_up(name)
            if isinstance(cls, type) and kind_of(cls) == header.kind:
                return cls if header.kind != "subclass" or self.takes_any or _is_builtin(cls) else None
        return None

    def look_up(self, name: str) -> Any:
        if (found := find_loaded(name)) is None and self.resolve and not ("<" in name or "[" in name):
            with contextlib.suppress(ImportError):
                found = self.resolve(name)
        return found


def _is_builtin(cls: type) -> bool:
    return any(base.__module__ in ("builtins", "datetime", "decimal") for base in cls.__mro__[:-1])


def _refuse_extension(code: int, data: memoryview) -> NoReturn:
    raise ValueError


PLAIN = Decoder()
_unpack_plain = msgspec.msgpack.Decoder(ext_hook=_refuse_extension).decode


@functools.lru_cache(maxsize=1024)
def _decoder_inside(cls: Any, resolve: Resolve | None) -> Decoder:
    """For the fields of a record. It is to arrive equal, so a field that takes anything keeps its class."""
    classes = Classes(annotations_of(cls))
    # What is no field has no annotation to go by.
    has_more = getattr(cls, "__private_attributes__", None) or hasattr(cls, "__post_init__")
    decoder = Decoder(classes, takes_any=classes.is_open or bool(has_more), resolve=resolve)
    decoder.is_for_fields = True
    return decoder


@functools.cache
def _decoder_of_parts(resolve: Resolve | None) -> Decoder:
    return Decoder(takes_any=True, resolve=resolve)


Loss = tuple[Any, str]
"""A value that has become plain data, and why."""


class Reading:
    """One use of a decoder, and what it met."""

    fault: tuple[object, Exception] | None = None
    """The first failure, and what stands in its place so that the path to it can be found."""
    losses: list[Loss] | None = None
    dropped: tuple[str, ...] = ()
    """The fields that a record had, and that its class here lacks."""
    has_extensions = has_instances = may_merge = is_converted = False
    _unknown_class: Header | None = None
    is_eventful = False
    """It may have met a fault, a loss, a merge, a conversion or a dropped field."""

    def __init__(
        self, decoder: Decoder, depth: int, counts_keys: bool = False, known: KnownRecords | None = None
    ) -> None:
        self._decoder = decoder
        self._depth = depth
        self._counts_keys = counts_keys
        self._known = known
        self._records = known.of(decoder) if known else None

    def unpack(self, data: bytes | memoryview) -> Any:
        pairs = _whole_dict if self._counts_keys else None
        try:
            if self._depth < _SHALLOW:
                return msgpack.unpackb(
                    data,
                    ext_hook=self._hook,
                    object_pairs_hook=pairs,
                    strict_map_key=False,
                    unicode_errors=TEXT_ERRORS,
                )
            # `unpackb` takes 40 KB of C stack for each level, where this keeps it on the heap.
            unpacker = msgpack.Unpacker(
                ext_hook=self._hook,
                object_pairs_hook=pairs,
                strict_map_key=False,
                unicode_errors=TEXT_ERRORS,
                max_buffer_size=len(data),
            )
            unpacker.feed(data)
            return unpacker.unpack()
        except TypeError as error:
            if self._unknown_class and "unhashable" in str(error):
                why = f"a key or a set's member cannot become a dict, and {_unknown(self._unknown_class)}"
                raise NotRoundTrippable(why) from None
            raise

    def raise_fault(self, value: Any) -> None:
        if self.fault:
            place, error = self.fault
            path = path_to(place, value) or ""
            if isinstance(error, NotRoundTrippable):
                raise NotRoundTrippable(str(error), path + error.path) from error.__cause__
            raise NotRoundTrippable(str(error), path) from error

    def raise_loss(self, value: Any, converted: Any = None) -> None:
        """If `value` holds plain data in place of an instance. What is in `converted` has become one."""
        if self.losses:
            mended = {id(part) for _, part in walk(converted)}
            lost = {id(plain): why for plain, why in self.losses if id(plain) not in mended}
            for path, part in walk(value) if lost else ():
                if id(part) in lost:
                    raise NotRoundTrippable(lost[id(part)], path)

    def _hook(self, code: int, data: bytes) -> Any:
        self.has_extensions = True
        if self._records and code == INSTANCE_CODE and (record := self._records[0].get(data)) is not None:
            self.has_instances, self._records[1][data] = True, record
            return record
        self._depth += 1
        try:
            if self._depth > MAX_EXTENSION_NESTING * 2:  # what is passed on unread adds to the sender's depth
                raise ValueError("extension types are nested too deep")
            if code == INSTANCE_CODE:
                return self._instance(data)
            if extension := BY_CODE.get(code):
                value = extension.restore(
                    flat := (self._unpack_whole if extension is ARRAY else self.unpack)(data)
                )
                # Plain validation would make a dict of a Counter, and round one of NumPy's integers.
                self.has_instances |= type(flat) is dict or extension is ARRAY
                if self._counts_keys and extension in _SETS and len(value) < len(flat):
                    raise _merged("members", flat)
                return value
            if code == EMBEDDED_CODE:
                return self.unpack(data)
            if code == FORMAT_2_INSTANCE_CODE:
                return _restore_format_2(self._decoder, *self.unpack(data))
            return msgpack.ExtType(code, data)
        finally:
            self._depth -= 1

    def _unpack_whole(self, data: bytes | memoryview) -> Any:
        """The parts of a value that has no annotations for them, which are to keep their classes too."""
        reading = Reading(_decoder_of_parts(self._decoder.resolve), self._depth)
        reading.raise_fault(parts := reading.unpack(data))
        if self._decoder is not PLAIN:
            reading.raise_loss(parts)
        return parts

    def _instance(self, data: bytes) -> Any:
        self.has_instances = True
        end = data.index(0)
        (header, cls), body = self._decoder.find(data[:end]), memoryview(data)[end + 1 :]
        try:
            match header.kind:
                case "record" | "root":
                    if cls and (top := self._decoder.top) and self._depth == 1 and not issubclass(cls, top):
                        cls = None
                    return self._record(cls, body, data) if cls else self._plain_record(header, body)
                case "tuple":
                    names, items = self.unpack(body)
                    if cls and list(cls._fields) != names:
                        return cls(**{k: v for k, v in zip(names, items, strict=True) if k in cls._fields})
                    return tuple.__new__(cls or instances.tuple_class(header.name, tuple(names)), items)
                case "defaultdict":
                    return self._defaultdict(*self.unpack(body))
                case "subclass":
                    return self._subclass(header, cls, *self.unpack(body))
                case "text" if cls is None and self._decoder.is_for_fields:
                    cls = found if isinstance(found := find_loaded(header.name), type) else None
                    cls = cls if cls and kind_of(cls) == "text" else None
            flat = self._unpack_whole(body) if cls else self.unpack(body)
            if cls is None:
                self.may_merge |= header.kind == "enum"
                return self._convert(flat, header)
            return instances.codecs[cls].decode(flat) if header.kind == "registered" else cls(flat)
        except RecursionError:
            raise
        except Exception as error:
            self.fault, self.is_eventful = self.fault or (object(), error), True
            return self.fault[0]

    def _record(self, cls: Any, body: memoryview, data: bytes) -> Any:
        decoder = self._decoder
        inside = _decoder_inside(cls, decoder.resolve) if decoder.checks else decoder
        reading = Reading(inside, self._depth, self._counts_keys, self._known)
        fields, extras = _split(reading.unpack(body))
        is_usual = decoder.checks and not reading.is_eventful
        if is_usual and (record := models.restore_simple(cls, fields, extras)) is not None:
            return self._remember(data, record)
        self.is_eventful = True
        if reading.fault:
            reading.raise_fault(Fields(fields))
        record, converted = models.restore(cls, fields, extras, checks=decoder.checks)
        if reading.losses:
            mended = {*converted, *extras.unvalidated} & fields.keys()
            kept = fields.keys() & (fields_of(record) or {}).keys()
            reading.raise_loss(
                Fields({name: fields[name] for name in kept}), [fields[name] for name in mended]
            )
        dropped = [f".*{path}" for path in reading.dropped]
        if not fields.keys() <= models.field_names(cls) and "extra" not in getattr(cls, "model_config", ()):
            dropped += [f".{name}" for name in fields.keys() - models.field_names(cls)]
        if dropped:
            self.dropped = tuple({*self.dropped, *dropped})
        self.may_merge |= reading.may_merge
        self.is_converted |= bool(converted) or reading.is_converted
        is_whole = not (converted or dropped or reading.losses or reading.may_merge or reading.is_converted)
        return self._remember(data, record) if is_whole else record

    def _remember(self, data: bytes, record: Any) -> Any:
        if self._records and len(data) <= KnownRecords.LARGEST_BYTES:
            self._records[1][data] = record
        return record

    def _plain_record(self, header: Header, body: memoryview) -> Any:
        classes = self._decoder.classes
        if classes and (base := classes.base_of(header)):
            raise NotRoundTrippable(f"{_unknown(header)}, or send a {base.__name__}, which it derives from")
        fields, extras = _split(self.unpack(body))
        plain = fields["root"] if header.kind == "root" else fields
        return self._convert(plain if extras.shown is UNSET else extras.shown, header)

    def _subclass(self, header: Header, cls: Any, plain: Any, attributes: dict[str, Any] | None) -> Any:
        if cls and attributes is not None:
            with contextlib.suppress(TypeError, AttributeError):
                return instances.build_subclass(cls, plain, attributes)
        self.is_eventful = True
        self.may_merge |= isinstance(plain, Hashable)  # it may have had an equality of its own
        if not self._decoder.resolve:
            return plain  # the receiver's annotation asks for no more
        base = type(plain).__name__
        return self._lose(plain, f"a {_short(header)} would come back as a {base}. Make it a {base} first")

    def _defaultdict(self, items: dict[Any, Any], factory: list[Any]) -> Any:
        decoder, (how, what) = self._decoder, factory
        if how == "builtin":
            return defaultdict(what and instances.FACTORIES[what], items)
        if how == "constant":
            return defaultdict(instances.Constant(what, decoder.decode), items)
        if what and decoder.resolve:
            found = decoder.look_up(what)
        else:
            found = what and decoder.find(f"record\n{what}".encode())[1]
        why = "its default_factory cannot be found by name. Use a class, or a constant such as `lambda: 0`"
        return defaultdict(found, items) if callable(found) else self._lose(items, why)

    def _convert(self, plain: Any, header: Header) -> Any:
        """An annotation that does not allow its class asks for whatever its plain data makes."""
        self.is_converted = self.is_eventful = True
        self._unknown_class = header
        return self._lose(plain, _unknown(header)) if self._decoder.takes_any else plain

    def _lose(self, plain: Any, why: str) -> Any:
        self.losses, self.is_eventful = self.losses or [], True
        self.losses.append((plain, why))
        return plain


_UNEVENTFUL, _AS_MODEL, _AS_DICT = Reading(PLAIN, 0), Reading(PLAIN, 0), Reading(PLAIN, 0)
_AS_MODEL.has_instances = _AS_DICT.has_instances = _AS_DICT.is_converted = True


def _short(header: Header) -> str:
    return header.name.partition(":")[2]


@functools.lru_cache(maxsize=256)
def _unknown(header: Header) -> str:
    if "<locals>" in header.name:
        return f"its class {_short(header)} is defined inside a function. Move it to the top of a module"
    if header.kind == "registered":
        return f"its class {header.name} has no codec here. Import the module that registers one"
    return f"its class {header.name} is not known here. Import it where the value is received"


def _split(body: Any) -> tuple[dict[str, Any], models.Extras]:
    return (body, models.NO_EXTRAS) if type(body) is dict else (body[0], models.Extras(**body[1]))


def unpack_shallow(data: bytes) -> Any:
    """With every extension type left unread."""
    return msgpack.unpackb(data, strict_map_key=False, unicode_errors=TEXT_ERRORS)


def split_record(data: bytes) -> tuple[bytes, dict[str, Any], dict[str, Any]] | None:
    """If `data` is a record: its header, and its fields and extras as `unpack_shallow` gives them."""
    top = unpack_shallow(data)
    while isinstance(top, msgpack.ExtType) and top.code == EMBEDDED_CODE:
        top = unpack_shallow(top.data)
    if not (
        isinstance(top, msgpack.ExtType) and top.code == INSTANCE_CODE and top.data.startswith(b"record\n")
    ):
        return None
    header, end, packed = top.data.partition(b"\0")
    body = unpack_shallow(packed)
    return (header + end, body, {}) if type(body) is dict else (header + end, body[0], body[1])


def _restore_format_2(decoder: Decoder, path: str, plain: Any) -> Any:
    if decoder.resolve is None:
        return plain
    cls = decoder.resolve(path)
    if issubclass(cls, enum.Enum):
        return cls(plain)
    if dataclasses.is_dataclass(cls):
        return models.restore(cls, plain, models.NO_EXTRAS, checks=False)[0]
    return models.validate(cls.__pydantic_validator__.validate_python, plain, cls.__pydantic_core_schema__)


def _whole_dict(pairs: Any) -> dict[Any, Any]:
    pairs = list(pairs)
    if len(whole := dict(pairs)) < len(pairs):
        raise _merged("keys", [key for key, _ in pairs])
    return whole


def _merged(what: str, parts: list[Any]) -> NotRoundTrippable:
    ((twin, _),) = Counter(parts).most_common(1)
    return NotRoundTrippable(
        f"two of its {what} would both arrive as {twin!r:.60}, since the receiver's annotation does not "
        f"name their class. Name it there, or use {what} of one type"
    )
