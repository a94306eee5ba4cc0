"""Answers to what handles and actors ask."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ...protocols import approvals, control_frames, frames
from ...protocols.addresses import child_of
from ...protocols.envelope import Failure
from ...protocols.errors import suggest
from ...protocols.spec_codec import decode_spec
from ..tree import Tree
from . import infos
from .erasures import Erasures
from .mail import callers, dead_letters
from .mail.cancellations import Cancellations
from .mail.drains import Drains
from .mail.keyed_mailbox import KeyedMailbox, KeyMailbox
from .mail.mailbox import Mailbox
from .mail.messages import CANCELLED, MessageTable
from .processes.children import ChildTable, Respond
from .processes.key_scheduler import KeyScheduler
from .processes.process import Process
from .processes.process_table import ProcessTable
from .processes.reloader import Reloader
from .status import statuses

QUESTIONS = (
    frames.GetStatus
    | frames.GetStats
    | frames.GetRunning
    | frames.GetInfo
    | frames.Debug
    | frames.GetNodes
    | frames.GetStacks
    | frames.Shutdown
)
"""They change nothing that is stored, so a full or a slow disk need not hold their answers up."""

_SIGNALS = {"kill": "SIGKILL", "freeze": "SIGSTOP", "segfault": "SIGSEGV"}
_NOT_FOR_SANDBOXES: dict[str, Any] = {"last_error": None, "handling": [], "pids": []}
_DONE_ALREADY = {"already_started", "running", "not_found", "unknown_message"}
"""What a request meets if the supervisor process that died had carried it out."""


class RequestHandler:
    def __init__(
        self,
        messages: MessageTable,
        process_table: ProcessTable,
        keys: KeyScheduler,
        children: ChildTable,
        reloader: Reloader,
        tree: Tree,
        cancellations: Cancellations,
        drains: Drains,
        erasures: Erasures,
        describe_node: Callable[[], dict[str, Any]],
        facts: dict[str, Any],
    ) -> None:
        self._messages = messages
        self._pending = messages.pending
        self._mailboxes = messages.mailboxes
        self._tick = messages.tick
        self._journal = messages.journal
        self._process_table = process_table
        self._keys, self._children = keys, children
        self._reloader = reloader
        self._tree = tree
        self._describe_node, self._facts = describe_node, facts
        self.own_faults: list[str] = []
        """Faults to inject into the node's own processes, which only the loop can do."""
        self.stop_requested = False
        self._cancellations = cancellations
        self._drains = drains
        self._erasures = erasures

    def _answer(
        self, identity: str, ask: frames.Ask, error: Failure | None = None, value: Any = None
    ) -> None:
        if ask.number == frames.UNANSWERED:
            return
        if error and ask.repeat and error.reason in _DONE_ALREADY:
            error = None
        queue = self._tick.frames if error or isinstance(ask.request, QUESTIONS) else self._tick.held_frames
        queue.append((identity, frames.Answer(ask.number, value, error)))

    def serve_actor(self, process: Process, ask: frames.Ask) -> bool:
        """False if this is not something that an actor may ask."""
        respond, messages = partial(self._answer, process.id, ask), self._messages
        asker = process.consumers.get(ask.consumer) if ask.consumer else process
        if asker is None:  # a thread that the key has left behind
            respond(Failure("not_found", f"This instance of a key of {process.box.name!r} has ended."))
            return True
        match request := ask.request:
            case frames.SaveStep(value=None) if process.kill_reason:
                return True  # it is not to begin what the kill could cut short
            case frames.SaveStep() if request.message_id in self._pending:
                state = self._pending.state(request.message_id)
                if request.value is None and state.cancelled and not state.unfinished_step:
                    respond(CANCELLED)  # it could be neither stopped nor repeated
                    return True
                state.steps[request.name] = request.value
                state.has_new_step = state.has_new_step or request.value is not None
                self._journal.save_step(request.message_id, request.name, request.value)
                if asked := approvals.ASKED.fullmatch(request.name):
                    text = f"{asker.box.name!r} waits for a person. See `bulkheads approvals {asked[1]}`."
                    details: dict[str, object] = {"approval_id": asked[1]}
                    messages.events.emit("approval", asker.box.name, text, request.message_id, details)
            case frames.SaveState():
                messages.save_state(asker.box, request.state)
            case frames.OwnMail():
                respond(
                    None, self._cancellations.own_mail(asker.box, request.message_id, cancel=request.cancel)
                )
                return True
            case frames.GetSpec():
                box = self._mailboxes.get(request.name)
                respond(None, box and box.encoded_spec)
                return True
            case frames.AwaitReply():
                if holder := process.holder_of(request.message_id):
                    holder.note_request(self._tick.now, has_ended=request.has_ended)
            case frames.Decide():
                respond(None, self._decide(request))
                return True
            case frames.DropStep() if request.message_id in self._pending:
                self._pending.state(request.message_id).steps.pop(request.name, None)
                self._journal.drop_steps(request.message_id, request.name)
            case frames.Spawn():
                self._children.spawn(asker.box, request, respond)
                return True
            case frames.Watch() | frames.Wake() | frames.EndConversation():
                self._children.apply_effect(asker.box, request)
            case frames.GetStatus():
                found = statuses(messages, self._tree, request.name, self._children.helpers)
                hidden = _NOT_FOR_SANDBOXES if process.spec.sandbox else {}
                respond(None, [fields | hidden for fields in found])
                return True
            case frames.CatchUp():
                envelope = self._pending.get(request.message_id)
                messages.streams.catch_up(
                    envelope, respond, process.allowed_s(envelope) if envelope else None
                )
                return True
            case frames.RetryDeadLetter():
                letter = (
                    self._journal.dead_letter(request.id) if self._journal.commit(self._tick.wall) else None
                )
                if letter and process.holder_of(letter.parent_id):
                    respond(dead_letters.retry(messages, frames.RetryDeadLetter(request.id)))
                else:
                    respond(Failure("unknown_message", "This message made no such dead letter."))
                return True
            case frames.Cancel():
                respond(None, self._cancellations.cancel_own_call(process, request.id))
                return True
            case frames.IsParked():
                respond(None, messages.parking.is_parked(request.message_id))
                return True
            case frames.Join():
                if owner := process.holder_of(request.message_id) and self._pending.get(request.message_id):
                    respond(None, callers.serve_join(messages, owner, request))
                else:
                    respond(Failure("not_found", "The message that was to wait for this has ended."))
                return True
            case frames.Debug():
                process.debuggers += request.change
                for consumer in process.consumers.values():
                    consumer.busy_since = self._tick.now
                respond(None, self._facts.get("host_pid"))
                return True
            case frames.Exiting():
                self._process_table.on_exiting(process, request.failure)
            case frames.Sync() | frames.SaveStep() | frames.DropStep():
                pass
            case _:
                return False
        respond()
        return True

    def serve_handle(self, origin: str, ask: frames.Ask) -> bool:
        """False if this is not something that a handle may ask."""
        respond = partial(self._answer, origin, ask)
        match request := ask.request:
            case frames.GetStatus():
                respond(None, statuses(self._messages, self._tree, request.name, self._children.helpers))
            case frames.Wake():
                respond(None, self._messages.parking.wake(request.signal))
            case frames.GetStats():
                respond(None, self._describe_node())
            case frames.GetRunning():
                respond(None, infos.running_ids(self._messages))
            case frames.GetInfo():
                respond(None, [infos.info(self._messages, message_id) for message_id in request.ids])
            case frames.Erase() if elsewhere := self._elsewhere(request.address):
                respond(elsewhere)
            case frames.Erase():
                self._erase(request.address, respond, is_repeat=ask.repeat)
            case frames.GetNodes():
                respond(None, self._mailboxes.cluster.statuses())
            case frames.ForgetNode():
                respond(self._mailboxes.cluster.forget(request.name))
            case frames.GetStacks() | frames.ChangeChild() if elsewhere := self._elsewhere(request.name):
                respond(elsewhere)
            case frames.GetStacks() if box := self._mailboxes.box_for(request.name):
                self._process_table.stacks.request(
                    [p for p in self._messages.processes.under(box) if p.pid], partial(respond, None)
                )
            case frames.GetStacks():
                mend = suggest(request.name, self._mailboxes.names)
                respond(Failure("not_found", f"No actor is named {request.name!r}. {mend}"))
            case frames.Drain():
                self._drains.add(request.timeout_s, respond)
            case frames.Shutdown():
                self.stop_requested = True
                self._tree.shutdown(self._tick.now)
                respond()
            case frames.StartChild():
                self._start_child(request, respond)
            case frames.ChangeChild():
                self._change_child(request.operation, request.name, respond)
            case frames.Reload():
                self._reloader.request(request.tree, respond)
            case frames.Decide():
                respond(None, self._decide(request))
            case frames.Cancel():
                respond(
                    None, self._messages.timers.cancel(request.id) or self._cancellations.cancel(request.id)
                )
            case frames.RetryDeadLetter() | frames.PurgeDeadLetters() if not self._journal.commit(
                self._tick.wall
            ):
                respond(Failure("storage_full", f"The journal cannot be written: {self._journal.error}."))
            case frames.RetryDeadLetter():
                respond(dead_letters.retry(self._messages, request))
            case frames.PurgeDeadLetters():
                respond(None, dead_letters.purge(self._messages, request.ids))
            case frames.InjectFault():
                respond(None, None if ask.repeat else self._inject(request))
            case _:
                return False
        return True

    # Children

    def _elsewhere(self, name: str) -> Failure | None:
        if self._mailboxes.cluster.is_elsewhere(name):
            return Failure("not_found", f"{name!r} is on another node. Ask that one.")
        return None

    def _start_child(self, request: frames.StartChild, respond: Respond) -> None:
        try:
            spec = decode_spec(request.spec)
        except Exception as error:
            return respond(Failure("invalid_spec", f"The spec cannot be read: {error}"))
        if refusal := self._children.refusal(request.supervisor, spec):
            return respond(refusal)
        return self._tree.start_child(respond, request.supervisor, spec, self._tick.now)

    def _change_child(self, operation: str, name: str, respond: Respond) -> None:
        tree, now, box = self._tree, self._tick.now, self._mailboxes.box_for(name)
        if isinstance(box, KeyMailbox):
            self._change_key(operation, box, respond)
        elif operation in ("terminate", "restart", "delete", "recycle"):
            getattr(tree, f"{operation}_child")(respond, name, now)
        elif box is None:
            respond(
                Failure("not_found", f"No actor is named {name!r}. {suggest(name, self._mailboxes.names)}")
            )
        elif operation == "reset_state" and isinstance(box, KeyedMailbox):
            respond(Failure("not_found", f"Each key of {name!r} has its own state. Name one: '{name}/KEY'."))
        elif operation == "reset_state":
            # The process that is running may still commit a state, so drop it only as the next one starts.
            box.forgets_state = True
            tree.recycle_child(partial(self._after_reset, box, respond), name, now)
        else:
            self._journal.save_paused(name, operation == "pause")
            for member in box.members:
                member.paused = operation == "pause"
                self._mailboxes.mark_changed(member)
            respond(None)

    def _change_key(self, operation: str, box: KeyMailbox, respond: Respond) -> None:
        if operation not in ("recycle", "reset_state"):
            return respond(
                Failure("not_found", f"A key can only be restarted. Name {box.child.name!r} itself.")
            )

        def finish() -> None:
            if operation == "reset_state":
                box.state = None
                self._journal.save_state(box.name, None)
            respond(None)

        if consumer := self._messages.processes.consumer_of(box):
            box.once_asleep.append(finish)
            return (
                self._keys.drain(consumer) if consumer.number else self._process_table.stop(consumer.process)
            )
        return finish()

    def _erase(self, address: str, respond: Callable[..., None], *, is_repeat: bool) -> None:
        """A child that has left the tree has left its keys' states behind."""
        name = child_of(address)

        def finish(error: Failure | None, is_found: bool) -> None:
            if not (error or is_found or is_repeat or name in self._mailboxes):
                error = Failure(
                    "not_found", f"No actor is named {name!r}. {suggest(name, self._mailboxes.names)}"
                )
            respond(error, is_found or is_repeat)

        if isinstance(self._mailboxes.get(name), KeyedMailbox | None):
            self._erasures.request(address, finish)
        else:
            respond(Failure("not_found", f"{name!r} is not keyed, and only a key can be erased."))

    def _after_reset(self, box: Mailbox, respond: Respond, error: Failure | None) -> None:
        box.forgets_state = False
        respond(error)

    def _inject(self, request: frames.InjectFault) -> int | None:
        """The pid that is struck, if it is an actor's."""
        if request.fault not in _SIGNALS:
            self.own_faults.append(request.fault)
            return None
        box = self._mailboxes.get(request.name)
        targets = (
            [p for p in self._messages.processes.under(box) if p.serving and p.frozen_at is None]
            if box
            else []
        )
        if not targets:
            return None
        target = targets[request.replica % len(targets)]
        self._tick.to_forkserver.append(control_frames.Signal(target.id, _SIGNALS[request.fault]))
        return target.pid

    # Approvals

    def _decide(self, request: frames.Decide) -> bytes | None:
        """The answer that stands, or None if nothing waits for one."""
        state, step = self._pending.find_state(request.message_id), approvals.answer_step(request.approval_id)
        if state is None or approvals.asked_step(request.approval_id) not in state.steps:
            return None
        if request.answer and step not in state.steps:  # without an answer, it only asks
            state.steps[step] = request.answer
            self._journal.save_step(request.message_id, step, request.answer)
            self._messages.parking.wake(approvals.signal(request.message_id))
            asked = state.steps[approvals.asked_step(request.approval_id)] or b""
            if envelope := self._pending.get(request.message_id):
                self._journal.record_answer(
                    request.approval_id, envelope, asked, request.answer, self._tick.wall
                )
        return state.steps.get(step)
