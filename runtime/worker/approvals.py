"""`ctx.approval`: ask a person, and park until they answer or the time is up."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...protocols import codec, frames
from ...protocols.approvals import answer_step, asked_step, signal
from ...protocols.control_frames import wire_text
from ...protocols.envelope import derived_id
from ...protocols.errors import InvalidMessage, Park
from ...protocols.records import Decision
from .connection import ActorConnection
from .sender import Invocation
from .steps import Steps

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

    def ask(self, name: str, question: str, details: Any, timeout_s: float) -> Decision:
        """A retried dead letter has a new `sent_at`. What was refused or ran out before is asked again."""
        data, life, now = encode_details(details), self.work.envelope.sent_at, self.connection.clock.time
        if len(data) > MAX_DETAILS_BYTES or len(question) > MAX_QUESTION_CHARS:
            raise InvalidMessage(
                f"An approval's question may have {MAX_QUESTION_CHARS:,} characters, and its details 1 MiB. "
                "Give a summary, or a file's path."
            )
        about = {"question": wire_text(question), "details": codec.decode(data), "actor": self.actor}
        for number in itertools.count():
            approval_id = derived_id(self.work.envelope.id, str(name), str(number))[:12]
            asked = self.steps.run(
                self.work,
                asked_step(approval_id),
                lambda: about | {"asked_at": now(), "expires_at": now() + timeout_s, "life": life},
            )
            fetch = partial(self._fetch, approval_id, asked)
            decision = Decision(
                **self.steps.run(self.work, answer_step(approval_id), fetch, keep_state=False)
            )
            record = partial(self._record, approval_id, asked, decision)
            heard_in = self.steps.run(self.work, f"approval:{approval_id}:recorded", record, keep_state=False)
            ran_out_before = decision.timed_out and asked["life"] != life and asked["expires_at"] <= life
            if decision.approved or (heard_in == life and not ran_out_before):
                break
        return decision

    def _fetch(self, approval_id: str, asked: dict[str, Any]) -> Any:
        """From the node, which may have had an answer since this run began, and lets the first one stand."""
        message_id, left_s = self.work.envelope.id, asked["expires_at"] - self.connection.clock.time()
        offer = b"" if left_s > 0 else codec.encode(vars(Decision(False, timed_out=True)))
        if answer := self.connection.ask(frames.Decide(message_id, approval_id, offer)).value:
            return codec.decode(answer)
        why = f"it waits for `bulkheads approve {approval_id}`: {asked['question']:.200}"
        raise Park(why, until=signal(message_id), after_s=min(max(left_s, 0.001), 1e8))

    def _record(self, approval_id: str, asked: dict[str, Any], decision: Decision) -> float:
        """In the trace. Returns the `sent_at` that the message has now."""
        envelope, now = self.work.envelope, self.connection.clock.time()
        texts = {"question": asked["question"], "note": decision.note, "by": decision.by}
        data = codec.encode(vars(decision) | {key: text[:300] for key, text in texts.items()})
        waited_s = max(0.0, now - asked["asked_at"])
        self.connection.tell(frames.RecordActivity(envelope.id, "approval", approval_id, now, waited_s, data))
        return envelope.sent_at
