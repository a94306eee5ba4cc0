"""What the node takes from a sandboxed process, which may say anything at all.

Its sockets are known from before its code ran, and it can make no others. So each frame is held to what
that actor may do. A frame that an honest process would never send is malformed, and ends the process.
"""

from __future__ import annotations

import logging

from ...protocols import addresses, frames, topics
from ...protocols.envelope import HELD_JOIN, Envelope, Failure, Headers, for_kind, private_id
from ...protocols.policies import outlasts
from ...protocols.specs import Sandbox
from .mail.messages import MessageTable
from .processes.process import Process

_ID_LENGTH = 20
_MAX_RECORD_BYTES = 17_000
_NO_HEADERS = Headers()
_HARMLESS = (
    frames.Sync
    | frames.Exiting
    | frames.IsParked
    | frames.SaveState
    | frames.OwnMail
    | frames.EndConversation
)


class SandboxFilter:
    def __init__(self, messages: MessageTable) -> None:
        self._messages = messages
        self._pending = messages.pending
        self._owners: dict[str, Process] = {}
        """Each sandboxed process, by the origin of its handle."""

    def _enrol(self, process: Process, connected: frames.Connected) -> bool:
        """False if it has been born already. Only the first time is it still our own code that speaks."""
        if process.origins or not connected.origins:
            return False
        process.origins = connected.origins
        self._owners[connected.origins[0]] = process
        return True

    def forget(self, process: Process) -> None:
        if process.origins:
            del self._owners[process.origins[0]]

    def owner_of(self, origin: str) -> Process | None:
        return self._owners.get(origin)

    def admit(self, process: Process, identity: str, frame: frames.ToNode) -> bool | None:
        """True to go on, False if it is malformed, or None if it has been answered here."""
        match frame:
            case frames.Connected():
                return identity == process.id and self._enrol(process, frame)
            case frames.SendBatch():
                return all(isinstance(e, Envelope) and self._screen(process, e, []) for e in frame.mail)
            case frames.Results():
                consumer = process.consumers.get(frame.consumer)
                done = list(consumer.in_flight)[: len(frame.durations_s)] if consumer else []
                frame.effects = [effect for effect in frame.effects if self._allows_effect(process, effect)]
                return all(self._screen(process, envelope, done) for envelope in frame.output)
            case frames.RecordActivity():
                size = len(frame.kind) + len(frame.name) + len(frame.details)
                return (size <= _MAX_RECORD_BYTES and _holds(process, frame.message_id)) or None
            case frames.Ready():
                return not any(outlasts(policy, process.spec) for policy in frame.policies.values())
            case frames.Ask(request=frames.Join() as join) if identity == process.id:
                return all(self._screen(process, envelope, []) for envelope in join.mail)
            case frames.RecordEntries() | frames.ReportProgress():
                return _holds(process, frame.message_id) or None
            case frames.Emitted():
                frame.items = {id: items for id, items in frame.items.items() if _holds(process, id)}
            case frames.Await():
                return all(self._is_its_own(process, message_id) for message_id in frame.ids) or None
            case frames.Forget():
                return self._is_its_own(process, frame.id) or None
            case frames.Bye():
                return None
            case frames.Ask() if refusal := self._refusal(process, identity, frame.request):
                asker = identity.rstrip(frames.DIRECT + frames.SENDING)
                self._messages.tick.frames.append((asker, frames.Answer(frame.number, None, refusal)))
                return None
        return True

    def _refusal(self, process: Process, identity: str, request: frames.Request) -> Failure | None:
        match request:
            case _ if identity != process.id:
                is_allowed = False
            case frames.SaveStep() | frames.DropStep() | frames.CatchUp() | frames.Decide():
                is_allowed = _holds(process, request.message_id)
            case frames.Watch():
                is_allowed = _may_reach(_sandbox(process), process.box.name, request.name)
            case frames.GetStatus():
                is_allowed = request.name is not None
            case frames.Cancel() | frames.RetryDeadLetter():
                is_allowed = True  # any actor may ask these only of its own calls
            case _:
                is_allowed = isinstance(request, _HARMLESS)
        text = f"{process.box.name!r} is sandboxed, so it may not do that ({type(request).__name__})."
        return None if is_allowed else Failure("forbidden", text)

    def _allows_effect(self, process: Process, effect: frames.Effect) -> bool:
        if refusal := self._refusal(process, process.id, effect):
            self._messages.events.emit("forbidden", process.box.name, refusal.text, level=logging.WARNING)
        return refusal is None

    def _is_its_own(self, process: Process, message_id: str) -> bool:
        envelope = self._pending.get(message_id)
        if envelope is not None and envelope.reply_to == HELD_JOIN:
            return _holds(process, envelope.parent_id)
        return envelope is not None and envelope.reply_to.startswith(process.origins)

    def _screen(self, process: Process, envelope: Envelope, done: list[Envelope]) -> bool:
        """Make it say who sent it and why, and mark it if it may not go. False if it is forged."""
        name, headers = process.box.name, envelope.headers or _NO_HEADERS
        parent = self._pending.get(envelope.parent_id) if _holds(process, envelope.parent_id) else None
        if headers.keyed or headers.sets_timer:
            is_own_id = envelope.id in (own := private_id(name, headers.seed), for_kind(own, envelope.kind))
        else:
            is_own_id = len(envelope.id) == _ID_LENGTH and envelope.id.startswith(process.origins)
        is_forward = (
            parent is not None and headers.answers == parent.asked_id and any(parent is e for e in done)
        )
        if parent and is_forward:
            is_honest = envelope.reply_to == parent.reply_to and not (headers.published or headers.keyed)
            inherited = headers.notify == (parent.headers or _NO_HEADERS).notify
        else:
            own_sockets = ("", *process.origins, *(origin + frames.DIRECT for origin in process.origins))
            is_honest, inherited = not headers.answers and envelope.reply_to in own_sockets, False
        is_the_nodes = headers.topic or headers.timer or headers.replay_of or headers.place or headers.pooled
        if is_the_nodes or not (is_own_id and is_honest):
            return False
        headers.forbidden = ""
        envelope.sender, envelope.attempt, envelope.serial = name, 1, 0
        envelope.parent_id, envelope.trace_id = (parent.id, parent.trace_id) if parent else ("", envelope.id)
        if headers.notify and not (inherited or _may_reach(_sandbox(process), name, headers.notify[0])):
            headers.forbidden, headers.notify = headers.notify[0], None
        if not _may_send(_sandbox(process), envelope):
            envelope.headers = envelope.headers or Headers()
            envelope.headers.forbidden = envelope.recipient or "?"
        if envelope.headers and envelope.headers.forbidden:
            target = envelope.headers.forbidden
            text = f"{name!r} tried to reach {target!r:.200}, which its sandbox does not list."
            self._messages.events.emit("forbidden", name, text, level=logging.WARNING, publish=False)
        return True


def _holds(process: Process, message_id: str) -> bool:
    return process.holder_of(message_id) is not None


def _sandbox(process: Process) -> Sandbox:
    assert process.spec.sandbox
    return process.spec.sandbox


def is_still_forbidden(messages: MessageTable, letter: Envelope) -> bool:
    """Whether the sandbox that turned this dead letter away would do so now."""
    if not (letter.headers and letter.headers.forbidden):
        return False
    child = messages.mailboxes.get(addresses.child_of(letter.sender))
    return child is None or bool(child.spec.sandbox and not _may_send(child.spec.sandbox, letter))


def _may_send(sandbox: Sandbox, envelope: Envelope) -> bool:
    if not (envelope.headers and envelope.headers.published):
        return _may_reach(sandbox, envelope.sender, envelope.recipient)
    if not topics.is_topic(topic := envelope.recipient) or topic.startswith(topics.SYSTEM_PREFIX):
        return False
    is_free = sandbox.recipients is None and not sandbox.topics
    return is_free or any(topics.matches(pattern, topic) for pattern in sandbox.topics)


def _may_reach(sandbox: Sandbox, sender: str, name: str) -> bool:
    """Itself, and the named children with all their keys. Another key of its own child is another actor."""
    named = sandbox.recipients
    return named is None or name == sender or addresses.child_of(name) in named
