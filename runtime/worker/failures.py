"""What an exception from the user's code means for its message, and that exception as data."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import os
import traceback
from typing import Any

import msgspec

from ...protocols.control_frames import wire_text
from ...protocols.envelope import Failure
from ...protocols.errors import CallFailed, Park, Reject, Retry
from ...protocols.frames import AttemptFailure, pack
from ..usercode.handlers import HandlerOptions
from ..usercode.validator import SchemaError
from .invocation import DeadLetterNow

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__))
_VERDICTS = (SchemaError, Reject, Retry, DeadLetterNow)
_MAX_ATTRIBUTES = 32
_MAX_ATTRIBUTE_BYTES = 2000
_SCALARS = (type(None), bool, int, float, str)


def verdict_on(error: BaseException, options: HandlerOptions | None) -> AttemptFailure | None:
    """None if it is a crash.

    A task group wraps what its tasks raise. One that gives up counts for more than one that would wait.
    """
    verdicts = [_verdict_on_one(leaf, options) for leaf in _leaves(error)]
    if None in verdicts:
        return None
    return min(filter(None, verdicts), key=lambda each: each.verdict != "dead")


def _verdict_on_one(error: BaseException, options: HandlerOptions | None) -> AttemptFailure | None:
    if isinstance(error, _VERDICTS):
        return attempt_failure_for(error)
    if type(error).__name__ == "BdbQuit":  # another attempt would only stop at the same line
        return AttemptFailure(
            Failure(Reject.reason, "its debugger was quit. Only breakpoint() has a terminal.")
        )
    if options is None:
        return None
    for cls in type(error).__mro__:  # the nearest class decides
        if cls in options.reject_on:
            return AttemptFailure(failure_of(error, Reject.reason))
        if cls in options.retry_on:
            return AttemptFailure(failure_of(error, Retry.reason), "retry")
    return None


def attempt_failure_for(error: BaseException) -> AttemptFailure:
    match error:
        case SchemaError():
            return AttemptFailure(Failure(error.reason, wire_text(str(error))))
        case DeadLetterNow():
            return AttemptFailure(error.failure)
        case Retry():
            parked = error.until if isinstance(error, Park) else None
            verdict: Any = "retry" if error.charge else "retry_free"
            return AttemptFailure(failure_of(error, error.reason), verdict, error.after_s, parked)
        case Reject():
            return AttemptFailure(failure_of(error, error.reason))
    return AttemptFailure(failure_of(error, Reject.reason))


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [error]


def failure_of(error: BaseException, reason: str) -> Failure:
    """An exception as data, without the frames of ours that lead to the user's code."""
    trace = error.__traceback__
    while trace and _is_plumbing(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    try:
        text = str(error)
        if isinstance(error, BaseExceptionGroup):
            text += f": {_leaves(error)[0]!r}"
    except Exception:
        text = "(its __str__ failed)"
    lines = traceback.format_exception(type(error), error, trace) if trace else []
    name = wire_text(type(error).__name__)
    return Failure(reason, wire_text(text, 4000), name, wire_text("".join(lines)), _attributes_of(error))


def _is_plumbing(file: str) -> bool:
    return file.startswith(
        (_OUR_FOLDER, "<frozen importlib", contextlib.__file__, os.path.dirname(asyncio.__file__))
    ) or file.endswith("importlib/__init__.py")


def _attributes_of(error: BaseException) -> dict[str, Any]:
    """Those that it stores. A property is code, which is not to run while a failure is reported."""
    if isinstance(error, CallFailed):
        return error.remote_attributes
    cause = error.__cause__ if isinstance(error, Reject | Retry) else None
    slots = (
        n
        for cls in type(error).__mro__
        for n, member in vars(cls).items()
        if inspect.ismemberdescriptor(member)
    )
    ours = ("reason", "after_s", "charge", "until") if isinstance(error, Reject | Retry) else ()
    found = {} if cause is None or isinstance(cause, Reject | Retry) else dict(_attributes_of(cause))
    for name in (name for name in (*vars(error), *slots) if not (name.startswith("_") or name in ours)):
        with contextlib.suppress(Exception):  # a slot that is empty, a number too large, a list in itself
            data = pack({name: value}) if _is_plain(value := getattr(error, name)) else b""
            if 0 < len(data) <= _MAX_ATTRIBUTE_BYTES and len(found) < _MAX_ATTRIBUTES:
                found |= msgspec.msgpack.decode(data)
    return found


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict) and len(value) <= _MAX_ATTRIBUTE_BYTES:
        is_dict = type(value) is dict
        return (not is_dict or all(type(key) is str for key in value)) and all(
            map(_is_plain, value.values() if is_dict else value)
        )
    return isinstance(value, _SCALARS)
