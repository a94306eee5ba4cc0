"""The HTTP clients. They take a request before any transport does, so proxies and mounts work as usual."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import httpx2

from ...runtime.client.waiting import run_now
from ..limits import is_metered
from ..metering import Pacing
from ..settings import AgentSettings, check_settings
from .call import ModelCall
from .requests import ModelRequest
from .run import current_run

_AS_THE_SDKS: dict[str, Any] = {
    "follow_redirects": True,
    "limits": httpx2.Limits(max_connections=1000, max_keepalive_connections=100),
}


class _Calls:
    def __init__(self, settings: dict[str, Any], *, blocks: bool) -> None:
        vars(checked := AgentSettings()).update(settings)
        check_settings(checked)
        self._settings, self._blocks = {name: getattr(checked, name) for name in settings}, blocks
        self._pacing: defaultdict[bytes, Pacing] = defaultdict(Pacing)

    def of(self, http: httpx2.Request) -> ModelCall | None:
        if not is_metered.get() and (run := current_run()) and (request := ModelRequest.of(http)):
            return ModelCall(run, request, self._settings, self._pacing[http.url.netloc], blocks=self._blocks)
        return None


class DurableClient(httpx2.Client):
    def __init__(self, settings: dict[str, Any], options: dict[str, Any]) -> None:
        super().__init__(**_AS_THE_SDKS | options)
        self._calls = _Calls(settings, blocks=True)

    def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> httpx2.Response:
        plain = super().send
        if (call := self._calls.of(request)) is None:
            return plain(request, stream=stream, **options)

        async def send(http: httpx2.Request) -> httpx2.Response:
            return plain(http, stream=True, **options)

        response = run_now(call.respond(send))
        if not stream:
            response.read()
        return response


class AsyncDurableClient(httpx2.AsyncClient):
    def __init__(self, settings: dict[str, Any], options: dict[str, Any]) -> None:
        super().__init__(**_AS_THE_SDKS | options)
        self._calls = _Calls(settings, blocks=False)

    async def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> httpx2.Response:
        plain = super().send
        if (call := self._calls.of(request)) is None:
            return await plain(request, stream=stream, **options)
        response = await call.respond(lambda http: plain(http, stream=True, **options))
        if not stream:
            await response.aread()
        return response
