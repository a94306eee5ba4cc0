"""`Node`: a handle on a running node."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from pathlib import Path
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar, Unpack

from ..protocols import addresses, codec, frames
from ..protocols.envelope import Failure
from ..protocols.errors import (
    BulkheadsError,
    CallTimeout,
    ChildError,
    InvalidSpec,
    NodeDown,
    ReloadFailed,
    StorageFull,
    UnknownMessage,
    suggest,
)
from ..protocols.pipes import wire_text
from ..protocols.records import DeadLetter, Event, Replay, Span, Stats, Status
from ..protocols.sealed import seal
from ..protocols.specs import Child, Spec, Supervisor
from ..runtime import procs
from ..runtime.client import Client
from ..runtime.drafts import SAME, CallOptions, check_name, draft_publication, version_of
from ..runtime.ref import Ref, send_async
from ..runtime.replies import read_outcome
from .host import Host, log
from .journal.history import History
from .journal.spans import plain
from .replay import draft_replay

P = ParamSpec("P")
R = TypeVar("R")

TEMPORARY_DRAIN_S = 5.0
_STOP_FLUSH_S = 10.0
_ERRORS: dict[str, type[BulkheadsError]] = {
    "invalid_spec": InvalidSpec,
    "unknown_message": UnknownMessage,
    "storage_full": StorageFull,
    "reload_failed": ReloadFailed,
}


def twin(method: Callable[Concatenate[Node, P], R]) -> Callable[Concatenate[Node, P], Coroutine[Any, Any, R]]:
    async def run(node: Node, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await asyncio.to_thread(method, node, *args, **kwargs)

    run.__name__, run.__doc__ = (
        f"a{method.__name__}",
        f"`{method.__name__}`, without blocking the event loop.",
    )
    return run


class Node:
    """Made by `start` or `connect`, and safe to share between threads.

    Leaving a `with` block stops a node that this process started, and only lets go of one that it joined.
    """

    def __init__(self, client: Client, state_dir: Path, host: Host | None = None) -> None:
        self._client = client
        self._host = host
        self._owner_pid = os.getpid()
        self._stop_lock = threading.RLock()
        self.state_dir = state_dir
        self.history = History(state_dir)
        atexit.register(self._leave)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._leave(hurried=kind is KeyboardInterrupt)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await asyncio.to_thread(self.__exit__, kind)

    @property
    def pid(self) -> int:
        """Of the supervisor process."""
        return self._host.pid if self._host else self._client.node_pid

    @property
    def alive(self) -> bool:
        """False once the root has stopped or given up."""
        return not (self._client.down or (self._host and self._host.gone.is_set()))

    # Messages

    def ref(self, name: str, key: str | None = None) -> Ref:
        """An actor's address. A keyed child has one actor for each `key`, which may be any text."""
        return Ref(self._client, name, key)

    def publish(
        self, topic: str, kind: str | Callable[..., Any], payload: Any = None, **options: Unpack[CallOptions]
    ) -> str:
        """Send a copy to every child that subscribes to the topic. Returns the publication's id."""
        return self._client.send(draft_publication(topic, kind, payload, options))

    async def apublish(
        self, topic: str, kind: str | Callable[..., Any], payload: Any = None, **options: Unpack[CallOptions]
    ) -> str:
        return await send_async(self._client, draft_publication(topic, kind, payload, options))

    def flush(self, timeout_s: float | None = None) -> None:
        """Return once all that this handle has sent is stored."""
        if self._client.down:
            raise NodeDown(self._client.down)
        self._client.flush(timeout_s)

    def drain(self, timeout_s: float | None = None) -> None:
        """Flush, then wait for ready, running and retrying messages and for restarts."""
        timeout_s, began = self._client.limit(timeout_s), time.monotonic()
        try:
            self.flush(None if timeout_s is None else max(timeout_s, 0.05))
            left_s = None if timeout_s is None else max(0.05, float(began + timeout_s - time.monotonic()))
            self._ask(frames.Drain(left_s) if left_s else frames.Drain(), left_s)
        except TimeoutError:
            raise CallTimeout(f"The node was still at work after {timeout_s:g} s. See its status.") from None

    def result(self, message_id: str, timeout_s: float | None = None) -> Any:
        """Wait for a message to end, as `call` would have. Raises `UnknownMessage` if none has this id."""
        outcome = self._client.outcome(_text(message_id), self._client.limit(timeout_s))
        if outcome.failure and outcome.failure.reason == "unknown_message":
            self.history.message(message_id)
            raise UnknownMessage(f"The outcome of {message_id} has been pruned from the journal.")
        return read_outcome(outcome)

    def cancel(self, message_id: str) -> bool:
        """Withdraw a waiting message, stop a running one and its nested calls, or end a timer.

        False if nothing with this id is unfinished. A handler that finishes first keeps its result.
        """
        return bool(self._ask(frames.Cancel(_text(message_id))))

    def wake(self, signal: str) -> int:
        """Return the messages that are parked until this signal to their lanes, and count them."""
        return int(self._ask(frames.Wake(check_name(signal, "a signal"))))

    def replay(
        self, message_id: str, *, to: str | None = None, payload: Any = SAME, dry_run: bool = False
    ) -> Replay:
        """Deliver a stored message again, as a new trace that is linked to the old. Nothing upstream runs."""
        self.flush()
        old = self.history._envelope(message_id)
        new = draft_replay(old, to, payload)
        recipient = new.recipient
        actors = [name for name, status in self.status().items() if status.kind == "actor"]
        if not (new.terms and new.terms.published) and addresses.child_of(recipient) not in actors:
            text = f"no actor is named {recipient!r}. {suggest(recipient, actors)}"
            raise Failure("unknown_actor", text).as_error(old.id)
        if not dry_run:
            self._client.send(new)
            self.flush()
        return Replay(new.id or None, old.id, recipient, new.kind, plain(new.payload))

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

    def retry_dead_letter(self, id: str, *, payload: Any = SAME) -> None:
        """Queue it again, with its id and its steps, and with new attempts."""
        request = frames.RetryDeadLetter(_text(id))
        if payload is not SAME:
            request.payload, request.version = codec.encode(payload), version_of(payload)
        self._ask(request)

    def purge_dead_letters(self, ids: Iterable[str]) -> int:
        """Delete these for good, and return how many there were."""
        return int(
            self._ask(
                frames.PurgeDeadLetters([_text(found) for found in ([ids] if isinstance(ids, str) else ids)])
            )
        )

    def trace(self, id: str) -> list[Span]:
        """The causal tree that a message or trace id belongs to. It has one root, unless part is missing."""
        return self._caught_up().trace(id)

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

    def follow_events(self, after: Event | int | None = None) -> Iterator[Event]:
        """Each event from now, or after `after`, as it happens. It ends when the node does."""
        first = next(iter(self.events(limit=1)), 0) if after is None else after
        return self.history.follow_events(first, lambda: self.alive)

    def _caught_up(self) -> History:
        """The journal, once it shows what this handle has sent."""
        if self._client.down and not self.state_dir.exists():
            raise NodeDown(self._client.down)
        if self.alive and self._client.unconfirmed:
            with contextlib.suppress(NodeDown, StorageFull):
                self._client.flush()
        return self.history

    # The tree

    def status(self) -> dict[str, Status]:
        """Every listed child and supervisor, in the order of the tree."""
        return {fields["name"]: Status(**fields) for fields in self._ask(frames.GetStatus())}

    def stats(self) -> Stats:
        return Stats(**self._ask(frames.GetStats()))

    def start_child(self, supervisor: str, spec: Spec) -> None:
        """Add a child, last in this supervisor's list, and return once it is up."""
        if not isinstance(spec, Child | Supervisor):
            raise InvalidSpec(f"start_child takes Child(name, actor), not {spec!r:.80}.")
        self._ask(frames.StartChild(_text(supervisor), seal(spec)))

    def terminate_child(self, name: str) -> None:
        """Stop a child. It keeps its mailbox and state, unless it is temporary."""
        self._ask(frames.ChangeChild("terminate", _name(name)))

    def restart_child(self, name: str) -> None:
        """Start a child that is stopped."""
        self._ask(frames.ChangeChild("restart", _name(name)))

    def delete_child(self, name: str) -> None:
        """Take a stopped child off its list. Its mail is dead-lettered."""
        self._ask(frames.ChangeChild("delete", _name(name)))

    def restart(self, name: str, *, reset_state: bool = False) -> None:
        """Stop a child if it runs, and start it again. `reset_state` discards its stored state."""
        self._ask(frames.ChangeChild("reset_state" if reset_state else "recycle", _name(name)))

    def reload(self, tree: Supervisor | None = None) -> None:
        """Move every actor to the code as it is now, between messages, and return once the new ones serve.

        A node that was started from a TOML file reads it again, unless `tree` is given.
        Raises `ReloadFailed` if the code cannot be imported or started. The old code then still serves.
        """
        if not isinstance(tree, Supervisor | None):
            raise InvalidSpec(f"reload takes Supervisor(name, children) or nothing, not {tree!r:.80}.")
        self._ask(frames.Reload(seal(tree) if tree else None))

    def pause(self, name: str) -> None:
        """Give an actor no more mail until `resume`. Its mailbox still takes sends and calls."""
        self._ask(frames.ChangeChild("pause", _name(name)))

    def resume(self, name: str) -> None:
        self._ask(frames.ChangeChild("resume", _name(name)))

    def inject_fault(
        self,
        fault: Literal["kill", "freeze", "segfault", "kill_fork_server", "kill_supervisor"],
        name: str = "",
        replica: int = 0,
    ) -> int | None:
        """Have the node harm one of its own processes. Returns the actor's pid, if one was struck."""
        if fault not in (faults := ("kill", "freeze", "segfault", "kill_fork_server", "kill_supervisor")):
            raise ValueError(f"{fault!r} is not a fault. {suggest(fault, faults)}")
        return self._ask(frames.InjectFault(fault, _name(name), abs(replica)))  # type: ignore[no-any-return]

    def _ask(self, request: frames.Request, timeout_s: float | None = None) -> Any:
        answer = self._client.ask(request, timeout_s)
        if (error := answer.error) is None:
            return answer.value
        raise (
            _ERRORS[error.reason](error.text)
            if error.reason in _ERRORS
            else ChildError(error.text, error.reason)
        )

    # Ending

    def wait(self, timeout_s: float | None = None) -> bool:
        """Wait for the node to end. False if it has not, and `NodeDown` if it gave up."""
        if not self._host:
            return self._client.wait_until_down(timeout_s)
        if self._host.gone.wait(timeout_s) and self._host.ending and not self._host.ending.clean:
            raise NodeDown(self._host.ending.why)
        return self._host.gone.is_set()

    def stop(self) -> None:
        """Flush, give running handlers their `shutdown_s`, and return once the node is gone."""
        if self._host:
            self._leave()
            return
        with contextlib.suppress(NodeDown):
            self._flush_or_warn()
            while self.alive:  # again and again, in case the supervisor process is replaced meanwhile
                self._ask(frames.Shutdown())
                self._client.wait_until_down(1)
        pid, started = self.pid, procs.start_time(self.pid)
        deadline = time.monotonic() + _STOP_FLUSH_S
        while started and procs.start_time(pid) == started and time.monotonic() < deadline:
            time.sleep(0.002)
        self._leave()

    def close(self) -> None:
        """What leaving a `with` block does."""
        self._leave()

    def _leave(self, *, hurried: bool = False) -> None:
        if os.getpid() != self._owner_pid:
            return  # a fork of the host, which owns neither the node nor these sockets
        with self._stop_lock:
            atexit.unregister(self._leave)
            try:
                self._flush_or_warn()
                if self._host and self._host.temporary and self.alive:
                    self._drain_or_warn(0 if hurried else TEMPORARY_DRAIN_S)
            finally:
                if self._host:
                    self._host.stop()
                self._client.close("The node has stopped." if self._host else "This handle is closed.")
                if self._host and self._host.temporary:
                    shutil.rmtree(self.state_dir, ignore_errors=True)

    def _flush_or_warn(self) -> None:
        if self.alive:
            try:
                self._client.flush(_STOP_FLUSH_S)
            except BulkheadsError as error:
                log.warning(
                    "Of the messages that this handle sent, %d went unstored. %s",
                    self._client.unconfirmed,
                    error,
                )

    def _drain_or_warn(self, timeout_s: float) -> None:
        with contextlib.suppress(BulkheadsError, TimeoutError):
            with contextlib.suppress(CallTimeout):
                self.drain(timeout_s)
            rows = (Status(**fields) for fields in self._ask(frames.GetStatus(), 2))
            left = {status.name: status.queued + status.running for status in rows}
            if total := sum(left.values()):
                log.warning(
                    "%d unhandled messages remain (%s), and are lost with the temporary state directory. "
                    "Call drain() first, or give start() a state_dir.",
                    total,
                    ", ".join(f"{count} for {name!r}" for name, count in left.items() if count),
                )

    aflush = twin(flush)
    adrain = twin(drain)
    aresult = twin(result)
    acancel = twin(cancel)
    awake = twin(wake)
    areplay = twin(replay)
    adead_letters = twin(dead_letters)
    aretry_dead_letter = twin(retry_dead_letter)
    apurge_dead_letters = twin(purge_dead_letters)
    atrace = twin(trace)
    aevents = twin(events)
    astatus = twin(status)
    astats = twin(stats)
    astart_child = twin(start_child)
    aterminate_child = twin(terminate_child)
    arestart_child = twin(restart_child)
    adelete_child = twin(delete_child)
    arestart = twin(restart)
    areload = twin(reload)
    apause = twin(pause)
    aresume = twin(resume)
    astop = twin(stop)
    aclose = twin(close)


def _text(value: object) -> str:
    return wire_text(str(value))


def _name(value: object) -> str:
    return addresses.normal(str(value)) if addresses.SLASH in str(value) else _text(value)
