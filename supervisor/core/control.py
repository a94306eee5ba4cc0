"""Answers to what handles and actors ask."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ...protocols import approvals, frames, pipes
from ...protocols.envelope import Failure
from ...protocols.errors import suggest
from ...protocols.sealed import unseal
from ..tree import Tree
from . import letters
from .cancellations import Cancellations
from .census import statuses
from .crew import Crew
from .drains import Drains
from .family import Family, KeyBox
from .mailbox import Mailbox
from .office import CANCELLED, Office
from .process import Process
from .reloader import Reloader
from .roster import Respond, Roster
from .timers import Timers

QUESTIONS = frames.GetStatus | frames.GetStats | frames.GetNodes | frames.GetStacks | frames.Shutdown
"""They change nothing that is stored, so a full or a slow disk need not hold their answers up."""

_SIGNALS = {"kill": "SIGKILL", "freeze": "SIGSTOP", "segfault": "SIGSEGV"}
_NOT_FOR_SANDBOXES: dict[str, Any] = {"last_error": None, "handling": [], "pids": []}
_DONE_ALREADY = {"already_started", "running", "not_found", "unknown_message"}
"""What a request meets if the supervisor process that died had carried it out."""


class Control:
    def __init__(
        self,
        office: Office,
        crew: Crew,
        roster: Roster,
        reloader: Reloader,
        timers: Timers,
        tree: Tree,
        cancellations: Cancellations,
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
        self.cancellations = cancellations
        self.drains = Drains(office, crew, tree)

    def _answer(
        self, identity: str, ask: frames.Ask, error: Failure | None = None, value: Any = None
    ) -> None:
        if error and ask.repeat and error.reason in _DONE_ALREADY:
            error = None
        queue = self._turn.frames if error or isinstance(ask.request, QUESTIONS) else self._turn.held
        queue.append((identity, frames.Answer(ask.number, value, error)))

    def serve_actor(self, process: Process, ask: frames.Ask) -> bool:
        """False if this is not something that an actor may ask."""
        respond, office = partial(self._answer, process.id, ask), self._office
        match request := ask.request:
            case frames.SaveStep() if request.message_id in office.pending:
                case = office.case(request.message_id)
                if request.value is None and case.cancelled and not case.unfinished_step:
                    respond(CANCELLED)  # it could be neither stopped nor repeated
                    return True
                case.steps[request.name] = request.value
                case.has_new_step = case.has_new_step or request.value is not None
                self._journal.save_step(request.message_id, request.name, request.value)
                if asked := approvals.ASKED.fullmatch(request.name):
                    text = f"{process.box.name!r} waits for a person. See `bulkheads approvals {asked[1]}`."
                    details: dict[str, object] = {"approval_id": asked[1]}
                    office.feed.announce("approval", process.box.name, text, request.message_id, details)
            case frames.SaveState():
                office.save_state(process.box, request.state)
            case frames.OwnMail():
                respond(None, self.cancellations.own_mail(process, request.message_id, cancel=request.cancel))
                return True
            case frames.GetSpec():
                box = office.boxes.get(request.name)
                respond(None, box and box.sealed)
                return True
            case frames.AwaitReply():
                process.note_request(self._turn.now, has_ended=request.has_ended)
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
                    respond(letters.retry(office, frames.RetryDeadLetter(request.id)))
                else:
                    respond(Failure("unknown_message", "This message made no such dead letter."))
                return True
            case frames.Cancel():
                respond(None, self.cancellations.cancel_own_call(process, request.id))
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
                self.drains.add(request.timeout_s, respond)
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
                respond(None, self._timers.cancel(request.id) or self.cancellations.cancel(request.id))
            case frames.RetryDeadLetter() | frames.PurgeDeadLetters() if not self._journal.commit(
                self._turn.wall
            ):
                respond(Failure("storage_full", f"The journal cannot be written: {self._journal.error}."))
            case frames.RetryDeadLetter():
                respond(letters.retry(self._office, request))
            case frames.PurgeDeadLetters():
                respond(None, letters.purge(self._office, request.ids))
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

    # Approvals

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
