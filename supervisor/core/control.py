"""Answers to what handles and actors ask."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from ...protocols import approvals, frames, pipes, tracecontext
from ...protocols.envelope import Envelope, Failure, Terms, is_keyed_id
from ...protocols.errors import suggest
from ...protocols.sealed import unseal
from ..tree import Tree
from . import streams, waits
from .attempts import CANCELLED
from .census import statuses
from .crew import Crew
from .family import Family, KeyBox
from .guard import is_still_forbidden
from .mailbox import Mailbox
from .office import Office
from .outpost import Outpost
from .process import Process
from .reloader import Reloader
from .roster import Respond, Roster
from .timers import Timers

CANCEL_GRACE_S = 0.05

_SIGNALS = {"kill": "SIGKILL", "freeze": "SIGSTOP", "segfault": "SIGSEGV"}
_NOT_FOR_SANDBOXES: dict[str, Any] = {"last_error": None, "handling": [], "pids": []}
_DONE_ALREADY = {"already_started", "running", "not_found", "unknown_message"}
"""What a request meets if the supervisor process that died had carried it out."""


class Control:
    def __init__(
        self, office: Office, crew: Crew, roster: Roster, reloader: Reloader, timers: Timers, tree: Tree
    ) -> None:
        self._office = office
        self._turn = office.turn
        self._journal = office.journal
        self._crew = crew
        self._roster = roster
        self._reloader = reloader
        self._timers = timers
        self._tree = tree
        self.describe_node: Callable[[], dict[str, Any]]
        self.own_faults: list[str] = []
        """Faults to inject into the node's own processes, which only the loop can do."""
        self.stop_requested = False
        self._draining: list[tuple[float, Callable[[], None]]] = []
        """Each with the time by which its asker has given up."""
        self._pinged: list[tuple[float, Callable[[], None]]] = []

    def _answer(
        self, identity: str, ask: frames.Ask, error: Failure | None = None, value: Any = None
    ) -> None:
        if error and ask.repeat and error.reason in _DONE_ALREADY:
            error = None
        # A question changes nothing, so a full disk need not hold its answer up.
        is_question = isinstance(
            ask.request,
            frames.GetStatus | frames.GetStats | frames.GetNodes | frames.GetStacks | frames.Shutdown,
        )
        queue = self._turn.frames if is_question or error else self._turn.held
        queue.append((identity, frames.Answer(ask.number, value, error)))

    def serve_actor(self, process: Process, ask: frames.Ask) -> bool:
        """False if this is not something that an actor may ask."""
        respond, office = partial(self._answer, process.id, ask), self._office
        match request := ask.request:
            case frames.SaveStep() if request.message_id in office.pending:
                case = office.case(request.message_id)
                case.steps[request.name] = request.value
                case.has_new_step = case.has_new_step or request.value is not None
                self._journal.save_step(request.message_id, request.name, request.value)
                if asked := approvals.ASKED.fullmatch(request.name):
                    text = f"{process.box.name!r} waits for a person. See `bulkheads approvals {asked[1]}`."
                    details: dict[str, object] = {"approval_id": asked[1]}
                    office.feed.announce("approval", process.box.name, text, request.message_id, details)
            case frames.Decide():
                respond(None, self._decide(request))
                return True
            case frames.DropStep() if request.message_id in office.pending:
                office.case(request.message_id).steps.pop(request.name, None)
                self._journal.drop_steps(request.message_id, request.name)
            case frames.Spawn():
                self._roster.spawn(process.box, request, respond)
                return True
            case frames.Watch() | frames.Wake():
                self._roster.apply_effect(process.box, request)
            case frames.GetStatus():
                found = statuses(office, self._tree, request.name, self._roster.helpers)
                hidden = _NOT_FOR_SANDBOXES if process.spec.sandbox else {}
                respond(None, [fields | hidden for fields in found])
                return True
            case frames.Emit():
                envelope = office.pending.get(request.message_id)
                office.streams.emit(envelope, request.data, respond, process.spec.handler_timeout_s)
                return True
            case frames.RetryDeadLetter():
                letter = (
                    self._journal.dead_letter(request.id) if self._journal.commit(self._turn.wall) else None
                )
                if letter and any(held.id == letter.parent_id for held in process.held):
                    respond(self._retry(frames.RetryDeadLetter(request.id)))
                else:
                    respond(Failure("unknown_message", "This message made no such dead letter."))
                return True
            case frames.Cancel():
                call = office.pending.get(request.id)
                is_its_own = call is not None and any(held.id == call.parent_id for held in process.held)
                respond(None, is_its_own and self.cancel(request.id))
                return True
            case frames.IsParked():
                respond(None, office.parking.is_parked(request.message_id))
                return True
            case frames.Dying():
                self._crew.hear_last_words(process, request.failure)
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
                respond(None, statuses(self._office, self._tree, request.name, self._roster.helpers))
            case frames.Wake():
                respond(None, self._office.parking.wake(request.signal))
            case frames.GetStats():
                respond(None, self.describe_node())
            case frames.GetNodes():
                respond(None, self._office.exchange.statuses() if self._office.exchange else [])
            case frames.ForgetNode() if self._office.exchange:
                respond(self._office.exchange.forget(request.name))
            case frames.ForgetNode():
                respond(Failure("not_found", "This node is in no cluster."))
            case frames.GetStacks() | frames.ChangeChild() if elsewhere := self._elsewhere(request.name):
                respond(elsewhere)
            case frames.GetStacks() if box := self._office.box_for(request.name):
                self._crew.stacks.request([p for p in box.live if p.pid], partial(respond, None))
            case frames.GetStacks():
                mend = suggest(request.name, self._office.boxes)
                respond(Failure("not_found", f"No actor is named {request.name!r}. {mend}"))
            case frames.Drain():
                self._draining = [drain for drain in self._draining if drain[0] >= self._turn.now]
                self._draining.append((self._turn.now + request.timeout_s + 1, respond))
            case frames.Shutdown():
                self.stop_requested = True
                self._tree.shutdown(self._turn.now)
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
                respond(None, self._timers.cancel(request.id) or self.cancel(request.id))
            case frames.RetryDeadLetter() | frames.PurgeDeadLetters() if not self._journal.commit(
                self._turn.wall
            ):
                respond(Failure("storage_full", f"The journal cannot be written: {self._journal.error}."))
            case frames.RetryDeadLetter():
                respond(self._retry(request))
            case frames.PurgeDeadLetters():
                respond(None, self._purge(request.ids))
            case frames.InjectFault():
                respond(None, None if ask.repeat else self._inject(request))
            case _:
                return False
        return True

    # Children

    def _elsewhere(self, name: str) -> Failure | None:
        if self._office.exchange and self._office.exchange.names.is_elsewhere(name):
            return Failure("not_found", f"{name!r} is on another node. Ask that one.")
        return None

    def _start_child(self, request: frames.StartChild, respond: Respond) -> None:
        try:
            spec = unseal(request.spec)
        except Exception as error:
            return respond(Failure("invalid_spec", f"The spec cannot be read: {error}"))
        if refusal := self._roster.refusal(request.supervisor, spec):
            return respond(refusal)
        return self._tree.start_child(respond, request.supervisor, spec, self._turn.now)

    def _change_child(self, operation: str, name: str, respond: Respond) -> None:
        tree, now, box = self._tree, self._turn.now, self._office.box_for(name)
        if isinstance(box, KeyBox):
            self._change_key(operation, box, respond)
        elif operation in ("terminate", "restart", "delete", "recycle"):
            getattr(tree, f"{operation}_child")(respond, name, now)
        elif box is None:
            respond(Failure("not_found", f"No actor is named {name!r}. {suggest(name, self._office.boxes)}"))
        elif operation == "reset_state" and isinstance(box, Family):
            respond(Failure("not_found", f"Each key of {name!r} has its own state. Name one: '{name}/KEY'."))
        elif operation == "reset_state":
            # The process that is running may still commit a state, so drop it only as the next one starts.
            box.forgets_state = True
            tree.recycle_child(partial(self._after_reset, box, respond), name, now)
        else:
            self._journal.save_paused(name, operation == "pause")
            for member in box.members:
                member.paused = operation == "pause"
                self._office.changed[member] = None
            respond(None)

    def _change_key(self, operation: str, box: KeyBox, respond: Respond) -> None:
        if operation not in ("recycle", "reset_state"):
            return respond(
                Failure("not_found", f"A key can only be restarted. Name {box.child.name!r} itself.")
            )

        def finish() -> None:
            if operation == "reset_state":
                box.state = None
                self._journal.save_state(box.name, None)
            respond(None)

        for process in box.processes:
            box.once_asleep.append(finish)
            return self._crew.stop(process)
        return finish()

    def _after_reset(self, box: Mailbox, respond: Respond, error: Failure | None) -> None:
        box.forgets_state = False
        respond(error)

    def _inject(self, request: frames.InjectFault) -> int | None:
        """The pid that is struck, if it is an actor's."""
        if request.fault not in _SIGNALS:
            self.own_faults.append(request.fault)
            return None
        box = self._office.boxes.get(request.name)
        targets = [p for p in box.live if p.serving and p.frozen_at is None] if box else []
        if not targets:
            return None
        target = targets[request.replica % len(targets)]
        self._turn.orders.append(pipes.Signal(target.id, _SIGNALS[request.fault]))
        return target.pid

    # Messages

    def cancel(self, message_id: str) -> bool:
        """False if the message has ended already."""
        office = self._office
        finder = self._journal.finder()
        envelope = office.find(message_id, finder)
        if envelope is None:
            return sum(map(self.cancel, finder.copies_of(message_id))) > 0
        box, calls = office.home_of(envelope), office.case(envelope.id).made
        assert box
        if office.exchange and isinstance(box, Outpost):
            office.exchange.outbound.recall(box, envelope)
        if (process := box.holder_of(envelope)) is None:
            box.withdraw(envelope)
            office.finish(envelope, "cancelled", CANCELLED)
            self._cancel_soon(envelope.id, calls)
        elif not office.case(envelope.id).cancelled:
            # It may be about to finish, or be given back, and then nothing need be killed.
            office.progress(envelope).cancelled = True
            office.save_progress(envelope)
            stop = partial(self._stop_work, process, envelope, calls)
            is_stream = envelope.asked_id in office.streams.outlets
            grace_s = min(streams.GRACE_S, box.spec.shutdown_s) if is_stream else CANCEL_GRACE_S
            self._turn.agenda.set(("cancel", envelope.id), self._turn.now + grace_s, stop)
        return True

    def restore_calls(self, cancelled: set[str]) -> None:
        """Tie each stored call to its maker again, or cancel it if its maker is one of `cancelled`."""
        office, finder = self._office, self._journal.finder()
        for asked_id, envelope in office.pending.items():
            if not envelope.reply_to or asked_id != envelope.asked_id:
                continue
            call = envelope if asked_id == envelope.id else finder.message(asked_id)  # before its forwards
            if call is None or (call.terms and call.terms.stream == "detached"):
                continue
            if call.parent_id in cancelled:
                self._cancel_soon(call.parent_id, {asked_id})
            elif call.parent_id in office.pending:
                office.case(call.parent_id).made.add(asked_id)

    def _decide(self, request: frames.Decide) -> bytes | None:
        """The answer that stands, or None if nothing waits for one."""
        case, step = self._office.cases.get(request.message_id), approvals.answer_step(request.approval_id)
        if case is None or approvals.asked_step(request.approval_id) not in case.steps:
            return None
        if request.answer and step not in case.steps:  # without an answer, it only asks
            case.steps[step] = request.answer
            self._journal.save_step(request.message_id, step, request.answer)
            self._office.parking.wake(approvals.signal(request.message_id))
        return case.steps.get(step)

    def _stop_work(self, process: Process, envelope: Envelope, calls: set[str]) -> None:
        if process.id in self._crew.processes and any(held is envelope for held in process.held):
            self._crew.kill(process, "cancel")
        self._cancel_soon(envelope.id, calls)

    def _cancel_soon(self, caller: str, calls: set[str]) -> None:
        """From the agenda, so that a long chain of calls takes no stack."""
        for call in sorted(calls):
            self._turn.agenda.set(
                ("cancel call", caller, call), self._turn.now, partial(self._cancel_call, call)
            )

    def _cancel_call(self, call: str) -> None:
        if call in self._office.pending:
            self.cancel(call)

    def _retry(self, request: frames.RetryDeadLetter) -> Failure | None:
        office, old = self._office, self._journal.dead_letter(request.id)
        if old is None and (hop := self._journal.finder().last_hop(request.id)):
            old = self._journal.dead_letter(hop.id)
        if old is None:
            where = " here and on the node that handled it" * bool(office.exchange)
            text = f"No dead letter has the id {request.id!r}. See `bulkheads dlq list`{where}."
            return Failure("unknown_message", text)
        if old.asked_id in office.pending:
            return Failure(
                "running", f"A new message with the key of {old.id} is pending. Retry once it ends."
            )
        # Its caller has had an answer, and its time limits have passed.
        terms = old.terms and Terms(
            keyed=old.terms.keyed,
            topic=old.terms.topic,
            every_s=old.terms.every_s,
            replay_of=old.terms.replay_of,
            answers=old.terms.answers,
            published=old.terms.published,
            forbidden=old.terms.forbidden if is_still_forbidden(office, old) else "",
        )
        # Handlers know a retry by its new `sent_at`, and a harness's clock may not have moved.
        sent_at = self._turn.wall if self._turn.wall > old.sent_at else old.sent_at + 1e-6
        new = msgspec.structs.replace(old, reply_to="", terms=terms, attempt=1, serial=0, sent_at=sent_at)
        if request.payload is not None:
            new.payload, new.version = request.payload, request.version
        elif not old.version:
            new.terms = msgspec.structs.replace(terms or Terms(), born_at=old.born_at)
        tracecontext.hang(new, old)
        self._journal.unbury(old.id)
        office.dead_letters -= 1
        if is_keyed_id(old.asked_id):
            self._journal.keep_outcome(old.asked_id, None, self._turn.wall)
        if steps := self._journal.steps(old.id):
            # Whoever retries it has decided that a step whose outcome is unknown may run again.
            office.case(old.id).steps = {name: value for name, value in steps.items() if value is not None}
            for name in steps.keys() - office.case(old.id).steps.keys():
                self._journal.drop_steps(old.id, name)
        office.post([new])
        return None

    def _purge(self, ids: list[str]) -> int:
        found = [message_id for message_id in dict.fromkeys(ids) if self._journal.dead_letter(message_id)]
        for message_id in found:
            self._journal.unbury(message_id)
            self._journal.drop_steps(message_id)
        self._office.dead_letters -= len(found)
        return len(found)

    # Draining

    def review_drains(self) -> None:
        """Answer drains once all is quiet, and every process has shown that it is alive since."""
        if not (self._draining or self._pinged):
            return
        processes = self._crew.processes.values()
        if not self._is_quiet():
            self._draining, self._pinged = self._pinged + self._draining, []
        elif not self._pinged:
            self._draining, self._pinged = [], self._draining
            for process in processes:
                process.awaiting_pong = True
                self._turn.frames.append((process.id, frames.Ping()))
            if not processes:
                self.review_drains()
        elif not any(process.awaiting_pong for process in processes):
            for _, respond in self._pinged:
                respond()
            self._pinged = []
            self.review_drains()

    def _is_quiet(self) -> bool:
        if self._tree.busy or any(p.held or not p.serving for p in self._crew.processes.values()):
            return False
        outposts = self._office.outposts.values()
        if any((box.in_lanes or box.away) and box.is_reachable() for box in outposts):
            return False
        waiting = (box for box in self._office.boxes.values() if box.in_lanes or box.retrying)
        return all(waits.is_shelved(self._office, box) for box in waiting)
