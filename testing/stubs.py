"""Stand-ins for the actors that a test is not about."""

from __future__ import annotations

import asyncio
import dataclasses
import inspect
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ..protocols import codec
from ..protocols.envelope import NO_REPLY, Envelope
from ..protocols.errors import InvalidMessage, InvalidSpec, suggest
from ..protocols.specs import Child
from ..runtime.actor import Actor
from ..runtime.usercode import loading
from ..runtime.usercode.handlers import handler
from ..runtime.usercode.schema import schema_of
from ..runtime.usercode.signatures import Signature
from ..runtime.usercode.validator import SchemaError


@dataclass(frozen=True)
class Sent:
    """A message that an actor sent, or a stub got. For a publication, `recipient` is the topic."""

    sender: str
    recipient: str
    kind: str
    payload: Any
    id: str = dataclasses.field(default="", compare=False)


class Stub:
    """Answers each kind with a value, a function of the payload, an exception, or an iterator of them.

    With `actor`, or a `Child` in place of the name, kinds, payloads and replies must fit its handlers.
    """

    def __init__(self, name: str | Child, actor: type[Actor] | None = None, /, **answers: Any) -> None:
        self.child = name if isinstance(name, Child) else Child(name, StandIn)
        self.name = self.child.name
        self.received: list[Sent] = []
        """One for each attempt, in order."""
        self._failed_assertions: list[AssertionError] = []
        self._answers = answers
        cls: Any = actor or (loading.resolve(name._actor_path) if isinstance(name, Child) else None)
        self._handlers = schema_of(cls).handlers if cls else None
        for kind, answer in answers.items():
            try:
                signature = self._signature(kind)
                if not (callable(answer) or isinstance(answer, BaseException | Iterator)):
                    codec.encode(signature.reply.check(answer) if signature else answer, "reply")
            except (SchemaError, InvalidMessage) as error:
                raise InvalidSpec(f"stub {self.name!r}, {kind!r}: {error}") from None

    def payloads(self, kind: str | None = None) -> list[Any]:
        return [sent.payload for sent in self.received if kind in (None, sent.kind)]

    def _signature(self, kind: str) -> Signature | None:
        known = self._answers if self._handlers is None else self._handlers
        takers = (signature for signature in (self._handlers or {}).values() if signature.options.any_kind)
        signature = (self._handlers or {}).get(kind) or next(takers, None)
        if signature is None and (self._handlers is not None or (known and kind not in known)):
            raise SchemaError("no_handler", f"{self.name!r} has no handler {kind!r}. {suggest(kind, known)}")
        return signature

    def _answer(self, envelope: Envelope) -> tuple[Any, bool]:
        """The reply, and whether it is a generator's items."""
        signature, data = self._signature(envelope.kind), envelope.payload
        if signature is None:
            payload = codec.decode(data)
        elif signature.payload and not (signature.default and data == NO_REPLY):
            payload = signature.payload.load(data, envelope.version)
        elif data == NO_REPLY:
            payload = None
        else:
            raise SchemaError("invalid_payload", f"the handler {envelope.kind!r} takes no payload")
        self.received.append(Sent(envelope.sender, envelope.recipient, envelope.kind, payload, envelope.id))
        try:
            value = self._play(envelope.kind, payload)
        except AssertionError as error:  # as a mere crash, it could pass unseen
            self._failed_assertions.append(error)
            raise
        return (signature.reply.check(value), bool(signature.item)) if signature else (value, False)

    def _play(self, kind: str, payload: Any) -> Any:
        answer: Any = self._answers.get(kind)
        if isinstance(answer, Iterator):
            used_up = AssertionError(f"The stub {self.name!r} has run out of answers to {kind!r}.")
            answer = next(answer, used_up)
        if isinstance(answer, BaseException):
            raise answer.with_traceback(None)
        if _is_error_class(answer):
            raise answer()
        value = answer(payload) if callable(answer) else answer
        return asyncio.run(value) if inspect.iscoroutine(value) else value


def _is_error_class(answer: object) -> bool:
    return isinstance(answer, type) and issubclass(answer, BaseException)


current_stub: ContextVar[Stub] = ContextVar("bulkheads_stub")


class StandIn(Actor):
    def __init__(self) -> None:
        self.stub = current_stub.get()

    @handler(any_kind=True)
    def answer(self, _: Any) -> Any:
        value, is_items = self.stub._answer(self.ctx._work("message").envelope)
        for item in (value or ()) if is_items else ():
            self.ctx.emit(item)
        return value


def stand_in_for(spec: Child) -> Child:
    """The same mailbox and the same settings, with none of the actor's code."""
    return dataclasses.replace(spec, actor=StandIn, args={}, concurrency=1)
