"""Where an actor's sends and calls go: into the running handler's output, or straight to the node."""

from __future__ import annotations

import functools
from asyncio import CancelledError
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from typing import Any

from ...protocols import frames
from ...protocols.envelope import Envelope, Outcome, count_ids, for_kind, new_origin, private_id
from ...protocols.errors import BulkheadsError, InvalidMessage
from ...protocols.policies import Policy, policy_for, policy_of
from ...protocols.specs import Child
from ...protocols.tracecontext import inherit
from ..client.client import Client
from ..client.envelopes import check_timeout
from ..client.requests import Listener
from .connection import ActorConnection
from .invocation import Invocation, current_invocation, is_pool_job, open_work
from .mapping import MapWait
from .step_effects import active_steps


@functools.cache
def carry_context_to_pools() -> None:
    """Give what a handler submits to a thread pool the handler's context, as `asyncio.to_thread` does.

    That covers `run_in_executor` on any loop. Outside a handler, `submit` does as it did.
    """
    submit: Any = ThreadPoolExecutor.submit

    @functools.wraps(submit)
    def submit_in_context(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **options: Any) -> Any:
        # A pool of interpreters is a subclass, and takes only what it can pickle.
        if open_work() and type(pool).__name__ != "InterpreterPoolExecutor":
            return submit(pool, _run_job, copy_context(), functools.partial(function, *args, **options))
        return submit(pool, function, *args, **options)

    ThreadPoolExecutor.submit = submit_in_context  # type: ignore[method-assign,assignment]


def _run_job(context: Context, job: Callable[[], Any]) -> Any:
    """What the pool's thread has set for itself, as in its initializer, holds as it does in any program."""
    for variable, value in copy_context().items():
        if variable is not current_invocation and variable is not active_steps:
            context.run(variable.set, value)
    context.run(is_pool_job.set, True)
    return context.run(job)


class ActorSender:
    def __init__(
        self,
        spec: Child,
        name: str,
        connection: ActorConnection,
        new_client: Callable[[], Client],
        origins: tuple[str, ...] = (),
        consumer: int = 0,
    ) -> None:
        """A sandboxed actor is given the `origins` of its client and of its output."""
        self.name, self.spec, self.clock = name, spec, connection.clock
        self._connection = connection
        self._policy = policy_of(spec)
        self.policies: dict[str, Policy] = {}
        self._new_client = new_client
        self._client_origin, origin = origins or ("", new_origin())
        self._ids = count_ids(origin)
        self.consumer = consumer
        """Its number, if it is a key in a shared process."""
        self._is_serving = self._has_ended = False
        self.client: Client | None = None
        """Made on first use, since it costs three threads."""

    def send(self, envelope: Envelope, wait: bool = True) -> str:
        if envelope.id and self._client_origin:
            self._make_private(envelope)
        work = current_invocation.get()
        if work is None or not work.open:
            envelope.sender = self.name
            return self.connect().send(envelope, wait)
        envelope.id = envelope.id or next(self._ids)
        envelope.sender = self.name
        envelope.trace_id, envelope.parent_id = work.envelope.trace_id, work.envelope.id
        if work.envelope.headers:
            inherit(envelope, work.envelope)
        if work.output is None:
            work.output, work.has_effects = [envelope], True
        else:
            work.output.append(envelope)
        if work.past:
            for step in active_steps.get():
                step.output.append(envelope)
        return envelope.id

    def send_again(self, envelope: Envelope) -> None:
        """What a step sent in an earlier attempt. It keeps its id, unless a sandbox may not use that."""
        if self._client_origin and not (envelope.headers and envelope.headers.seed):
            envelope.id = ""
        self.send(envelope)

    def call(self, envelope: Envelope, timeout_s: float | None) -> Outcome:
        self._connection.warn_if_on_loop("call", "acall")
        return self.client_for(envelope).call(envelope, timeout_s)

    def submit(
        self, envelope: Envelope, done: Listener, wait: bool = True, timeout_s: float | None = None
    ) -> str:
        return self.client_for(envelope).submit(envelope, done, wait, timeout_s)

    def gather(self, envelope: Envelope, timeout_s: float | None) -> Outcome | None:
        """In a handler, a map's outcome, for which its message parks. Elsewhere None."""
        if (work := current_invocation.get()) and work.awaits_map and not work.open:
            raise CancelledError  # a task that the parking has left behind. The next run makes this map.
        if not (work and work.open):
            return None
        if policy_for(self.policies, work.envelope.kind, self._policy).max_attempts == 1:
            raise InvalidMessage(
                "A handler runs again when its map ends, so with max_attempts=1 it cannot wait for one. "
                "Give the map then=(actor, kind)."
            )
        ask = functools.partial(self._connection.ask_ahead, consumer=self.consumer)

        def send(step: str, call: Envelope) -> None:
            ask(self.join(work, step, [call], holds=False))

        return MapWait(work, envelope, ask, send).outcome(check_timeout(timeout_s))

    def join(self, work: Invocation, step: str, mail: list[Envelope], *, holds: bool) -> frames.Join:
        """The request that makes these calls. What earlier handlers have sent goes first."""
        for envelope in mail:
            self._address(envelope, work)
            envelope.id = envelope.id or next(self._ids)
        with self._connection.lock:
            self._connection.flush()
        self.flush()
        return frames.Join(work.envelope.id, step, mail, holds)

    def forget(self, message_id: str, done: Listener) -> bool:
        return self.client is not None and self.client.forget(message_id, done)

    def allowed_s(self, work: Invocation) -> float | None:
        return policy_for(self.policies, work.envelope.kind, self._policy).handler_timeout_s

    def limit(self, timeout_s: float | None) -> float | None:
        """A nested call ends just before the handler's deadline, so the handler can still act on that."""
        if (work := open_work()) is None or (allowed_s := self.allowed_s(work)) is None:
            return timeout_s
        margin_s = min(max(allowed_s * 0.1, 0.1), allowed_s * 0.5, 1.0)
        left_s = max(0.0, min(allowed_s, 1e8) - margin_s - (self.clock.monotonic() - work.began_at))
        return left_s if timeout_s is None else min(timeout_s, left_s)

    def flush(self) -> None:
        """Wait until what was sent outside handlers is stored, so that later output cannot overtake it."""
        if self.client and self.client.outgoing.unconfirmed:
            self.client.outgoing.flush(patient=True)

    async def aflush(self) -> None:
        if self.client and self.client.outgoing.unconfirmed:
            await self.client.outgoing.aflush(patient=True)

    def set_serving(self, is_serving: bool) -> None:
        """While it starts or stops, the room that it would wait for may be room that only it can make."""
        self._is_serving = is_serving
        if self.client:
            (self.client.overfilling.discard if is_serving else self.client.overfilling.add)(self.name)

    def end(self) -> None:
        self.set_serving(True)
        self._has_ended = True

    def unspooled(self) -> Client | None:
        return self.client if self._client_origin and not open_work() else None

    def client_for(self, envelope: Envelope) -> Client:
        self._address(envelope, open_work())
        return self.connect()

    def _address(self, call: Envelope, work: Invocation | None) -> None:
        if call.id and self._client_origin:
            self._make_private(call)
        call.sender = self.name
        if work:
            if any(_is_to(sent, call.recipient) for sent in work.output or ()):
                raise InvalidMessage(
                    f"This handler has sent to {call.recipient!r}. That send waits until the handler "
                    "succeeds, so this call would overtake it. Call first, or make both calls or both sends."
                )
            call.trace_id, call.parent_id = work.envelope.trace_id, work.envelope.id
            inherit(call, work.envelope)

    def _make_private(self, envelope: Envelope) -> None:
        headers = envelope.headers
        if headers and headers.keyed and not headers.seed:
            headers.seed = for_kind(envelope.id, envelope.kind)
            envelope.id = for_kind(private_id(self.name, headers.seed), envelope.kind)
        elif headers and headers.sets_timer and not headers.seed:
            headers.seed, envelope.id = envelope.id, private_id(self.name, envelope.id)

    def connect_now(self) -> None:
        """Return once each of the client's sockets is connected, for a process that can then make no more."""
        self.connect().connection.wait_until_connected(self.spec.start_timeout_s)

    def connect(self) -> Client:
        """The client, once nothing that it sends can overtake the output of finished handlers."""
        if self._has_ended:
            raise BulkheadsError(f"This instance of {self.name!r} has ended, so its threads cannot send.")
        with (connection := self._connection).lock:
            if connection.unsynced or connection.results.output or connection.results.effects:
                connection.ask(frames.Sync())
            if self.client is None:
                self.client = self._new_client()
                self.set_serving(self._is_serving)
            return self.client


def _is_to(envelope: Envelope, name: str) -> bool:
    headers = envelope.headers
    return envelope.recipient == name and not (
        headers and (headers.published or headers.due_at or headers.sets_timer)
    )
