"""One annotation, and how values get in and out through it. pydantic is imported only on use."""

from __future__ import annotations

import functools
import logging
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, Literal

from ...protocols import codec, models, validators
from ...protocols.classes import Classes
from ...protocols.decoding import PLAIN, Decoder, Reading
from ...protocols.dropped import DroppedKeys
from ...protocols.instances import FLAT, clone
from ...protocols.known_records import KnownRecords
from ...protocols.paths import NotRoundTrippable, is_record_class
from . import loading
from .annotations import has_type_variable, is_union
from .handlers import UPGRADES

log = logging.getLogger("bulkheads")

_MAX_WARNINGS = 100


class SchemaError(Exception):
    """A value does not fit its annotation. `reason` is what its dead letter will say."""

    def __init__(self, reason: str, text: str) -> None:
        super().__init__(text)
        self.reason = reason


class Validator:
    """Plain data is validated once: a payload where it arrives, and a reply before it leaves.

    So a reply that arrives, and state that is loaded, are only checked to be what the annotation says.
    """

    def __init__(self, annotation: Any, name: Literal["payload", "reply", "state"]) -> None:
        self.annotation = annotation
        self._name = name
        self._record_class = (
            annotation if isinstance(annotation, type) and is_record_class(annotation) else None
        )
        self._decoder = PLAIN
        self._validate: Callable[..., Any] | None = None
        self._mixed: dict[bool, Callable[..., Any]] = {}
        self._dropped: DroppedKeys | None = None
        self._warned_of: set[str] = set()
        self.takes_anything = annotation is Any or annotation is object
        if not self.takes_anything:
            self._schema = validators.schema_of(annotation)
            _refuse_what_cannot_travel(self._schema)
            self._validate = validators.build(self._schema, as_it_is=True)
            if name == "payload":
                self._dropped = DroppedKeys(self._schema) or None
        if name == "state":
            classes = Classes([annotation])
            self._decoder = Decoder(
                classes, takes_any=classes.is_open, resolve=loading.resolve, top=self._record_class
            )
        elif not self.takes_anything:
            self._decoder = Decoder(
                Classes([annotation]), takes_any=name == "reply" and has_type_variable(annotation)
            )
        self.takes_none = self.takes_anything or annotation is types.NoneType
        self.steps = _upgrades_of(annotation)
        self.version = len(self.steps) + 1

    def load(self, data: bytes, version: int) -> Any:
        """Decode, upgrade and validate. A `version` of 0 stands for the current one."""
        if self._name != "payload":
            return self.restore(data, version)[0]
        if version and version != self.version and self._validate:
            data = self._upgrade(data, version)
        value, reading = self._read(data)
        if self._validate is None:
            return value
        if type(value) is self._record_class:
            made = value
        else:
            made = self._run(self._validate_mixed if reading.has_instances else self._validate, value)
            for path in () if self._dropped is None else self._dropped.find(value, made):
                self._warn_of(path)
        for path in reading.dropped:
            self._warn_of(path)
        return made

    def restore(self, data: bytes, version: int, known: KnownRecords | None = None) -> tuple[Any, bool]:
        """What has been through this annotation once, and whether any of it had to be converted."""
        is_old = bool(version and version != self.version and self._validate)
        value, reading = self._read(self._upgrade(data, version) if is_old else data, known)
        if (
            self._validate is not None
            and type(value) is not self._record_class
            and (is_old or not self._fits(value))
        ):
            made = self._run(functools.partial(models.converting, self._validate_mixed), value)
            # If it fits no better, the annotation's validators give another type than they take.
            if is_old or self._fits(made) or reading.is_converted or not self._has_users_checks:
                return made, True
        if self._name == "state":
            try:
                reading.raise_loss(value)
            except NotRoundTrippable as error:
                raise self._mismatch(models.describe(error, self._name)) from None
        return value, reading.is_converted

    @functools.cached_property
    def decode_part(self) -> Callable[[bytes], Any]:
        """For a state, or a part of one, that needs no check."""
        return Decoder(self._decoder.classes, takes_any=True, resolve=loading.resolve, checks=False).decode

    def check(self, value: Any) -> Any:
        """Validate what a handler gives."""
        if self._validate is None or type(value) is self._record_class:
            return value
        return self._run(self._validate if type(value) in FLAT else self._validate_mixed, value)

    def _read(self, data: bytes, known: KnownRecords | None = None) -> tuple[Any, Reading]:
        try:
            return self._decoder.read(data, known)
        except NotRoundTrippable as error:
            raise self._mismatch(models.describe(error, self._name)) from None
        except Exception as error:
            raise self._mismatch(
                f"{self._name} cannot be decoded ({type(error).__name__}: {error})"
            ) from None

    def _run(self, validate: Callable[..., Any], value: Any) -> Any:
        try:
            try:
                return validate(value, by_alias=True, by_name=True)
            except ValueError as error:
                return models.validate_again(validate, self._schema, value, error)
        except Exception as error:  # a user's validator may raise anything
            raise self._mismatch(models.describe(error, self._name)) from None

    @property
    def _validate_mixed(self) -> Callable[..., Any]:
        """For data that may hold instances. The plain validator is quicker."""
        if (has_numpy := "numpy" in sys.modules) not in self._mixed:
            self._mixed[has_numpy] = validators.build(validators.passing(self._schema))
        return self._mixed[has_numpy]

    @functools.cached_property
    def _check(self) -> Callable[..., Any]:
        return validators.build(validators.checking(self._schema, runs_validators=self._name == "state"))

    @functools.cached_property
    def _has_users_checks(self) -> bool:
        return validators.has_users_checks(self._schema)

    def _fits(self, value: Any) -> bool:
        try:
            self._check(clone(value) if self._has_users_checks else value, strict=True, by_name=True)
        except ValueError:
            return False
        return True

    def _warn_of(self, path: str) -> None:
        if path not in self._warned_of and len(self._warned_of) < _MAX_WARNINGS:
            self._warned_of.add(path)
            log.warning(
                "The key payload%.200s is not a field, and was dropped. Give the class extra='forbid' "
                "to refuse such keys, or extra='ignore' to drop them in silence.",
                path,
            )

    def _upgrade(self, data: bytes, version: int) -> bytes:
        if version > self.version:
            raise SchemaError(
                "unknown_version",
                f"the {self._name} has schema version {version}, and this code knows only up to "
                f"{self.version}. Run the newer code, then retry.",
            )
        old = version
        try:
            value = codec.decode(data)
            for old, step in enumerate(self.steps[version - 1 :], version):  # noqa: B007
                value = step(value)
            return codec.replace_fields(data, codec.decode(data), value)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise self._mismatch(f"upgrading the {self._name} from version {old} raised {cause}") from None

    def _mismatch(self, text: str) -> SchemaError:
        return SchemaError(f"invalid_{self._name}", text)


def validator_for(annotation: Any, name: Literal["payload", "reply"]) -> Validator:
    """Only a class's is shared, since other annotations can be equal and differ, as two unions can."""
    return (_shared_shape if isinstance(annotation, type) else Validator)(annotation, name)


_shared_shape = functools.lru_cache(maxsize=1024)(Validator)


def _refuse_what_cannot_travel(schema: validators.Schema) -> None:
    """A model that allows such types may have serializers for them, so it is not entered."""
    for node in validators.nodes_of(
        schema, lambda node: not hasattr(node.get("cls"), "__pydantic_serializer__")
    ):
        if node.get("type") == "is-instance" and not (node.get("cls_repr") or codec.can_travel(node["cls"])):
            raise TypeError(f"a {node['cls'].__name__} cannot travel. Give it a codec with register_codec.")


def _upgrades_of(annotation: Any) -> tuple[Callable[[Any], Any], ...]:
    if typing.get_origin(annotation) is typing.Annotated:
        return _upgrades_of(typing.get_args(annotation)[0])
    if is_union(annotation):
        choices = [choice for choice in typing.get_args(annotation) if choice is not types.NoneType]
        return _upgrades_of(choices[0]) if len(choices) == 1 else ()
    return getattr(annotation, UPGRADES, ())
