"""`ctx.approval`: ask a person, and park until they answer or the time is up."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ...protocols import codec, frames
from ...protocols.approvals import answer_step, asked_step, signal
from ...protocols.control_frames import wire_text
from ...protocols.envelope import derived_id
from ...protocols.errors import InvalidMessage, Park
from ...protocols.records import Decision
from ..client.waiting import run_now
from .connection import ActorConnection
from .invocation import Invocation
from .steps import Steps

T = TypeVar("T")

MAX_DETAILS_BYTES = 2**20
MAX_QUESTION_CHARS = 10_000


def encode_details(details: Any) -> bytes:
    """Without any class, since an approval is stored under these bytes, and a class may be renamed."""

    def bare(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: bare(part) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(bare, value))
        return value

    return codec.encode(bare(codec.decode(codec.encode(details, "details"))))


@dataclass
class Approvals:
    """Those of one run of a handler."""

    actor: str
    work: Invocation
    steps: Steps
    connection: ActorConnection
    blocks: bool
    """Then none of its coroutines ever suspends, and `run_now` can run them."""
    label: str = ""

    async def _step(self, name: str, fn: Callable[[], Awaitable[T]]) -> T:
        if self.blocks:
            return self.steps.run(self.work, name, lambda: run_now(fn()), keep_state=False)
        return await self.steps.arun(self.work, name, fn, True, False)

    async def ask(self, name: str, question: str, details: Any, timeout_s: float) -> Decision:
        """A retried dead letter has a new `sent_at`. What was refused or ran out before is asked again."""
        data, life, now = encode_details(details), self.work.envelope.sent_at, self.connection.clock.time
        if len(data) > MAX_DETAILS_BYTES or len(question) > MAX_QUESTION_CHARS:
            raise InvalidMessage(
                f"An approval's question may have {MAX_QUESTION_CHARS:,} characters, and its details 1 MiB. "
                "Give a summary, or a file's path."
            )
        about = {"question": wire_text(question), "details": codec.decode(data), "actor": self.actor}
        about |= {"label": self.label} if self.label else {}

        async def note_asked() -> dict[str, Any]:
            return about | {"asked_at": now(), "expires_at": now() + timeout_s, "life": life}

        for number in itertools.count():
            approval_id = derived_id(self.work.envelope.id, str(name), str(number))[:12]
            asked = await self._step(asked_step(approval_id), note_asked)
            decision = Decision(
                **await self._step(answer_step(approval_id), partial(self._fetch, approval_id, asked))
            )
            record = partial(self._record, approval_id, asked, decision)
            heard_in = await self._step(f"approval:{approval_id}:recorded", record)
            ran_out_before = decision.timed_out and asked["life"] != life and asked["expires_at"] <= life
            if decision.approved or (heard_in == life and not ran_out_before):
                break
        return decision

    async def _fetch(self, approval_id: str, asked: dict[str, Any]) -> Any:
        """From the node, which may have had an answer since this run began, and lets the first one stand."""
        message_id, left_s = self.work.envelope.id, asked["expires_at"] - self.connection.clock.time()
        offer = b"" if left_s > 0 else codec.encode(vars(Decision(False, timed_out=True)))
        request = frames.Decide(message_id, approval_id, offer)
        if answer := (
            self.connection.ask(request) if self.blocks else await self.connection.aask(request)
        ).value:
            return codec.decode(answer)
        why = f"it waits for `bulkheads approve {approval_id}`: {asked['question']:.200}"
        raise Park(why, until=signal(message_id), after_s=min(max(left_s, 0.001), 1e8))

    async def _record(self, approval_id: str, asked: dict[str, Any], decision: Decision) -> float:
        """In the trace. Returns the `sent_at` that the message has now."""
        envelope, now = self.work.envelope, self.connection.clock.time()
        texts = {"question": asked["question"], "note": decision.note, "by": decision.by}
        texts |= {"label": self.label} if self.label else {}
        data = codec.encode(vars(decision) | {key: text[:300] for key, text in texts.items()})
        waited_s = max(0.0, now - asked["asked_at"])
        self.connection.tell(frames.RecordActivity(envelope.id, "approval", approval_id, now, waited_s, data))
        return envelope.sent_at
