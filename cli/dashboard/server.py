"""The routes, and the web server under them."""

from __future__ import annotations

import base64
import json
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp

from bulkheads import BulkheadsError, History, InvalidMessage, NodeDown, UnknownMessage

from ...supervisor.journal.live import LiveNode
from ..jsonio import parse_json
from . import conversations, journal, traces
from .actions import ACTIONS
from .excerpts import report
from .guard import AccessCheck
from .link import NodeLink
from .queries import Json, Query
from .searches import Searches
from .shared import Shared, encode
from .spending import SpendingTables
from .tree import TreeView

_STATIC = Path(__file__).with_name("static")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_ERROR_CODES = {UnknownMessage: 404, NodeDown: 503, InvalidMessage: 400, ValueError: 400, BulkheadsError: 409}
_BYTES = "application/octet-stream"
_MAX_BODY_BYTES = 2**20
_ACTION_S = 30.0


def serve(listener: socket.socket, token: str, state_dir: Path, stuck_s: float) -> None:
    link, history = NodeLink(state_dir), History(state_dir)
    history._node = LiveNode(link.ask_briefly)
    config = uvicorn.Config(
        _application(token, history, link, TreeView(link, history, stuck_s)),
        log_level="error",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        limit_concurrency=256,
        timeout_graceful_shutdown=3,
    )
    try:
        uvicorn.Server(config).run([listener])
    finally:
        link.close()


def _application(token: str, history: History, link: NodeLink, tree: TreeView) -> ASGIApp:
    shared, spending, searches = Shared(), SpendingTables(history), Searches(history)

    def live() -> bytes:
        return shared.get("tree", tree.read)

    def summary(_: Request) -> Response:
        return _json(shared.get("node", lambda: json.loads(live()) | {"rows": [], "pulse": []}))

    def actor(request: Request) -> Response:
        name = request.query_params.get("name", "")
        return _json(shared.get(("actor", name), lambda: tree.actor(name)))

    def reading(read: Callable[[History, Query], object], request: Request) -> Response:
        query = dict(request.query_params)
        return _json(shared.get((read, *sorted(query.items())), lambda: read(history, query)))

    def crashes(request: Request) -> Response:
        name = request.query_params.get("name", "").strip()
        if name:
            live()  # for the children of a supervisor
        return _json(shared.get(("crashes", name), lambda: journal.crashes(history, tree.names_under(name))))

    def export(request: Request) -> Response:
        return StreamingResponse(conversations.export(history, request.query_params), media_type=_BYTES)

    def file(request: Request) -> Response:
        return Response(
            base64.b64decode(conversations.entry(history, request.query_params)["data"]), media_type=_BYTES
        )

    async def act(name: str, request: Request) -> Response:
        action, body = ACTIONS[name], await _body(request)
        action.check_keys(body)
        answer = link.ask(lambda node: action.run(node, body))
        try:
            return _json(encode({"text": report(await run_in_threadpool(answer.result, _ACTION_S), 1000)}))
        except TimeoutError:
            return _error(
                504, f"The node has not answered in {_ACTION_S:g} s. It may yet do as it was asked."
            )
        finally:
            shared.forget()
            searches.forget()

    readings = [journal.crash, journal.letters, journal.letter, journal.approvals, journal.approval]
    readings += [traces.traces, traces.trace, traces.message]
    readings += [conversations.transcript, conversations.entry, conversations.keys, conversations.state]
    assets = _assets()
    routes = [
        *assets,
        Route("/api/tree", lambda _: _json(live())),
        Route("/api/node", summary),
        Route("/api/actor", actor),
        Route("/api/crashes", crashes),
        Route("/api/export", export),
        Route("/api/file", file),
        Route("/api/search", lambda request: _json(encode(searches.read(request.query_params)))),
        Route(
            "/api/usage", lambda request: _json(encode(spending.read(request.query_params.get("sort", ""))))
        ),
        *(Route(f"/api/{read.__name__}", partial(reading, read)) for read in readings),
        *(Route(f"/api/{name}", partial(act, name), methods=["POST"]) for name in ACTIONS),
    ]
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(_ERROR_CODES, _on_error))
    return AccessCheck(app, token, frozenset(route.path for route in assets))


def _assets() -> list[Route]:
    """Read at the start, so that no request names a file, and an upgrade cannot mix two versions."""

    def route(path: Path) -> Route:
        body, name = path.read_bytes(), path.relative_to(_STATIC).as_posix().removesuffix("index.html")
        return Route(f"/{name}", lambda _: Response(body, media_type=_MEDIA_TYPES[path.suffix]))

    return [route(path) for path in _STATIC.rglob("*") if path.suffix in _MEDIA_TYPES]


async def _body(request: Request) -> Json:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > _MAX_BODY_BYTES:
            raise ValueError(f"The request is over {_MAX_BODY_BYTES:,} bytes. Use the command line for it.")
    if not isinstance(body := parse_json(data.decode(), "The request"), dict):
        raise ValueError("The request must be a JSON object.")
    return body


def _on_error(_: Request, error: Exception) -> Response:
    return _error(next(code for kind, code in _ERROR_CODES.items() if isinstance(error, kind)), str(error))


def _error(code: int, text: str) -> Response:
    return _json(encode({"error": report(text)}), code)


def _json(body: bytes, code: int = 200) -> Response:
    return Response(body, code, media_type="application/json")
