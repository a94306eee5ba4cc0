"""The part of `Node` that asks the node one thing and waits for its answer, each beside its async twin.

A twin that is cancelled stops waiting. What it has asked for may still be done.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Any, Literal, get_args

from ...protocols import addresses, codec, frames
from ...protocols.approvals import MAX_NOTE_CHARS
from ...protocols.control_frames import wire_text
from ...protocols.errors import (
    BulkheadsError,
    ChildError,
    InvalidMessage,
    InvalidSpec,
    ReloadFailed,
    StorageFull,
    UnknownMessage,
    suggest,
)
from ...protocols.records import Approval, Decision, NodeStatus, Stack, Stats, Status
from ...protocols.spec_codec import encode_spec
from ...protocols.specs import Child, Spec, Supervisor
from ...runtime.client.client import Client
from ...runtime.client.envelopes import SAME, check_name, version_of
from ..journal.history import History

Fault = Literal["kill", "freeze", "segfault", "kill_fork_server", "kill_supervisor"]

_ERRORS: dict[str, type[BulkheadsError]] = {
    "invalid_spec": InvalidSpec,
    "unknown_message": UnknownMessage,
    "storage_full": StorageFull,
    "reload_failed": ReloadFailed,
}


class Controls:
    _client: Client
    history: History

    def _ask(self, request: frames.Request, timeout_s: float | None = None) -> Any:
        return _value(self._client.ask(request, timeout_s))

    async def _aask(self, request: frames.Request, timeout_s: float | None = None) -> Any:
        return _value(await self._client.aask(request, timeout_s))

    # Messages

    def cancel(self, message_id: str) -> bool:
        """Withdraw a waiting message, stop a running one and its nested calls, or end a timer.

        False if nothing with this id is unfinished. A handler that finishes first keeps its result.
        """
        return bool(self._ask(frames.Cancel(as_text(message_id))))

    async def acancel(self, message_id: str) -> bool:
        return bool(await self._aask(frames.Cancel(as_text(message_id))))

    def wake(self, signal: str) -> int:
        """Return the messages that are parked until this signal to their lanes, and count them."""
        return int(self._ask(frames.Wake(check_name(signal, "a signal"))))

    async def awake(self, signal: str) -> int:
        return int(await self._aask(frames.Wake(check_name(signal, "a signal"))))

    def retry_dead_letter(self, id: str, *, payload: Any = SAME) -> None:
        """Queue it again, with its id and its steps, and with new attempts."""
        self._ask(_retry(id, payload))

    async def aretry_dead_letter(self, id: str, *, payload: Any = SAME) -> None:
        await self._aask(_retry(id, payload))

    def purge_dead_letters(self, ids: Iterable[str]) -> int:
        """Delete these for good, and return how many there were."""
        return int(self._ask(_purge(ids)))

    async def apurge_dead_letters(self, ids: Iterable[str]) -> int:
        return int(await self._aask(_purge(ids)))

    # Approvals

    def approvals(self, *, limit: int | None = 1000) -> list[Approval]:
        """The questions that wait for a person, oldest first."""
        return self.history.approvals(limit=limit)

    async def aapprovals(self, *, limit: int | None = 1000) -> list[Approval]:
        return await asyncio.to_thread(self.approvals, limit=limit)

    def approve(self, approval_id: str, note: str = "", *, by: str = "") -> None:
        """The first answer stands. Raises `UnknownMessage` if no such approval is open."""
        request = self._decision(approval_id, True, note, by)
        _check_it_stands(request, self._ask(request))

    async def aapprove(self, approval_id: str, note: str = "", *, by: str = "") -> None:
        request = await asyncio.to_thread(self._decision, approval_id, True, note, by)
        _check_it_stands(request, await self._aask(request))

    def reject(self, approval_id: str, note: str = "", *, by: str = "") -> None:
        request = self._decision(approval_id, False, note, by)
        _check_it_stands(request, self._ask(request))

    async def areject(self, approval_id: str, note: str = "", *, by: str = "") -> None:
        request = await asyncio.to_thread(self._decision, approval_id, False, note, by)
        _check_it_stands(request, await self._aask(request))

    def _decision(self, approval_id: str, approved: bool, note: str, by: str) -> frames.Decide:
        decision = Decision(approved, as_text(note or ""), as_text(by or ""))
        if max(len(decision.note), len(decision.by)) > MAX_NOTE_CHARS:
            raise InvalidMessage(f"An answer's note, and its `by`, may have {MAX_NOTE_CHARS:,} characters.")
        asked = self.history.approval(approval_id)
        return frames.Decide(asked.message_id, asked.id, codec.encode(vars(decision)))

    # The tree

    def status(self, timeout_s: float | None = None) -> dict[str, Status]:
        """Every listed child and supervisor, in the order of the tree. May raise `TimeoutError`."""
        return {fields["name"]: Status(**fields) for fields in self._ask(frames.GetStatus(), timeout_s)}

    async def astatus(self, timeout_s: float | None = None) -> dict[str, Status]:
        found = await self._aask(frames.GetStatus(), timeout_s)
        return {fields["name"]: Status(**fields) for fields in found}

    def stats(self) -> Stats:
        return Stats(**self._ask(frames.GetStats()))

    async def astats(self) -> Stats:
        return Stats(**await self._aask(frames.GetStats()))

    def nodes(self) -> list[NodeStatus]:
        """The nodes of the cluster, this one first. Without a cluster, none."""
        return [NodeStatus(**fields) for fields in self._ask(frames.GetNodes())]

    async def anodes(self) -> list[NodeStatus]:
        return [NodeStatus(**fields) for fields in await self._aask(frames.GetNodes())]

    def forget_node(self, name: str) -> None:
        """Take a node that will not return off every node's list. Mail for it is dead-lettered."""
        self._ask(frames.ForgetNode(_name(name)))

    async def aforget_node(self, name: str) -> None:
        await self._aask(frames.ForgetNode(_name(name)))

    def stack(self, name: str) -> list[Stack]:
        """Where each process of this actor is now. None of them is disturbed."""
        return [Stack(**fields) for fields in self._ask(frames.GetStacks(_name(name)))]

    async def astack(self, name: str) -> list[Stack]:
        return [Stack(**fields) for fields in await self._aask(frames.GetStacks(_name(name)))]

    def start_child(self, supervisor: str, spec: Spec) -> None:
        """Add a child, last in this supervisor's list, and return once it is up."""
        self._ask(_start_child(supervisor, spec))

    async def astart_child(self, supervisor: str, spec: Spec) -> None:
        await self._aask(_start_child(supervisor, spec))

    def terminate_child(self, name: str) -> None:
        """Stop a child. It keeps its mailbox and state, unless it is temporary."""
        self._ask(frames.ChangeChild("terminate", _name(name)))

    async def aterminate_child(self, name: str) -> None:
        await self._aask(frames.ChangeChild("terminate", _name(name)))

    def restart_child(self, name: str) -> None:
        """Start a child that is stopped."""
        self._ask(frames.ChangeChild("restart", _name(name)))

    async def arestart_child(self, name: str) -> None:
        await self._aask(frames.ChangeChild("restart", _name(name)))

    def delete_child(self, name: str) -> None:
        """Take a stopped child off its list. Its mail is dead-lettered."""
        self._ask(frames.ChangeChild("delete", _name(name)))

    async def adelete_child(self, name: str) -> None:
        await self._aask(frames.ChangeChild("delete", _name(name)))

    def restart(self, name: str, *, reset_state: bool = False) -> None:
        """Stop a child if it runs, and start it again. `reset_state` discards its stored state."""
        self._ask(frames.ChangeChild("reset_state" if reset_state else "recycle", _name(name)))

    async def arestart(self, name: str, *, reset_state: bool = False) -> None:
        await self._aask(frames.ChangeChild("reset_state" if reset_state else "recycle", _name(name)))

    def reload(self, tree: Supervisor | None = None, *, timeout_s: float | None = None) -> None:
        """Move every actor to the code as it is now, between messages, and return once the new ones serve.

        A node that was started from a TOML file reads it again, unless `tree` is given.
        Raises `ReloadFailed` if the code cannot be imported or started. The old code then still serves.
        After `timeout_s` it raises `TimeoutError`, and the reload goes on.
        """
        self._ask(_reload(tree), timeout_s)

    async def areload(self, tree: Supervisor | None = None, *, timeout_s: float | None = None) -> None:
        await self._aask(_reload(tree), timeout_s)

    def pause(self, name: str) -> None:
        """Give an actor no more mail until `resume`. Its mailbox still takes sends and calls."""
        self._ask(frames.ChangeChild("pause", _name(name)))

    async def apause(self, name: str) -> None:
        await self._aask(frames.ChangeChild("pause", _name(name)))

    def resume(self, name: str) -> None:
        self._ask(frames.ChangeChild("resume", _name(name)))

    async def aresume(self, name: str) -> None:
        await self._aask(frames.ChangeChild("resume", _name(name)))

    def inject_fault(self, fault: Fault, name: str = "", replica: int = 0) -> int | None:
        """Have the node harm one of its own processes. Returns the actor's pid, if one was struck."""
        return self._ask(_fault(fault, name, replica)) or None

    async def ainject_fault(self, fault: Fault, name: str = "", replica: int = 0) -> int | None:
        return await self._aask(_fault(fault, name, replica)) or None


def _value(answer: frames.Answer) -> Any:
    if (error := answer.error) is None:
        return answer.value
    if error.reason in _ERRORS:
        raise _ERRORS[error.reason](error.text)
    raise ChildError(error.text, error.reason)


def _retry(message_id: str, payload: Any) -> frames.RetryDeadLetter:
    request = frames.RetryDeadLetter(as_text(message_id))
    if payload is not SAME:
        request.payload, request.version = codec.encode(payload), version_of(payload)
    return request


def _purge(ids: Iterable[str]) -> frames.PurgeDeadLetters:
    return frames.PurgeDeadLetters([as_text(found) for found in ([ids] if isinstance(ids, str) else ids)])


def _start_child(supervisor: str, spec: Spec) -> frames.StartChild:
    if not isinstance(spec, Child | Supervisor):
        raise InvalidSpec(f"start_child takes Child(name, actor), not {spec!r:.80}.")
    return frames.StartChild(as_text(supervisor), encode_spec(spec))


def _reload(tree: Supervisor | None) -> frames.Reload:
    if not isinstance(tree, Supervisor | None):
        raise InvalidSpec(f"reload takes Supervisor(name, children) or nothing, not {tree!r:.80}.")
    return frames.Reload(encode_spec(tree) if tree else None)


def _fault(fault: Fault, name: str, replica: int) -> frames.InjectFault:
    if fault not in (faults := get_args(Fault)):
        raise ValueError(f"{fault!r} is not a fault. {suggest(fault, faults)}")
    return frames.InjectFault(fault, _name(name), abs(replica))


def as_text(value: object) -> str:
    return wire_text(str(value))


def _name(value: object) -> str:
    return addresses.normal(str(value)) if addresses.SLASH in str(value) else as_text(value)


def _check_it_stands(request: frames.Decide, standing: bytes | None) -> None:
    if standing != request.answer:
        raise UnknownMessage(f"The approval {request.approval_id} has just been answered, or has ended.")
