"""How an outcome reaches its caller: as a value, an exception, or a future."""

from __future__ import annotations

import asyncio
import functools
import os
import threading
from collections.abc import Generator
from concurrent.futures import Future
from concurrent.futures._base import FINISHED, PENDING
from typing import Any, TypeVar

from ...protocols import codec, maps
from ...protocols.envelope import NO_REPLY, Failure, Outcome
from ...protocols.errors import CallFailed
from ...protocols.records import Result
from ..usercode.signatures import signature_of
from ..usercode.validator import SchemaError

R = TypeVar("R")

_watching = threading.RLock()
os.register_at_fork(
    before=_watching.acquire, after_in_parent=_watching.release, after_in_child=_watching.release
)


class Reply(Future[R]):
    """The reply to come. It cannot be cancelled: `node.cancel(reply.message_id)` cancels the work.

    Callbacks run on the handle's own thread, so they must not wait for the node. It can be awaited.
    """

    message_id: str = ""
    _state, _result, _exception = PENDING, None, None
    _is_watched = False

    def __init__(self) -> None:
        """A future's condition costs more than all the rest of a call, so it is made only for a waiter."""

    @functools.cached_property
    def _condition(self) -> threading.Condition:  # type: ignore[override]
        with _watching:
            if not self._is_watched:
                condition = threading.Condition()
                vars(self).update(_condition=condition, _waiters=[], _done_callbacks=[], _is_watched=True)
        return self._condition

    def cancel(self) -> bool:
        return False

    def done(self) -> bool:
        return self._state is FINISHED

    def result(self, timeout: float | None = None) -> R:
        if self._state is FINISHED and self._exception is None:
            return self._result  # type: ignore[return-value]
        try:
            return super().result(timeout)
        finally:
            del self  # or the traceback of its exception would hold it in a cycle

    def set_result(self, result: R) -> None:
        with _watching:
            if not self._is_watched and self._state is PENDING:
                self._result, self._state = result, FINISHED
                return
        super().set_result(result)

    def __await__(self) -> Generator[Any, None, R]:
        return asyncio.wrap_future(self).__await__()


class Unread(str):
    """A kind whose reply is wanted `Encoded`, to be passed on."""


def read_outcome(outcome: Outcome, kind: Any = None) -> Any:
    """The reply, validated if `kind` is the handler itself."""
    if outcome.failure:
        raise outcome.failure.as_error(outcome.id)
    if type(kind) is Unread:
        return codec.Encoded(outcome.reply)
    if outcome.is_map:
        return [_read_result(each, kind) for each in maps.unpack_results(outcome.reply)]
    if not callable(kind):
        return None if outcome.reply == NO_REPLY else codec.decode(outcome.reply)
    try:
        return signature_of(getattr(kind, "__func__", kind)).reply.load(outcome.reply, 0)
    except SchemaError as mismatch:
        raise Failure(mismatch.reason, str(mismatch)).as_error(outcome.id) from None


def _read_result(result: maps.EncodedResult, kind: Any) -> Result[Any]:
    if not result.ok:
        return Result(result.correlation_id, False, None, result.reason, result.error)
    try:
        return Result(result.correlation_id, True, read_outcome(Outcome("", bytes(result.value)), kind))
    except CallFailed as error:
        return Result(result.correlation_id, False, None, error.reason, error.remote_text)


def settle(future: Future[Any] | asyncio.Future[Any], kind: Any, outcome: Outcome | Exception) -> None:
    if future.done():
        return
    try:
        if isinstance(outcome, Exception):
            raise outcome
        value = read_outcome(outcome, kind)
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(value)
