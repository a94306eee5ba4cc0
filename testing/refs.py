"""A `Ref` whose futures and coroutines wait where the scheduler can see them."""

from __future__ import annotations

import math
from collections.abc import Generator
from typing import Any, cast

from ..runtime.client.ref import Ref
from ..runtime.client.replies import Reply
from .clock import FakeClock


class _Reply(Reply[Any]):
    clock: FakeClock
    what: str

    def result(self, timeout: float | None = None) -> Any:
        self._wait(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)

    def _wait(self, timeout_s: float | None) -> None:
        if not self.done():
            self.clock.wait(self.done, self.clock.scheduler.after(timeout_s), self.what)
            if not self.clock.actor:
                self.clock.give_way()

    async def _await(self) -> Any:
        await self.clock.scheduler.await_(self.done, math.inf, self.what)
        return self.result()

    def __await__(self) -> Generator[Any, None, Any]:
        return super().__await__() if self.clock.actor else self._await().__await__()


class HarnessRef(Ref):
    __slots__ = ()

    def submit(self, kind: Any, payload: Any = None, **options: Any) -> Any:
        reply: Any = super().submit(kind, payload, **options)
        reply.clock, reply.what, reply.__class__ = self._sender.clock, f"a reply from {self.name!r}", _Reply
        reply.clock.give_way()
        return reply

    async def asubmit(self, kind: Any, payload: Any = None, **options: Any) -> Any:
        return self.submit(kind, payload, **options)

    async def asend(self, kind: Any, payload: Any = None, **options: Any) -> str:
        return self.send(kind, payload, **options)

    async def amap(self, kind: Any, items: Any, **options: Any) -> Any:
        if cast(FakeClock, self._sender.clock).actor:
            return await super().amap(kind, items, **options)
        return self.map(kind, items, **options)

    async def acall(self, kind: Any, payload: Any = None, **options: Any) -> Any:
        if cast(FakeClock, self._sender.clock).actor:
            return await super().acall(kind, payload, **options)
        return await self.submit(kind, payload, **options)
