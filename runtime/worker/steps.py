"""Steps: work that is done once for a message, however often it is tried."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from ...protocols import codec, frames, models
from ...protocols.decoding import Decoder
from ...protocols.envelope import Failure
from ...protocols.errors import ChildError, InvalidMessage, first_raised, parks_made
from ...protocols.paths import NotRoundTrippable
from ..client.envelopes import check_name
from ..usercode import loading
from . import step_effects
from .connection import ActorConnection
from .edits.replay import StateConflict
from .invocation import DeadLetterNow, Invocation
from .sender import ActorSender
from .state import ActorState

T = TypeVar("T")

MAX_STEPS = 10_000

_OWN_DATA = Decoder(resolve=loading.resolve, checks=False)


class Unwind(BaseException):
    """Leaves the handler through code that catches every `Exception`. The reason is in `parks_made`."""


class Steps:
    def __init__(self, connection: ActorConnection, sender: ActorSender) -> None:
        self._connection = connection
        self._sender = sender
        self.state: ActorState | None = None

    def run(
        self, work: Invocation, name: str, fn: Callable[[], T], repeat: bool = True, keep_state: bool = True
    ) -> T:
        if self._begin(work, name, repeat):
            _check_saved(work, name, self._connection.ask(self._save(work, name, None)))
        if (stored := self._recall(work, name, fn)) is not None:
            return _result(name, stored)  # type: ignore[no-any-return]
        with self._recording(work, name, repeat, fn if keep_state is not False else None, blocks=True):
            if inspect.iscoroutine(value := fn()):
                value.close()
                raise TypeError(f"The step {name!r} is async. Use `await self.ctx.astep(...)`.")
        result, request = self._encode(work, name, value)
        self._end(work, name, self._connection.ask(request))
        return result  # type: ignore[no-any-return]

    async def arun(
        self, work: Invocation, name: str, fn: Callable[[], Awaitable[T]], repeat: bool, keep_state: bool
    ) -> T:
        if inspect.iscoroutine(fn):
            fn.close()
            raise TypeError(f"The step {name!r} takes a function, and not its call. Write `lambda: f(...)`.")
        if self._begin(work, name, repeat):
            try:
                _check_saved(work, name, await self._connection.aask(self._save(work, name, None)))
            except asyncio.CancelledError:
                self._drop(work, name)
                raise
        if (stored := self._recall(work, name, fn)) is not None:
            return _result(name, stored)  # type: ignore[no-any-return]
        with self._recording(work, name, repeat, fn if keep_state is not False else None, blocks=False):
            value = await value if inspect.isawaitable(value := fn()) else value
        result, request = self._encode(work, name, value)
        self._end(work, name, await self._connection.aask(request))
        return result  # type: ignore[no-any-return]

    def _begin(self, work: Invocation, name: str, repeat: bool) -> bool:
        """True if it is to be stored as begun before it runs."""
        work.check_interrupted()
        with self._connection.lock:
            work.past = work.past or frames.PriorAttempts(None, {})
        steps = work.past.steps
        if check_name(name, "a step's name") in steps:
            if steps[name] is None and not repeat:
                text = f"the step {name!r} was begun and never finished, so its outcome is unknown"
                raise DeadLetterNow(Failure("interrupted", text))
            return False
        if len(steps) >= MAX_STEPS:
            raise InvalidMessage(
                f"A message may have {MAX_STEPS:,} steps. Split the work into more messages."
            )
        return not repeat

    def _recall(self, work: Invocation, name: str, function: Any) -> bytes | None:
        assert work.past
        steps = work.past.steps
        # Taken out, so that they are asked for once in each run.
        if steps.get(name) is not None and (stored := steps.pop(name + step_effects.SUFFIX, None)):
            self._ask_again(work, name, step_effects.unpack(stored), function)
        return steps.get(name)

    @contextlib.contextmanager
    def _recording(
        self, work: Invocation, name: str, repeat: bool, recorded: Any, *, blocks: bool
    ) -> Iterator[None]:
        """Store what is asked for meanwhile. It counts only if the step's result is stored after it.

        `recorded` is the step's function, if its changes to the state are to be stored.
        """
        assert work.past
        # What a call of it did before it raised still stands, and a later attempt makes only one call.
        work.failed = work.failed or {}
        steps, own, was_stopping = (
            work.past.steps,
            work.failed.pop(name, None) or step_effects.StepEffects(),
            work.stops,
        )
        owners = self.state.begin_steps() if self.state and recorded is not None else None
        token = step_effects.active_steps.set((*step_effects.active_steps.get(), own))
        outer = step_effects.scope.get()
        scoped = step_effects.scope.set(((*(outer[0] if outer else ()), name), Counter()))
        parks: list[BaseException] = []
        outer_parks, watching = parks_made.get([]), parks_made.set(parks)
        try:
            with owners.recording(own, recorded, blocks=blocks) if owners else contextlib.nullcontext():
                yield
            if swallowed := first_raised(parks):  # what it gave instead must not be stored as its result
                raise swallowed
        except (Exception, Unwind):
            if own:
                work.failed[name] = own
            if not repeat:  # its outcome is known, so it may be run again
                self._drop(work, name)
            raise
        finally:
            step_effects.active_steps.reset(token)
            step_effects.scope.reset(scoped)
            parks_made.reset(watching)
            outer_parks += parks
        own.stops = work.stops and not was_stopping
        own.yields = step_effects.binding.get()
        own.is_binding = bool(own) and (not repeat or own.yields)
        if own.is_binding and frames.BINDING_STEP not in steps:
            steps[frames.BINDING_STEP] = name.encode()
            self._connection.ask_ahead(frames.SaveStep(work.envelope.id, frames.BINDING_STEP, name.encode()))
        if own or name + step_effects.SUFFIX in steps:
            self._connection.ask_ahead(
                frames.SaveStep(work.envelope.id, name + step_effects.SUFFIX, frames.pack(own))
            )
            steps.pop(name + step_effects.SUFFIX, None)
            _note_inner([name], own)

    def conclude(self, work: Invocation) -> None:
        """In place of a cancelled message's handler, ask for what its finished binding steps did."""
        assert work.past
        steps = work.past.steps
        for name in [name for name, result in steps.items() if result is not None]:
            if (stored := steps.pop(name + step_effects.SUFFIX, None)) and (
                done := step_effects.unpack(stored)
            ).is_binding:
                done.output = [sent for sent in done.output if not (sent.headers and sent.headers.answers)]
                done.yields = True  # no handler is left that could fail for it
                self._ask_again(work, name, done, None)

    def _ask_again(self, work: Invocation, name: str, done: step_effects.StepEffects, function: Any) -> None:
        assert work.past
        for inner in done.inner:
            work.past.steps.pop(inner + step_effects.SUFFIX, None)
        _note_inner([name, *done.inner], done)
        work.resent = work.resent or set()
        for envelope in done.output:
            if envelope.id in work.resent:  # an inner step was reached before this one
                continue
            work.resent.add(envelope.id)
            self._sender.send_again(envelope)
            work.forwarded = work.forwarded or bool(envelope.headers and envelope.headers.answers)
        for effect in done.effects:
            work.defer(effect)
        if done.stops:
            work.stops = work.has_effects = True
        try:
            if self.state and (done.edits or done.state):
                self.state.replay(done, function)
        except StateConflict as conflict:
            text = (
                f"the step {name!r} changed {conflict}, and the two changes cannot both count. "
                "Have the step return its result, and change the state outside it."
            )
            raise DeadLetterNow(Failure("state_conflict", text)) from None

    def _encode(self, work: Invocation, name: str, value: Any) -> tuple[Any, frames.SaveStep]:
        # The caller gets this decoded, so the first attempt sees just what later ones will.
        result = _result(name, stored := codec.encode(value, _label(name)))
        return result, self._save(work, name, stored)

    def _end(self, work: Invocation, name: str, answer: frames.Answer) -> None:
        _check_saved(work, name, answer)

    def _save(self, work: Invocation, name: str, value: bytes | None) -> frames.SaveStep:
        """Noted now, since the node will store it even if the wait for its answer is cancelled."""
        assert work.past
        work.past.steps[name] = value
        return frames.SaveStep(work.envelope.id, name, value)

    def _drop(self, work: Invocation, name: str) -> None:
        assert work.past
        self._connection.ask_ahead(frames.DropStep(work.envelope.id, name))
        work.past.steps.pop(name, None)


def _check_saved(work: Invocation, name: str, answer: frames.Answer) -> None:
    if (refusal := answer.error) and work.past:
        del work.past.steps[name]
        raise (
            DeadLetterNow(refusal)
            if refusal.reason == "cancelled"
            else ChildError(refusal.text, refusal.reason)
        )


def _label(name: str) -> str:
    return f"the result of the step {name!r}"


def _result(name: str, stored: bytes) -> Any:
    try:
        value, reading = _OWN_DATA.read(stored)
        reading.raise_loss(value)
    except NotRoundTrippable as error:
        raise InvalidMessage(f"{models.describe(error, _label(name))}.") from None
    return value


def _note_inner(names: list[str], inner: step_effects.StepEffects) -> None:
    for outer in step_effects.active_steps.get():
        outer.inner += names
        for key, (before, after) in inner.state.items():
            outer.state[key] = outer.state.get(key, (before, after))[0], after
