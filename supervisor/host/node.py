"""`Node`: a handle on a running node."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import shutil
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, Unpack, get_args

from ...protocols import addresses, codec, frames
from ...protocols.approvals import MAX_NOTE_CHARS
from ...protocols.control_frames import wire_text
from ...protocols.envelope import Outcome
from ...protocols.errors import (
    BulkheadsError,
    CallTimeout,
    ChildError,
    InvalidMessage,
    InvalidSpec,
    NodeDown,
    ReloadFailed,
    StorageFull,
    UnknownMessage,
    suggest,
)
from ...protocols.records import (
    Approval,
    DeadLetter,
    Decision,
    Event,
    MessageInfo,
    NodeStatus,
    Replay,
    Span,
    Stack,
    Stats,
    Status,
)
from ...protocols.spec_codec import encode_spec
from ...protocols.specs import Child, Spec, Supervisor
from ...runtime.client.client import Client
from ...runtime.client.envelopes import (
    SAME,
    CallOptions,
    build_publication,
    check_address,
    check_name,
    check_timeout,
    version_of,
)
from ...runtime.client.ref import Ref, send_async
from ...runtime.client.replies import read_outcome
from ...runtime.client.waiting import SHORTEST_WAIT_S, in_own_thread
from ...runtime.system import statedir
from ..journal.history import History
from ..journal.live import LiveNode
from .host import Host, log
from .replay import build_replay, describe_replay
from .stacks import with_source

TEMPORARY_DRAIN_S = 5.0
_STOP_FLUSH_S = 10.0
_POLL_S = 0.05
_RUNNING_S = 1.0


Fault = Literal["kill", "freeze", "segfault", "kill_fork_server", "kill_supervisor"]

_ERRORS: dict[str, type[BulkheadsError]] = {
    "invalid_spec": InvalidSpec,
    "unknown_message": UnknownMessage,
    "storage_full": StorageFull,
    "reload_failed": ReloadFailed,
}


class Node:
    """Made by `start` or `connect`, and safe to share between threads.

    Leaving a `with` block stops a node that this process started, and only lets go of one that it joined.
    """

    def __init__(self, client: Client, state_dir: Path, host: Host | None = None) -> None:
        self._client = client
        self._started = host
        self._owner_pid = os.getpid()
        self._stop_locks: dict[int, threading.RLock] = {}
        """One for each process, since a fork may inherit one that is held."""
        self.state_dir = state_dir
        self.history = History(state_dir)
        self.history._node = LiveNode(self._ask_briefly, client.clock.time)
        atexit.register(self._leave)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._leave(hurried=kind is KeyboardInterrupt)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await _to_the_end(partial(self.__exit__, kind))

    @property
    def _host(self) -> Host | None:
        """A fork of the host does not own the node, and is a guest like any other."""
        return self._started if os.getpid() == self._owner_pid else None

    @property
    def pid(self) -> int:
        """Of the supervisor process."""
        return self._host.pid if self._host else self._client.connection.node_pid

    @property
    def _shares_pids(self) -> bool:
        return statedir.shares_pids(self.state_dir)

    @property
    def alive(self) -> bool:
        """False once the root has stopped or given up. From `connect`, true again when another node runs."""
        return self._client.alive and not (self._host and self._host.gone.is_set())

    # Messages

    def ref(self, name: str, key: str | None = None) -> Ref:
        """An actor's address. A keyed child has one actor for each `key`, which may be any text."""
        return Ref(self._client, name, key)

    def publish(
        self, topic: str, kind: str | Callable[..., Any], payload: Any = None, **options: Unpack[CallOptions]
    ) -> str:
        """Send a copy to every child that subscribes to the topic. Returns the publication's id."""
        return self._client.send(build_publication(topic, kind, payload, options, self._client.clock.time()))

    async def apublish(
        self, topic: str, kind: str | Callable[..., Any], payload: Any = None, **options: Unpack[CallOptions]
    ) -> str:
        return await send_async(
            self._client, build_publication(topic, kind, payload, options, self._client.clock.time())
        )

    def flush(self, timeout_s: float | None = None) -> None:
        """Return once all that this handle has sent is stored, or if no node runs, is synced for the next."""
        self._check_up_or_offline()
        self._client.outgoing.flush(check_timeout(timeout_s))

    async def aflush(self, timeout_s: float | None = None) -> None:
        self._check_up_or_offline()
        await self._client.outgoing.aflush(check_timeout(timeout_s))

    def _check_up_or_offline(self) -> None:
        if not self._client.connection.is_offline:
            self._client.connection.check_up()

    def drain(self, timeout_s: float | None = None) -> None:
        """Flush, then wait for ready, running and retrying messages and for restarts."""
        with _draining(timeout_s) as left_s:
            self.flush(left_s())
            self._ask(_drain(left_s()), left_s())

    async def adrain(self, timeout_s: float | None = None) -> None:
        with _draining(timeout_s) as left_s:
            await self.aflush(left_s())
            await self._aask(_drain(left_s()), left_s())

    def result(self, message_id: str, timeout_s: float | None = None) -> Any:
        """Wait for a message to end, as `call` would have. Raises `UnknownMessage` if none has this id."""
        outcome = self._client.requests.outcome(as_text(message_id), check_timeout(timeout_s))
        if _is_unknown(outcome):
            raise self._why_unknown(message_id)
        return read_outcome(outcome)

    async def aresult(self, message_id: str, timeout_s: float | None = None) -> Any:
        outcome = await self._client.requests.aoutcome(as_text(message_id), check_timeout(timeout_s))
        if _is_unknown(outcome):
            raise await asyncio.to_thread(self._why_unknown, message_id)
        return read_outcome(outcome)

    def info(self, message_id: str) -> MessageInfo:
        """Where a message stands, with no wait for it. Raises `UnknownMessage` if none has this id."""
        return self.history.info(message_id)

    async def ainfo(self, message_id: str) -> MessageInfo:
        return await asyncio.to_thread(self.history.info, message_id)

    def messages(
        self,
        *,
        actor: str | None = None,
        kind: str | None = None,
        state: str | None = None,
        after: MessageInfo | int | None = None,
        limit: int | None = 100,
    ) -> list[MessageInfo]:
        """Newest first. Pass the last one as `after` to read on."""
        return self._caught_up().messages(actor=actor, kind=kind, state=state, after=after, limit=limit)

    async def amessages(
        self,
        *,
        actor: str | None = None,
        kind: str | None = None,
        state: str | None = None,
        after: MessageInfo | int | None = None,
        limit: int | None = 100,
    ) -> list[MessageInfo]:
        read = (await self._acaught_up()).messages
        return await asyncio.to_thread(read, actor=actor, kind=kind, state=state, after=after, limit=limit)

    def count(self, *, actor: str | None = None, kind: str | None = None, state: str | None = None) -> int:
        return self._caught_up().count(actor=actor, kind=kind, state=state)

    async def acount(
        self, *, actor: str | None = None, kind: str | None = None, state: str | None = None
    ) -> int:
        return await asyncio.to_thread((await self._acaught_up()).count, actor=actor, kind=kind, state=state)

    def _why_unknown(self, message_id: str) -> UnknownMessage:
        self.history.message(message_id)  # this raises if there never was such a message
        return UnknownMessage(f"The outcome of {message_id} has been pruned from the journal.")

    def replay(
        self, message_id: str, *, to: str | None = None, payload: Any = SAME, dry_run: bool = False
    ) -> Replay:
        """Deliver a stored message again, as a new trace that is linked to the old. Nothing upstream runs."""
        self.flush()
        old = self.history._envelope(message_id)
        new = build_replay(old, to, payload, self.status(), self._client.clock.time())
        if not dry_run:
            self._client.send(new)
            self.flush()
        return describe_replay(old, new)

    async def areplay(
        self, message_id: str, *, to: str | None = None, payload: Any = SAME, dry_run: bool = False
    ) -> Replay:
        await self.aflush()
        old = await asyncio.to_thread(self.history._envelope, message_id)
        new = build_replay(old, to, payload, await self.astatus(), self._client.clock.time())
        if not dry_run:
            await send_async(self._client, new)
            await self.aflush()
        return describe_replay(old, new)

    # Dead letters, traces and events

    def dead_letters(
        self,
        *,
        recipient: str | None = None,
        after: DeadLetter | str | int | None = None,
        limit: int | None = 1000,
        reason: str | None = None,
        kind: str | None = None,
        trace_id: str | None = None,
    ) -> list[DeadLetter]:
        """Oldest first. Pass the last one, or its id, as `after` to read on."""
        filters = {"recipient": recipient, "reason": reason, "kind": kind, "trace_id": trace_id}
        return self._caught_up().dead_letters(after=after, limit=limit, **filters)

    async def adead_letters(
        self,
        *,
        recipient: str | None = None,
        after: DeadLetter | str | int | None = None,
        limit: int | None = 1000,
        reason: str | None = None,
        kind: str | None = None,
        trace_id: str | None = None,
    ) -> list[DeadLetter]:
        filters = {"recipient": recipient, "reason": reason, "kind": kind, "trace_id": trace_id}
        history = await self._acaught_up()
        return await asyncio.to_thread(history.dead_letters, after=after, limit=limit, **filters)

    def trace(self, id: str) -> list[Span]:
        """The causal tree that a message or trace id belongs to. It has one root, unless part is missing."""
        return self._caught_up().trace(id)

    async def atrace(self, id: str) -> list[Span]:
        return await asyncio.to_thread((await self._acaught_up()).trace, id)

    def events(
        self,
        *,
        after: Event | int | None = None,
        limit: int | None = 1000,
        kind: str | None = None,
        name: str | None = None,
    ) -> list[Event]:
        """Oldest first: those that follow `after`, or else the latest."""
        return self._caught_up().events(after=after, limit=limit, kind=kind, name=name)

    async def aevents(
        self,
        *,
        after: Event | int | None = None,
        limit: int | None = 1000,
        kind: str | None = None,
        name: str | None = None,
    ) -> list[Event]:
        history = await self._acaught_up()
        return await asyncio.to_thread(history.events, after=after, limit=limit, kind=kind, name=name)

    def follow_events(self, after: Event | int | None = None) -> Iterator[Event]:
        """Each event from now, or after `after`, as it happens. It ends when the node does."""
        first = next(iter(self.events(limit=1)), 0) if after is None else after
        return self.history._follow_events(first, lambda: self.alive)

    async def afollow_events(self, after: Event | int | None = None) -> AsyncIterator[Event]:
        """`follow_events`, for `async for`. Without `after`, it starts from its first read."""
        last = next(iter(await self.aevents(limit=1)), 0) if after is None else after
        while self.state_dir.exists():
            was_alive = self.alive
            try:
                events = await asyncio.to_thread(self.history.events, after=last)
            except BulkheadsError:
                if was_alive and self.alive:
                    raise
                return  # a temporary journal goes with its node
            for last in events:
                yield last
            if not events:
                if not was_alive:
                    return
                await asyncio.sleep(_POLL_S)

    def _caught_up(self) -> History:
        """The journal, once it shows what this handle has sent."""
        if self._is_behind():
            with contextlib.suppress(NodeDown, StorageFull):
                self._client.outgoing.flush()
        return self.history

    async def _acaught_up(self) -> History:
        if self._is_behind():
            with contextlib.suppress(NodeDown, StorageFull):
                await self._client.outgoing.aflush()
        return self.history

    def _ask_briefly(self, request: frames.Request) -> Any:
        """A reading of the journal waits only for a moment, and not at all for a node that is down."""
        with contextlib.suppress(BulkheadsError, TimeoutError):
            return self._ask(request, _RUNNING_S) if self.alive else None

    def _is_behind(self) -> bool:
        if self._client.connection.down and not self.state_dir.exists():
            raise NodeDown(self._client.connection.down)
        return self.alive and self._client.outgoing.unconfirmed > 0

    # Ending

    def wait(self, timeout_s: float | None = None) -> bool:
        """Wait for the node to end. False if it has not, and `NodeDown` if it gave up."""
        timeout_s = check_timeout(timeout_s)
        if not (host := self._host):
            return self._client.connection.wait_until_ended(timeout_s)
        if host.gone.wait(timeout_s) and host.ending and not host.ending.clean:
            raise NodeDown(host.ending.why)
        return host.gone.is_set()

    async def await_(self, timeout_s: float | None = None) -> bool:
        """The twin of `wait`. Its name would otherwise be a keyword."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(check_timeout(timeout_s)):
                await self._client.connection.await_until_ended(None)
                if not (host := self._host):
                    return True
                while not host.gone.is_set():  # its processes outlast its goodbye by a moment
                    await asyncio.sleep(_POLL_S)
        return self.wait(0)

    def stop(self) -> None:
        """Flush, give running handlers their `shutdown_s`, and return once the node is gone."""
        if self._started:
            self._leave()
            return
        address = statedir.read_address(self.state_dir)
        with contextlib.suppress(NodeDown):
            self._client.stay_with_this_node()
            self._flush_or_warn()
            while self.alive:  # again and again, in case the supervisor process is replaced meanwhile
                self._ask(frames.Shutdown())
                self._client.connection.wait_until_ended(1)
        deadline = time.monotonic() + _STOP_FLUSH_S
        while statedir.has_host(self.state_dir) and time.monotonic() < deadline:
            if (now := statedir.read_address(self.state_dir)) and address and now.node_id != address.node_id:
                break  # the next node is up already
            time.sleep(0.002)
        self._leave()

    async def astop(self) -> None:
        await _to_the_end(self.stop)

    def close(self) -> None:
        """What leaving a `with` block does."""
        self._leave()

    async def aclose(self) -> None:
        await _to_the_end(self.close)

    def _leave(self, *, hurried: bool = False) -> None:
        if self._client.is_inherited:
            self._client.close()  # there is nothing of this process's own to flush
            return
        host = self._host
        with self._stop_locks.setdefault(os.getpid(), threading.RLock()):
            atexit.unregister(self._leave)
            try:
                self._flush_or_warn()
                if host and host.temporary and self.alive:
                    self._drain_or_warn(0 if hurried else TEMPORARY_DRAIN_S)
            finally:
                if host:
                    host.stop()
                self._client.close("The node has stopped." if host else "This handle is closed.")
                if host and host.temporary:
                    shutil.rmtree(self.state_dir, ignore_errors=True)

    def _flush_or_warn(self) -> None:
        if self.alive or self._client.connection.rejoins:
            try:
                self._client.outgoing.flush(_STOP_FLUSH_S)
            except BulkheadsError as error:
                if self._client.outgoing.is_spooled:
                    return  # the node takes them from there
                log.warning(
                    "Of the messages that this handle sent, %d went unstored. %s",
                    self._client.outgoing.unconfirmed,
                    error,
                )

    def _drain_or_warn(self, timeout_s: float) -> None:
        with contextlib.suppress(BulkheadsError, TimeoutError):
            with contextlib.suppress(CallTimeout):
                self.drain(timeout_s)
            rows = (Status(**fields) for fields in self._ask(frames.GetStatus(), 2))
            left = {status.name: status.queued + status.running for status in rows}
            left |= {f"@{fields['name']}": fields["waiting"] for fields in self._ask(frames.GetNodes(), 2)}
            if total := sum(left.values()):
                log.warning(
                    "%d unhandled messages remain (%s), and are lost with the temporary state directory. "
                    "Call drain() first, or give start() a state_dir.",
                    total,
                    ", ".join(f"{count} for {name!r}" for name, count in left.items() if count),
                )

    # Requests. An async twin that is cancelled stops waiting, and what it asked for may still be done.

    def _ask(self, request: frames.Request, timeout_s: float | None = None) -> Any:
        return _value(self._client.requests.ask(request, timeout_s))

    async def _aask(self, request: frames.Request, timeout_s: float | None = None) -> Any:
        return _value(await self._client.requests.aask(request, timeout_s))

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

    def approvals(
        self,
        *,
        limit: int | None = 1000,
        after: Approval | int | None = None,
        actor: str | None = None,
        word: str = "",
        answered: bool = False,
    ) -> list[Approval]:
        """The questions that wait for a person, oldest first, or those that were `answered`, latest first."""
        return self._caught_up().approvals(
            limit=limit, after=after, actor=actor, word=word, answered=answered
        )

    async def aapprovals(
        self,
        *,
        limit: int | None = 1000,
        after: Approval | int | None = None,
        actor: str | None = None,
        word: str = "",
        answered: bool = False,
    ) -> list[Approval]:
        read = (await self._acaught_up()).approvals
        return await asyncio.to_thread(
            read, limit=limit, after=after, actor=actor, word=word, answered=answered
        )

    def approve(self, approval_id: str, note: str = "", *, by: str = "") -> None:
        """The first answer stands. Raises `UnknownMessage` if no such approval is open."""
        request = self._decision(approval_id, True, note, by)
        self._check_it_stands(request, self._ask(request))

    async def aapprove(self, approval_id: str, note: str = "", *, by: str = "") -> None:
        request = await asyncio.to_thread(self._decision, approval_id, True, note, by)
        await asyncio.to_thread(self._check_it_stands, request, await self._aask(request))

    def reject(self, approval_id: str, note: str = "", *, by: str = "") -> None:
        request = self._decision(approval_id, False, note, by)
        self._check_it_stands(request, self._ask(request))

    async def areject(self, approval_id: str, note: str = "", *, by: str = "") -> None:
        request = await asyncio.to_thread(self._decision, approval_id, False, note, by)
        await asyncio.to_thread(self._check_it_stands, request, await self._aask(request))

    def _decision(self, approval_id: str, approved: bool, note: str, by: str) -> frames.Decide:
        decision = Decision(approved, as_text(note or ""), as_text(by or ""))
        if max(len(decision.note), len(decision.by)) > MAX_NOTE_CHARS:
            raise InvalidMessage(f"An answer's note, and its `by`, may have {MAX_NOTE_CHARS:,} characters.")
        asked = self.history.approval(approval_id)
        return frames.Decide(asked.message_id, asked.id, codec.encode(vars(decision)))

    def _check_it_stands(self, request: frames.Decide, standing: bytes | None) -> None:
        if standing != request.answer:
            self.history.approval(request.approval_id)  # this raises, and tells the answer that stands
            raise UnknownMessage(f"The approval {request.approval_id} has just ended.")

    # Keys

    def keys(self, name: str, *, after: str | None = None, limit: int | None = 1000) -> list[str]:
        """A keyed child's keys that have anything stored. Pass the last one as `after` to read on."""
        return self._caught_up().keys(name, after=after, limit=limit)

    async def akeys(self, name: str, *, after: str | None = None, limit: int | None = 1000) -> list[str]:
        return await asyncio.to_thread((await self._acaught_up()).keys, name, after=after, limit=limit)

    def erase(self, name: str, key: str, *, timeout_s: float | None = None) -> bool:
        """Cancel a key's mail, and remove all that is stored of it and its sub-agents. False if nothing was.

        After `timeout_s` it raises `TimeoutError`, and the erasure goes on.
        """
        return bool(self._ask(_erase(name, key), check_timeout(timeout_s)))

    async def aerase(self, name: str, key: str, *, timeout_s: float | None = None) -> bool:
        return bool(await self._aask(_erase(name, key), check_timeout(timeout_s)))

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
        return [_stack(**fields) for fields in self._ask(frames.GetStacks(_name(name)))]

    async def astack(self, name: str) -> list[Stack]:
        return [_stack(**fields) for fields in await self._aask(frames.GetStacks(_name(name)))]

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


async def _to_the_end(leave: Callable[[], None]) -> None:
    """A stop cannot be left half done, so it goes on even if its task is cancelled."""
    await asyncio.wrap_future(in_own_thread(leave, "bulkheads-close", daemon=False))


@contextlib.contextmanager
def _draining(timeout_s: float | None) -> Iterator[Callable[[], float | None]]:
    """Gives a function that says how much of the time is left."""
    limit_s, began = check_timeout(timeout_s), time.monotonic()
    try:
        yield lambda: None if limit_s is None else max(SHORTEST_WAIT_S, began + limit_s - time.monotonic())
    except TimeoutError:
        raise CallTimeout(f"The node was still at work after {limit_s:g} s. See its status.") from None


def _drain(left_s: float | None) -> frames.Drain:
    return frames.Drain(left_s) if left_s else frames.Drain()


def _is_unknown(outcome: Outcome) -> bool:
    return bool(outcome.failure and outcome.failure.reason == "unknown_message")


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


def _stack(actor: str, pid: int, text: str, problem: str | None) -> Stack:
    return Stack(actor, pid, with_source(text), problem)


def _erase(name: str, key: str) -> frames.Erase:
    if key is None:
        raise InvalidMessage("erase needs a key, and was given None.")
    return frames.Erase(check_address(name, key))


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
