"""An actor's declared `state`: loaded at the start, captured after each success, restored otherwise.

A running message can store *drafts* beside it. They are dropped if it succeeds, and stay aside while it is
tried again. If another message runs first, the state takes them in through its `__adopt__`.
"""

from __future__ import annotations

import inspect
import logging
import sys
import zlib
from collections.abc import Callable
from typing import Any

import msgspec

from ...protocols import codec
from ...protocols.envelope import DAMAGED
from ...protocols.errors import InvalidMessage, StartFailed
from ...protocols.known_records import KnownRecords
from ...protocols.stored_state import StoredState, unpack_state
from ..usercode.validator import SchemaError, Validator
from .edits import format2
from .edits.format import is_container, refill
from .edits.owners import Owners
from .edits.replay import EditReplay
from .edits.source import captures_of
from .invocation import current_invocation
from .step_effects import StepEffects, active_steps

log = logging.getLogger("bulkheads")

KEEPER = "_bulkheads_state"
_NONE: Any = object()
_LARGE_BYTES = 32 * 1024


class _StateAttribute:
    """Stands for `state` in an actor's class. In an instance that no node runs, it is a plain attribute."""

    def __init__(self, default: Any) -> None:
        self.default = default

    def __get__(self, actor: Any, owner: type | None = None) -> Any:
        own = {} if actor is None else actor.__dict__
        if keeper := own.get(KEEPER):
            return keeper.use()
        if (state := own.get("state", self.default)) is _NONE:
            raise AttributeError("state")
        return state

    def __set__(self, actor: Any, value: Any) -> None:
        if keeper := actor.__dict__.get(KEEPER):
            keeper.assign(value)
        else:
            actor.__dict__["state"] = value


def first_state_of(cls: type) -> Any:
    """The value that the class gives `state`, if it gives one."""
    for base in cls.__mro__:
        found = vars(base).get("state", _NONE)
        if (found := found.default if isinstance(found, _StateAttribute) else found) is not _NONE:
            return found
    return _NONE


class ActorState:
    def __init__(self, actor: Any, shape: Validator) -> None:
        """`actor` may be the class, to read a state that no instance has."""
        cls: Any = actor if isinstance(actor, type) else type(actor)
        self._default = first_state_of(cls)
        if hasattr(self._default, "__set__"):
            raise StartFailed(f"{cls.__name__}.state cannot be a property. Annotate it, or give it a value.")
        if actor is not cls:
            if not isinstance(inspect.getattr_static(cls, "state", None), _StateAttribute):
                cls.state = _StateAttribute(vars(cls).get("state", _NONE))
            actor.__dict__[KEEPER] = self
        self._shape = shape
        self._root: dict[str, Any] = {}
        self._committed = b""
        """What `restore` returns to. It is empty until the actor has started."""
        self._stored = b""
        self._stored_version = shape.version
        self._drafts_of = ""
        self._drafts: dict[str, bytes] = {}
        self._node_has_drafts = False
        self._loaded = b""
        self._is_assigned = False
        self._why_none = ""
        self._known: KnownRecords | None = None
        self._checksums: tuple[dict[bytes, int], dict[bytes, int]] | None = None
        self._forget_attempt()

    def _forget_attempt(self) -> None:
        self.owners: Owners | None = None
        self._replay: EditReplay | None = None
        self._made_by_old_steps: dict[str, Any] = {}

    # The attribute

    def use(self) -> Any:
        if self.owners and self.owners.is_recording and (current_invocation.get() or active_steps.get()):
            self.owners.note_running(sys._getframe(2))
        try:
            return self._root["state"]
        except KeyError:
            raise StartFailed(self._why_none) from None

    def holds(self, value: Any) -> bool:
        return self._root.get("state") is value

    def assign(self, value: Any) -> None:
        if self._loaded:
            # `__init__` gives only the first state. It may go on to read this, and to fill it in vain.
            value, self._is_assigned = self._filled_with_loaded(value), True
        elif self.owners and self.owners.is_recording and (current_invocation.get() or active_steps.get()):
            self.owners.note_running(sys._getframe(2))
        self._root["state"] = value

    def _filled_with_loaded(self, first: Any) -> Any:
        """In place, since `__init__` may hold it."""
        loaded = self._shape.load(self._loaded, 0)
        is_shared = (
            first is self._default or type(first).__hash__ is not None
        )  # a frozen one may be a constant
        if type(first) is not type(loaded) or is_shared or not is_container(first):
            return loaded
        refill(first, loaded)
        return first

    # Between messages

    def load(self, name: str, stored: bytes | None, new: Callable[[], Any]) -> None:
        if stored == DAMAGED:
            raise StartFailed(
                "its state in journal.db is damaged. Restore the state directory from a backup, "
                f"or discard the state with `bulkheads restart {name} --reset-state`."
            )
        if stored is not None:
            found = unpack_state(stored)
            self._stored_version, self._stored = found.version, found.data
            self._drafts_of, self._drafts = found.drafts_of, found.drafts
            self._node_has_drafts = bool(found.drafts)
        if not self._stored:
            self._make_first(new)
            return
        try:
            self._root["state"] = self._shape.load(self._stored, self._stored_version)
        except SchemaError as mismatch:
            raise StartFailed(
                f"its stored state no longer fits ({mismatch}). Give the state's class an @upgrades step, "
                f"or discard the state with `bulkheads restart {name} --reset-state`."
            ) from None
        self._loaded = self._stored if self._stored_version == self._shape.version else self._encode()

    def _make_first(self, new: Callable[[], Any]) -> None:
        if self._default is not _NONE:
            self._root["state"] = self._default
            self._root["state"] = self._shape.load(self._encode(), 0)  # a copy, which keys do not share
            return
        try:
            self._root["state"] = new()
        except Exception as error:
            self._why_none = (
                "a new state cannot be made with no arguments. Give each field a default, "
                f"or give `state` a value in the class or in __init__. {error}"
            )

    def capture(self) -> bytes | None:
        """The state to store, or None if the node has it already. Raises `SchemaError` if it cannot load."""
        if self._replay and self._replay.waiting:
            self._replay.catch_up()
            for edit in self._replay.waiting[:1]:
                log.warning(
                    "An earlier attempt's step changed %s, which this attempt has not put in the state.",
                    self._replay.describe(edit),
                )
        self.settle()
        is_stored = self._committed == self._stored and self._stored_version == self._shape.version
        if is_stored and not self._node_has_drafts:
            return None
        self._take_as_stored()
        self._node_has_drafts = False
        return self._pack()

    def _take_as_stored(self) -> None:
        self._stored, self._stored_version, self._checksums = self._committed, self._shape.version, None
        self._drafts_of, self._drafts = "", {}

    def _pack(self) -> bytes:
        stored = StoredState(self._stored_version, self._stored, self._drafts_of, self._drafts)
        return msgspec.msgpack.encode(stored)

    def draft(self, message_id: str, name: str, data: bytes) -> bytes:
        """Add or replace a draft. Returns what the node is to store."""
        self._drafts_of, self._drafts[name], self._node_has_drafts = message_id, data, True
        return self._pack()

    def adopt_drafts(self, but_of: str = "", *, concluding: str = "") -> None:
        """Before a handler runs. Until the state is next stored, a restart would only adopt them again."""
        if not self._drafts or self._drafts_of == but_of:
            return
        try:
            for data in self._drafts.values():
                self.use().__adopt__(data, counts=self._drafts_of == concluding)
            self.settle()
        except (SchemaError, AttributeError) as error:  # or no message could ever run
            log.error("The state cannot hold what the message %s left unfinished: %s", self._drafts_of, error)
            self.restore()
        self._take_as_stored()

    def settle(self) -> None:
        """Make the state as it is now the one that `restore` returns to."""
        if self.owners or self._made_by_old_steps:
            self._forget_attempt()
        data = self._encode()
        if self._loaded:
            if self._is_assigned and data != codec.encode(self._shape.load(self._loaded, 0)):
                self._root["state"] = self._filled_with_loaded(self._root["state"])
                data = self._encode()
            self._loaded = b""
        if data != self._committed:
            state, is_converted = self._check(data)
            if is_converted:  # so that it is the same before a restart as after one
                self._root["state"] = state
                data = self._encode()
            self._committed = data

    def _check(self, data: bytes) -> tuple[Any, bool]:
        """The state is for use only if it was converted.

        Raises `SchemaError`, since changes in place have met no validator yet.
        """
        if len(data) < _LARGE_BYTES:
            self._known = None
            return self._shape.restore(data, 0)
        self._known = self._known or KnownRecords()
        with self._known.reading():
            is_converted = self._shape.restore(data, 0, self._known)[1]
        return self._shape.restore(data, 0) if is_converted else (None, False)

    def restore(self) -> None:
        self._forget_attempt()
        self._root["state"] = self.committed()

    def committed(self) -> Any:
        """It was checked when it was committed."""
        return self._shape.decode_part(self._committed)

    def _encode(self) -> bytes:
        try:
            return codec.encode(self.use(), "state")
        except InvalidMessage as error:
            raise SchemaError("invalid_state", str(error)) from None

    # For steps

    def begin_steps(self) -> Owners:
        self.owners = self.owners or Owners(self._root, self._shape.version, self._checksums_of)
        return self.owners

    def replay(self, done: StepEffects, function: Any) -> None:
        """Raises `StateConflict`."""
        with self.begin_steps().replaying(done.edits):
            if done.state:
                format2.apply(self._root, done.state, self._load_plain, self._made_by_old_steps)
            self._replay = self._replay or EditReplay(
                self._root, self._shape.decode_part, self._shape.version, self._checksums_of
            )
            for edits in done.edits:
                self._replay.apply(edits, captures_of(function), yields=done.yields)

    def _load_plain(self, data: bytes) -> Any:
        return self._shape.load(data, 0)

    def _checksums_of(self, field: bytes) -> tuple[int, int]:
        """As stored, which only another message changes, and as loaded, which an upgrade changes too."""
        if self._checksums is None:
            stored = _checksums_in(self._stored)
            self._checksums = (
                stored,
                stored if self._committed == self._stored else _checksums_in(self._committed),
            )
        # A state that has no fields, such as a list, is one field.
        first, second = (each.get(field, each[b""] if len(each) == 1 else 0) for each in self._checksums)
        return first, second


def _checksums_in(state: bytes) -> dict[bytes, int]:
    fields = codec.encoded_fields(state) if state else {}
    return {name: zlib.crc32(data) for name, data in (fields | {b"": state}).items()}


def refuse_undeclared(actor: Any) -> None:
    if "state" in vars(actor) or first_state_of(type(actor)) is not _NONE:
        raise StartFailed(
            f"{type(actor).__name__}.state has no annotation in the class, so it would not be stored. "
            "Add one, as in `state: Books`, or give the attribute another name."
        )
