"""`Actor`: the class that users derive from."""

from __future__ import annotations

import contextlib
import inspect
from typing import TYPE_CHECKING, Any

from .usercode.handlers import PLACE, handlers

if TYPE_CHECKING:
    from .worker.context import Context


class Actor:
    """The base of every actor. It claims three names: `ctx`, `on_stop` and `state`.

    `__init__` runs in the actor's own process, at every start. Annotate `state: SomeModel` in the class
    to have it loaded before `__init__` and stored with each message handled.
    """

    ctx: Context

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for kind in handlers(cls):
            member = inspect.getattr_static(cls, kind)
            place = getattr(member, PLACE, None)
            # `functools.wraps` copies the place of what it wraps. A second name for a method moves nothing.
            if place is None or vars(place[0]).get(place[1]) is not member:
                with contextlib.suppress(AttributeError):
                    owner = next(base for base in cls.__mro__ if kind in vars(base))
                    setattr(member, PLACE, (owner if kind in handlers(owner) else cls, kind))

    def on_stop(self) -> Any:
        """Runs when the actor's supervisor stops it, and only then. It may be `async`."""
