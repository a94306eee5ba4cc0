"""`ModelServer`: checks each request as the API would, asks the script for a reply, and keeps a record."""

from __future__ import annotations

import json
import os
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Self, TypeVar

from . import openai_requests, openai_wire, rules, wire
from .batches import Batch, BatchApi, Refused
from .cache import PromptCache, marks_of
from .connection import HttpConnection, HttpListener
from .prefixes import prefixes_of
from .replies import Error, Response, fail, say, too_long, truncated
from .request import Json, Request

T = TypeVar("T")

Script = Sequence[object] | Callable[[Request], object] | Response

MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"

_WIRES = {MESSAGES: wire.messages, CHAT: openai_wire.chat, RESPONSES: openai_wire.responses}


class ModelServer:
    """Anthropic's and OpenAI's APIs on 127.0.0.1. It serves from the moment it is made until it is closed.

    The script is a list consumed in order, one reply given every time, or a function of the request, which
    runs on the request's thread and may block. An item of a list may be such a function too. Any value that
    is not a `Response` is passed to `say`. A request that breaks a rule never reaches the script.

    `requests`, `finished`, `counted` and `violations` each keep their latest `max_records` entries.
    """

    def __init__(
        self,
        script: Script = (),
        *,
        key: str = "sk-ant-dummy-key-for-tests",
        context_tokens: int = 1_000_000,
        thinking: bool = True,
        port: int = 0,
        max_records: int = 10_000,
    ) -> None:
        self.key = key
        self.context_tokens = context_tokens
        self.thinking = thinking
        self.requests: list[Request] = []
        self.finished: list[Request] = []
        self.counted: list[Request] = []
        self.violations: list[str] = []
        self._max_records = max_records
        self._forgotten = 0
        self._lock = threading.Condition()
        self._cache = PromptCache()
        self._paused: deque[str] = deque(maxlen=1000)
        self.script = script
        self._listener = HttpListener(port, self._answer)
        self.port = self._listener.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._batch_api = BatchApi(self.url, self._answer_in_batch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop every connection. It does not wait for a script that is blocked."""
        self._listener.close()

    @property
    def script(self) -> Script:
        return self._script

    @script.setter
    def script(self, script: Script) -> None:
        if isinstance(script, str) or not (callable(script) or isinstance(script, Sequence | Response)):
            raise TypeError(f"A script is a list of replies, one reply or a function, not {script!r:.80}.")
        with self._lock:
            self._script, self._consumed = script, 0

    @property
    def env(self) -> dict[str, str]:
        urls = {"ANTHROPIC_BASE_URL": self.url, "OPENAI_BASE_URL": f"{self.url}/v1"}
        return urls | dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY"), self.key)

    @property
    def batches(self) -> list[Batch]:
        return self._batch_api.batches

    @contextmanager
    def holding_batches(self) -> Iterator[None]:
        """Within this no batch ends. Otherwise each ends when it is first asked about."""
        self._batch_api.is_held = True
        try:
            yield
        finally:
            self._batch_api.is_held = False

    def wait_for(self, n_requests: int, timeout_s: float = 30) -> None:
        """Block until that many requests have arrived, answered or not. Raises `TimeoutError`."""
        with self._lock:
            if not self._lock.wait_for(lambda: self._forgotten + len(self.requests) >= n_requests, timeout_s):
                raise TimeoutError(
                    f"The model server got {self._forgotten + len(self.requests)} of {n_requests} requests "
                    f"in {timeout_s} s. Its last violations: {self.violations[-3:]}"
                )

    @contextmanager
    def sealed(self) -> Iterator[Self]:
        """Within this, the SDKs find this server and no other key, profile or proxy. So do new processes."""
        ambient = _take_ambient()
        try:
            with TemporaryDirectory(prefix="model-server-") as no_profiles:
                os.environ.update(self.env, ANTHROPIC_CONFIG_DIR=no_profiles)
                os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # it would upload each run to OpenAI
                yield self
        finally:
            _take_ambient()
            os.environ.update(ambient)

    def _answer(self, connection: HttpConnection) -> None:
        data, path = connection.read_body(), connection.path.partition("?")[0]
        headers = {name.lower(): value for name, value in connection.headers.items()}
        is_allowed = headers.get("authorization") == f"Bearer {self.key}"
        if (
            is_allowed
            and path not in (*_WIRES, COUNT_TOKENS)
            and self._answer_for_batch(connection, path, data)
        ):
            return
        request = self._arrive(Request(_parse(data), headers, path=path))
        if not is_allowed:
            _refuse(connection, request, fail(401))
        elif connection.command != "POST" or path not in (*_WIRES, COUNT_TOKENS):
            _refuse(connection, request, fail(404))
        elif data is None:
            _refuse(connection, request, fail(413))
        elif refusal := self._check(request):
            _refuse(connection, request, refusal)
        elif path == COUNT_TOKENS:
            request.status, request.usage = 200, {"input_tokens": prefixes_of(request.body)[-1].tokens}
            connection.send_whole(200, request.usage)
        else:
            self._send(connection, request, *self._generate(request))

    def _answer_for_batch(self, connection: HttpConnection, path: str, data: bytes | None) -> bool:
        try:
            kind = connection.headers.get("content-type", "")
            answer = self._batch_api.answer(connection.command, path, kind, data or b"")
        except (Refused, LookupError, TypeError, ValueError) as error:
            _refuse(connection, Request({}, path=path), self._violation(f"The batch is not valid: {error}"))
            return True
        if answer:
            connection.send_whole(*answer)
        return answer is not None

    def _answer_in_batch(self, path: str, body: Json) -> tuple[int, Json]:
        request = self._arrive(Request(body, path=path))
        reply, sent = (refusal, None) if (refusal := self._check(request)) else self._generate(request)
        if sent is None or reply.breakage:
            error = reply.error or fail(500).error
            assert error
            request.status = error.status
            return error.status, _error_of(request, error)
        with self._lock:
            self._record(self.finished, request)
        return 200, sent.whole

    def _arrive(self, request: Request) -> Request:
        if request.path in (CHAT, RESPONSES):
            with suppress(AttributeError, LookupError, TypeError):  # `_check` says what is wrong
                request._translated = openai_requests.as_messages(request.body, is_chat=request.path == CHAT)
        with self._lock:
            if request.path == COUNT_TOKENS:
                self._record(self.counted, request)
            else:
                self._forgotten += self._record(self.requests, request)
                self._lock.notify_all()
        return request

    def _check(self, request: Request) -> Response | None:
        if not request.body:
            fault: str | None = "The request body must be a JSON object."
        elif request.path in (CHAT, RESPONSES):
            fault = openai_requests.first_fault(request.body, is_chat=request.path == CHAT)
        else:
            with self._lock:
                paused = set(self._paused)
            fault = rules.first_fault(request, paused, counting=request.path == COUNT_TOKENS)
        return self._violation(fault) if fault else None

    def _generate(self, request: Request) -> tuple[Response, wire.Wire | None]:
        """With no wire if there is only an error, or nothing, to send."""
        body, chain = request._view, prefixes_of(request._view)
        marks, prompt = marks_of(body, chain), chain[-1]
        if (room := self.context_tokens - prompt.tokens) < 0:
            overflow = too_long(tokens=prompt.tokens, limit=self.context_tokens).error
            assert overflow
            return self._violation(overflow.body["message"]), None
        with self._lock:
            input_usage = self._cache.read(request.model, chain, marks, monotonic())

        reply = self._ask_script(request) if body["max_tokens"] else truncated(Response())
        if (
            reply.error and not (reply.breakage and request.body.get("stream"))
        ) or reply.breakage == "no_response":
            return reply, None

        reply = wire.with_thinking(reply) if self.thinking else reply
        reply = wire.within(reply, body["max_tokens"], "max_tokens")
        reply = wire.within(reply, room, "model_context_window_exceeded")
        message = wire.message_of(reply, request.model, prompt, input_usage)
        request.status, request.usage = 200, message["usage"]
        with self._lock:
            self._cache.write(request.model, chain, marks, monotonic())
            if reply.stop_reason == "pause_turn" and reply.parts:
                self._paused.append(rules.ending(message["content"]))
        return reply, _WIRES[request.path](reply, message, request.body)

    def _send(
        self, connection: HttpConnection, request: Request, reply: Response, sent: wire.Wire | None
    ) -> None:
        streamed = bool(request.body.get("stream"))
        if sent is None and reply.error:
            _refuse(connection, request, reply)
        elif sent is None:
            connection.close_connection = True
        elif reply.breakage:
            connection.send_broken(reply, sent, streamed)
        else:
            self._finish(connection, request, connection.send_all_but_last(sent, streamed))

    def _finish(self, connection: HttpConnection, request: Request, last: bytes) -> None:
        if connection.is_gone():
            return
        # Recorded before the last write, so a client that has its reply always finds it in `finished`.
        with self._lock:
            self._record(self.finished, request)
        try:
            connection.end(last)
        except OSError:
            with self._lock, suppress(ValueError):
                self.finished.remove(request)
            raise

    def _ask_script(self, request: Request) -> Response:
        with self._lock:
            step: object = self._script
            if isinstance(step, Sequence):
                if self._consumed >= len(step):
                    return self._violation(f"The script ran out after {len(step)} replies, at {request!r}.")
                step = step[self._consumed]
                self._consumed += 1
        try:
            if (value := step(request) if callable(step) else step) is None:
                return self._violation(f"The script gave no reply to {request!r}. Is a `return` missing?")
            return value if isinstance(value, Response) else say(value)
        except BaseException as error:  # `pytest.fail` raises no `Exception`.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{os.path.basename(frame.filename)}:{frame.lineno}"
            return self._violation(f"The script raised {type(error).__name__} at {where}: {error}")

    def _violation(self, text: str) -> Response:
        with self._lock:
            self._record(self.violations, text)
        return fail(400, message=text)

    def _record(self, records: list[T], record: T) -> int:
        """Returns how many old records made way for it."""
        records.append(record)
        excess = max(0, len(records) - self._max_records)
        del records[:excess]
        return excess


def _refuse(connection: HttpConnection, request: Request, reply: Response) -> None:
    assert reply.error
    request.status = reply.error.status
    connection.send_whole(reply.error.status, _error_of(request, reply.error), reply.error.headers)


def _error_of(request: Request, error: Error) -> Json:
    return (wire if request.path.startswith(MESSAGES) else openai_wire).error_of(error)  # type: ignore[no-any-return]


def _parse(data: bytes | None) -> Json:
    try:
        body = json.loads(data or b"")
    except (ValueError, RecursionError):
        return {}
    return body if isinstance(body, dict) else {}


def _take_ambient() -> dict[str, str]:
    names = [
        n
        for n in os.environ
        if n.upper().startswith(("ANTHROPIC_", "OPENAI_")) or n.upper().endswith("_PROXY")
    ]
    return {name: os.environ.pop(name) for name in names}
