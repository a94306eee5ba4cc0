"""Run an actor's middleware around one run of a handler."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import AsyncIterator, Iterator
from typing import Any


class Around:
    def __init__(self, actor: Any, methods: list[Any]) -> None:
        self._layers = [
            contextlib.asynccontextmanager(each)
            if inspect.isasyncgenfunction(each)
            else contextlib.contextmanager(each)
            for each in methods
        ]
        self._actor = actor

    @contextlib.contextmanager
    def plain(self, payload: Any) -> Iterator[None]:
        raised: list[BaseException] = []
        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(_unswallowed(raised, layer))
                stack.enter_context(layer(self._actor, payload))  # type: ignore[arg-type]
            stack.enter_context(_unswallowed(raised))
            yield

    @contextlib.asynccontextmanager
    async def awaited(self, payload: Any) -> AsyncIterator[None]:
        raised: list[BaseException] = []
        async with contextlib.AsyncExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(_unswallowed(raised, layer))
                if isinstance(manager := layer(self._actor, payload), contextlib.AbstractAsyncContextManager):
                    await stack.enter_async_context(manager)
                else:
                    stack.enter_context(manager)
            stack.enter_context(_unswallowed(raised))
            yield


@contextlib.contextmanager
def _unswallowed(raised: list[BaseException], layer: Any = None) -> Iterator[None]:
    """No layer can make a success of a failure: there is no reply, and an outer layer would commit."""
    try:
        yield
    except BaseException as error:
        if layer and type(error) is RuntimeError and str(error).startswith("generator didn't"):
            mend = "must yield once. To skip the handler raise Reject, and to run it again raise Retry"
            error.args = (f"the middleware {layer.__qualname__} {mend}",)
        raised[:] = [error]
        raise
    if raised:
        raise raised.pop()
