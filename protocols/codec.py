"""Payloads as msgpack. A value arrives equal or is refused here, in the sender, by the name of its field.

Models and dataclasses travel as dicts and enums as their values; the receiver's annotation rebuilds them.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import msgpack
import msgspec

from . import models
from .errors import InvalidMessage
from .extensions import BY_CODE, BY_TYPE, EXTENSIONS, INSTANCE_CODE
from .models import Unfaithful
from .naming import class_path

MAX_PAYLOAD_BYTES = 100 * 2**20
MAX_NESTING = 1000
"""Lists and dicts this deep always travel. msgpack refuses them a few levels further on."""
MAX_EXTENSION_NESTING = 32
"""Tuples and sets inside each other. Each level costs the decoder 40 KB of C stack."""

_TEXT = "surrogatepass"  # file names that are not UTF-8 hold lone surrogates
_BASES: tuple[Any, ...] = (list, bytes, int, float)
_FLAT = frozenset({str, bytes, int, float, bool, type(None)})
_SETS = (BY_TYPE[set], BY_TYPE[frozenset])
_SECRETS = ("Secret", "SecretStr", "SecretBytes")

Resolver = Callable[[str], Any]


class _Encoder:
    """A packer for one depth of extension types, since a packer cannot be re-entered."""

    def __init__(self, keep_classes: bool, outer: _Encoder | None = None) -> None:
        self._keep_classes = keep_classes
        self._depth: int = outer._depth + 1 if outer else 0
        self._outermost: _Encoder = outer._outermost if outer else self
        self.may_merge = False
        """Something that can be a key was packed as a value that it does not equal, as a plain enum is."""
        self._inner: _Encoder | None = None
        self.pack = msgpack.Packer(default=self._convert, strict_types=True, unicode_errors=_TEXT).pack

    def _convert(self, value: Any) -> Any:
        if extension := BY_TYPE.get(type(value)):
            return self._extend(extension.code, extension.flatten(value))
        plain = _plain(value)
        if self._keep_classes and _is_instance(value) and (path := class_path(type(value))):
            return self._extend(INSTANCE_CODE, [path, _own_fields(value, plain)])
        if plain is not value:
            if dataclasses.is_dataclass(value):
                models.check_dataclass(value, plain)
            if isinstance(value, Hashable) and (type(plain) is dict or plain != value):
                self._outermost.may_merge = True
            # The packer converts only once, and an enum's value or a root model may need it again.
            return plain if _is_native(plain) else self._convert(plain)
        for extension in EXTENSIONS:
            if isinstance(value, extension.type):
                self._outermost.may_merge |= _has_own_equality(type(value), extension.type)
                return self._extend(extension.code, extension.flatten(value))
        raise Unfaithful(
            f"the type {type(value).__name__} cannot be encoded. Send plain data, a dataclass or a model"
        )

    def _extend(self, code: int, flat: Any) -> msgpack.ExtType:
        if self._depth >= MAX_EXTENSION_NESTING:
            raise Unfaithful(f"tuples and sets are nested over {MAX_EXTENSION_NESTING} deep. Use lists")
        if BY_CODE.get(code) in _SETS and any(map(_has_fields, flat)) and not self._keep_classes:
            raise Unfaithful("a set of models cannot be encoded, as each travels as a dict. Use a list")
        self._inner = self._inner or _Encoder(self._keep_classes, self)
        return msgpack.ExtType(code, self._inner.pack(flat))

    def refuse_merges(self, data: bytes) -> None:
        """The packer does not say whether a value is a key, so this reads what it has packed."""
        self.may_merge = False
        _unpack_whole(data)


def _unpack_whole(data: bytes) -> Any:
    return msgpack.unpackb(
        data,
        object_pairs_hook=_whole_dict,
        ext_hook=_whole_extension,
        strict_map_key=False,
        unicode_errors=_TEXT,
    )


def _whole_dict(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    try:
        whole = dict(pairs)
    except TypeError:
        raise Unfaithful("a model cannot be a key, as it travels as a dict. Use a list of pairs") from None
    if len(whole) < len(pairs):
        raise _merged("keys", [key for key, _ in pairs])
    return whole


def _whole_extension(code: int, data: bytes) -> Any:
    if (extension := BY_CODE.get(code)) is None:
        if code == INSTANCE_CODE:
            _unpack_whole(data)
        return msgpack.ExtType(code, data)
    whole = extension.restore(flat := _unpack_whole(data))
    if extension in _SETS and len(whole) < len(flat):
        raise _merged("members", flat)
    return whole


def _merged(what: str, parts: list[Any]) -> Unfaithful:
    ((twin, _),) = Counter(parts).most_common(1)
    return Unfaithful(
        f"two of its {what} would both arrive as {twin!r:.60}, since an enum travels as its value "
        f"and a subclass as its base. Use {what} of one type"
    )


def _has_own_equality(cls: Any, base: Any) -> bool:
    return cls.__eq__ is not base.__eq__


def _has_fields(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_has_fields, value))
    return models.is_model(value) or dataclasses.is_dataclass(value)


def _is_instance(value: Any) -> bool:
    return isinstance(value, enum.Enum) or models.fields_of(value) is not None


def _own_fields(value: Any, plain: Any) -> Any:
    return plain if models.is_model(value) or isinstance(value, enum.Enum) else models.fields_of(value)


def _is_native(value: Any) -> bool:
    if type(value) is int:
        return -(2**63) <= value < 2**64
    return value is None or type(value) in (dict, list, str, bytes, float, bool)


def _plain(value: Any) -> Any:
    """What stands for a model, an enum or a subclass of a built-in type; else the value itself."""
    if models.is_model(value):
        return models.dump(value)
    if isinstance(value, enum.Enum):
        return value.value
    if (fields := models.fields_of(value)) is not None:
        return fields
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return str.__str__(value)
    for base in _BASES:
        if isinstance(value, base):
            return base(value)
    if any(cls.__name__ in _SECRETS for cls in type(value).__mro__):
        raise Unfaithful(
            "a secret would be stored in the journal as plain text. "
            "Pass it through the environment, or send get_secret_value() if that is what you want"
        )
    if models.is_address(value):
        raise Unfaithful(f"a {type(value).__name__} travels only in a model field of that type. Send str(it)")
    return value


_idle_encoders: tuple[list[_Encoder], list[_Encoder]] = ([], [])


def encode(value: Any, name: str = "payload", *, keep_classes: bool = False) -> bytes:
    """Encode `value`, or raise `InvalidMessage` with the path from `name` to the part at fault."""
    idle = _idle_encoders[keep_classes]
    try:
        encoder = idle.pop()  # taken, not shared: another thread may run inside `_convert`
    except IndexError:
        encoder = _Encoder(keep_classes)
    try:
        dump = None if keep_classes else models.simple_dumpers.get(type(value))
        plain = dump(value, by_alias=False, round_trip=True, warnings=False) if dump else value
        if type(plain) in _FLAT or (type(plain) is dict and _FLAT.issuperset(map(type, plain.values()))):
            data: bytes = encoder.pack(plain)
        else:
            # msgpack packs one level more than it unpacks. The list takes that level up, and costs a copy.
            data = encoder.pack([plain])[1:]
        if encoder.may_merge:
            encoder.refuse_merges(data)
    except Exception as error:
        raise InvalidMessage(_explain(value, name, error, keep_classes)) from None
    if len(data) <= 2**21:
        idle.append(encoder)  # a larger one has grown its buffer, and is let go
    elif len(data) > MAX_PAYLOAD_BYTES:
        raise InvalidMessage(
            f"{_largest_part(value, name)} makes the value {len(data):,} bytes, over the limit of "
            f"{MAX_PAYLOAD_BYTES // 2**20} MiB. Write it to a file and send the path."
        )
    return data


def decode(data: bytes) -> Any:
    """Decode plain data. Bad input raises almost any `Exception`."""
    # msgspec is three times as quick, but reads msgpack's own timestamps (type 0xff) as datetimes.
    if 0xFF not in data:
        try:
            return _decode_quickly(data)
        except Exception:
            pass  # it refuses lone surrogates and deep nesting, which msgpack carries
    return msgpack.unpackb(data, ext_hook=_restore_plain, strict_map_key=False, unicode_errors=_TEXT)


def decode_classes(data: bytes, resolve: Resolver) -> Any:
    """Decode what was encoded with `keep_classes`. `resolve` finds a class by "module:Class"."""
    return _unpack(data, 0, resolve)


def _unpack(data: bytes, depth: int, resolve: Resolver | None) -> Any:
    hook = functools.partial(_restore, depth + 1, resolve)
    return msgpack.unpackb(data, ext_hook=hook, strict_map_key=False, unicode_errors=_TEXT)


def _restore(depth: int, resolve: Resolver | None, code: int, data: bytes) -> Any:
    if depth > MAX_EXTENSION_NESTING:
        raise ValueError("extension types are nested too deep")
    if extension := BY_CODE.get(code):
        return extension.restore(_unpack(data, depth, resolve))
    if code != INSTANCE_CODE:
        return msgpack.ExtType(code, data)
    path, plain = _unpack(data, depth, resolve)
    return _rebuild(resolve(path), plain) if resolve else plain


_restore_plain = functools.partial(_restore, 1, None)
_decode_quickly = msgspec.msgpack.Decoder(
    ext_hook=lambda code, data: _restore_plain(code, bytes(data))
).decode


def _rebuild(cls: Any, plain: Any) -> Any:
    if issubclass(cls, enum.Enum):
        return cls(plain)
    if not dataclasses.is_dataclass(cls):
        return models.rebuild(cls, plain)
    instance = object.__new__(cls)  # type: ignore[arg-type]  # its __post_init__ has run once already
    for name, value in plain.items():
        object.__setattr__(instance, name, value)
    return instance


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if (fields := models.fields_of(value)) is not None:
        yield from ((f".{name}", part) for name, part in fields.items())
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield f"[{key!r:.60}]", part
            yield f" (the key {key!r:.60})", key
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))


def _explain(value: Any, path: str, error: Exception, keep_classes: bool) -> str:
    """Follow the parts that fail alone, down to the one at fault."""
    encoder = _Encoder(keep_classes)
    for _ in range(8):
        for step, part in _parts(value):
            try:
                data = encoder.pack([part])
                if encoder.may_merge:
                    encoder.refuse_merges(data[1:])
            except Exception as inner:
                value, path, error = part, path + step, inner
                break
        else:
            break
    if isinstance(error, Unfaithful):
        return f"{path}{error.path}: {error}."
    if isinstance(error, RecursionError) or "recursion limit" in str(error):
        return f"{path}: it is nested over {MAX_NESTING:,} deep, or holds itself. Flatten it."
    return f"{path}: it cannot be encoded ({type(error).__name__}: {error})."


def _largest_part(value: Any, path: str) -> str:
    pack = _Encoder(keep_classes=False).pack
    for _ in range(4):
        heavy = next((item for item in _parts(value) if len(pack(item[1])) > MAX_PAYLOAD_BYTES // 2), None)
        if heavy is None:
            break
        path, value = path + heavy[0], heavy[1]
    return path
