"""What an actor and its host agree on, so that a record is filtered once, and in its handler's context.

A filter that both have is run by the actor, and the record carries its verdict. One that only the host has is
run there, with the values that the actor's context variables had.
"""

from __future__ import annotations

import contextvars
import logging
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any


def describe_handler(logger: logging.Logger, handler: logging.Handler) -> str:
    """The same in two processes that have run the same logging configuration."""
    target = getattr(handler, "baseFilename", None) or getattr(getattr(handler, "stream", None), "name", "")
    return ascii((logger.name, type(handler).__qualname__, target))


def describe_factory() -> str:
    return "factory " + _name_of(logging.getLogRecordFactory())


def filters_of(logger: logging.Logger, handler: logging.Handler | None = None) -> dict[str, Any]:
    """The handler's filters, or else the logger's own, each by the name that it has in any process."""
    if not (filters := (handler or logger).filters):
        return {}
    owner = ascii(logger.name)
    if handler:
        owner = describe_handler(logger, handler)
        alike = [
            each for each in logger.handlers if each is handler or describe_handler(logger, each) == owner
        ]
        owner += str(alike.index(handler))
    names = [_name_of(each) for each in filters]
    return {f"{owner} {name} {names[:at].count(name)}": filters[at] for at, name in enumerate(names)}


def apply(each: Any, record: logging.LogRecord) -> logging.LogRecord | None:
    """The record that goes on, if any. From Python 3.12, a filter can replace it."""
    result = getattr(each, "filter", each)(record)
    if sys.version_info >= (3, 12) and isinstance(result, logging.LogRecord):
        return result
    return record if result else None


def chain(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    while logger:
        yield logger
        logger = logger.parent if logger.propagate else None


def context_variables() -> list[contextvars.ContextVar[Any]]:
    """Those at the top level of a module, where Python says to make them. They have no registry."""
    loaded = list(sys.modules.items())
    modules = [
        each for name, each in loaded if type(each) is ModuleType and not name.startswith("bulkheads.")
    ]
    values = (value for module in modules for value in list(vars(module).values()))
    return list({value for value in values if type(value) is contextvars.ContextVar})


def _name_of(function: object) -> str:
    """Without its module, since the main script has another name in an actor."""
    return ascii(getattr(function, "__qualname__", type(function).__qualname__))
