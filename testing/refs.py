"""A `Ref` whose futures and coroutines wait where the scheduler can see them."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, cast

from ..runtime.client.ref import Ref
from ..runtime.client.replies import Reply
from .handle import Handle


class _Reply(Reply[Any]):
    handle: Handle
    what: str

    def result(self, timeout: float | None = None) -> Any:
        self._wait(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)

    def _wait(self, timeout_s: float | None) -> None:
        if not self.done():
            self.handle.wait(self.done, timeout_s, self.what)

    async def _await(self) -> Any:
        await self.handle.await_(self.done, None, self.what)
        return self.result()

    def __await__(self) -> Generator[Any, None, Any]:
        return super().__await__() if self.handle.life else self._await().__await__()


class HarnessRef(Ref):
    __slots__ = ()

    @property
    def _handle(self) -> Handle:
        """The test's port is its handle, and an actor's has one."""
        port: Any = self._port
        return cast(Handle, getattr(port, "client", port))

    def submit(self, kind: Any, payload: Any = None, **options: Any) -> Any:
        reply: Any = super().submit(kind, payload, **options)
        reply.handle, reply.what = self._handle, f"a reply from {self.name!r}"
        reply.__class__ = _Reply
        return reply

    async def asubmit(self, kind: Any, payload: Any = None, **options: Any) -> Any:
        return self.submit(kind, payload, **options)

    async def acall(self, kind: Any, payload: Any = None, **options: Any) -> Any:
        if self._handle.life:
            return await super().acall(kind, payload, **options)
        return await self.submit(kind, payload, **options)
