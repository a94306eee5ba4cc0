"""`@middleware`: code that runs around each of an actor's handlers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ...protocols.errors import InvalidSpec
from .signatures import Signature

F = TypeVar("F", bound=Callable[..., Any])

_MARK = "__bulkheads_middleware__"


def middleware(method: F, /) -> F:
    """Run a method around each handler. It takes the payload, and the handler runs where it yields.

    Whatever the handler raises is raised at that `yield`. It may raise something else instead.
    """
    if not (inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method)):
        raise InvalidSpec(f"@middleware goes on a method that has one `yield`, and {method!r} has none.")
    if len(inspect.signature(method).parameters) != 2:
        raise InvalidSpec(f"@middleware: {method.__qualname__} must take (self, payload).")
    setattr(method, _MARK, True)
    return method


def middleware_in(cls: type, handlers: Mapping[str, Signature]) -> list[Any]:
    """Outermost first: those of its bases from left to right, and then its own from the top."""
    members = (inspect.getattr_static(cls, name) for name in dict.fromkeys(_marked_names(cls)))
    found = [middleware(member) for member in members if member is not None]
    for method in filter(inspect.isasyncgenfunction, found):
        for kind in (kind for kind, signature in handlers.items() if not signature.is_async):
            raise InvalidSpec(
                f"the middleware {method.__qualname__} is async, and the handler {kind!r} is not. "
                "Make that async, or the middleware plain, which goes around both kinds."
            )
    return found


def _marked_names(cls: type) -> list[str]:
    own = [
        name for name, member in vars(cls).items() if inspect.isfunction(member) and hasattr(member, _MARK)
    ]
    return [name for base in cls.__bases__ for name in _marked_names(base)] + own
