"""`Harness`: a node inside the test's own process."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack

from ..protocols import codec, frames
from ..protocols.addresses import child_of
from ..protocols.errors import BulkheadsError, CallTimeout, InvalidSpec, NodeDown, StartFailed, suggest
from ..protocols.specs import Child, Settings, Spec, Supervisor
from ..runtime.actor import Actor
from ..runtime.client.envelopes import check_address, check_name, check_timeout, kind_of, seconds
from ..runtime.client.ref import Ref
from ..runtime.usercode import loading
from ..runtime.usercode.schema import schema_of
from ..runtime.worker.state import KEEPER, ActorState
from ..supervisor.core.mail.mailbox import Mailbox
from ..supervisor.host.check import StrPath, examine
from ..supervisor.host.configfile import read_config
from ..supervisor.host.node import TEMPORARY_DRAIN_S, Node
from ..supervisor.host.start import SettingsOptions
from .clock import FakeClock
from .crashes import Crash, CrashNotReached, Point
from .logs import stamp_records
from .node import FakeNode
from .refs import HarnessRef
from .stubs import Sent, Stub, stand_in_for
from .trees import tree_of

Part = Spec | type[Actor]


class Harness(Node):
    """A `Node` whose actors are threads that run one at a time, and whose clock is fake.

    Give it a tree, a TOML file, children or classes. The class `OrderBook` is the child "order_book".
    A `send` only queues. Whatever waits or looks first lets the actors do all that they can.
    """

    def __init__(
        self,
        *tree: Part | Sequence[Part] | StrPath,
        stubs: Iterable[Stub] = (),
        patience_s: float = 30,
        **settings: Unpack[SettingsOptions],
    ) -> None:
        """`stubs` stand in from the start. `patience_s` bounds the real time that any one wait may take."""
        given, defaults, by_name = tree_of(tree), Settings(), {stub.name: stub for stub in stubs}
        if not isinstance(given, Supervisor):
            defaults, given = read_config(given)[1], examine(given)[0]
        root, _ = examine(_with_stubs(given, by_name))  # a test may leave out actors that others name
        stamp_records()
        self._root = root.name
        self._node = FakeNode(
            root, dataclasses.replace(defaults, **settings), by_name, seconds(patience_s, "patience_s")
        )
        self._scheduler = self._node.scheduler
        self._stubs = list(by_name.values())
        self._closed = False
        super().__init__(self._node.network.new_client(FakeClock(self._scheduler)), self._node.state_dir)
        try:
            self._scheduler.wait(lambda: self._node.up or not self.alive, math.inf, "the tree to start")
            self._scheduler.settle()
            if not self._node.up:
                self._client.connection.check_up()
        except BaseException as error:
            self._leave(hurried=True)
            raise (StartFailed(str(error)) if isinstance(error, NodeDown) else error) from None

    def ref(self, name: str, key: str | None = None) -> Ref:
        return HarnessRef(self._client, name, key)

    # Time

    def now(self) -> float:
        """The fake time, in seconds since the epoch. Actors read it with `ctx.now()`."""
        return self._scheduler.wall

    def advance(self, duration_s: float) -> None:
        """Move the clock on, and run all that falls due on the way, each thing at its own time."""
        self._check_open()
        self._scheduler.advance(seconds(duration_s, "duration_s"))

    # Looking inside

    def state(self, name: str, key: str | None = None) -> Any:
        """A copy of the actor's committed state: what its next instance would start with."""
        box = self._box(name := check_address(name, key))
        actor_schema = schema_of(cls := loading.resolve(box.spec._actor_path))
        if actor_schema.state is None or box.spec.name in self._node.stubs:
            raise BulkheadsError(f"{name!r} declares no state. For its attributes, use actor({name!r}).")
        if box.spec.keyed and name == box.spec.name:
            raise BulkheadsError(f"Each key of {name!r} has its own state. Give the key too.")
        with self._scheduler.lock:
            stored = (box.state if box.name == name else None) or self._node.journal.state(name)
        kept = ActorState(cls, actor_schema.state)
        if stored is None and (live := self._instances(name)):
            return vars(live[0])[KEEPER].committed()  # `__init__` may have given the first state
        kept.load(name, stored, actor_schema.new_state)
        kept.adopt_drafts()
        return kept.use()

    def _instances(self, name: str) -> list[Any]:
        return [actor for process in self._node.processes.values() for actor in process.instances(name)]

    def actor(self, name: str, key: str | None = None, *, replica: int = 0) -> Any:
        """The live instance. A restart makes a new one."""
        self._box(name := check_address(name, key))
        live = self._instances(name)
        if not 0 <= replica < len(live):
            why = f"has {len(live)} replicas" if live else "is stopped, restarting or asleep"
            raise BulkheadsError(f"{name!r} {why}, so there is no such instance.")
        return live[replica]

    def sent(
        self,
        sender: str | None = None,
        *,
        recipient: str | None = None,
        kind: str | Callable[..., Any] | None = None,
    ) -> list[Sent]:
        """What actors have sent, published and forwarded, in the order committed. Payloads are plain data."""
        self._settle()
        kind = None if kind is None else kind_of(kind)
        return [
            Sent(e.sender, e.recipient, e.kind, codec.decode(e.payload), e.id)
            for e in self._node.output
            if sender in (None, e.sender, child_of(e.sender))
            and recipient in (None, e.recipient, child_of(e.recipient))
            and kind in (None, e.kind)
        ]

    def _settle(self) -> None:
        self._check_open()
        self._scheduler.settle()

    def _ask(self, request: frames.Request, timeout_s: float | None = None) -> Any:
        if isinstance(request, frames.InjectFault) and request.fault not in ("kill", "segfault"):
            raise BulkheadsError(f"The fault {request.fault!r} needs real processes. Use bulkheads.start.")
        self._scheduler.settle()  # so that the answer takes in what has been sent
        return super()._ask(request, timeout_s)

    async def _aask(self, request: frames.Request, timeout_s: float | None = None) -> Any:
        return self._ask(request, timeout_s)

    def _is_behind(self) -> bool:
        self._settle()
        return False

    def _check_open(self) -> None:
        if self._closed:
            raise NodeDown("The harness is closed.")

    def _box(self, name: str) -> Mailbox:
        self._settle()
        boxes = self._node.core.messages.mailboxes
        box = boxes.get(name) or boxes.get(child_of(name))
        if box is None or (name != child_of(name) and not box.spec.keyed):
            raise BulkheadsError(f"No actor is named {name!r}. {suggest(name, boxes.names)}")
        return box

    # Stubs and faults

    def stub(self, name: str | Child, actor: type[Actor] | None = None, /, **answers: Any) -> Stub:
        """Put a `Stub` in the place of the child of this name, or add it under the root if there is none."""
        self._check_open()
        stub = Stub(name, actor, **answers)
        self._node.stubs[stub.name] = stub
        self._stubs.append(stub)
        if stub.name in self._node.core.messages.mailboxes:
            self.restart(stub.name)
        else:
            self.start_child(self._root, stand_in_for(stub.child))
        return stub

    def crash(
        self,
        name: str,
        key: str | None = None,
        *,
        before_step: str | None = None,
        in_step: str | None = None,
        after_step: str | None = None,
        before_commit: bool = False,
        kind: str | Callable[..., Any] | None = None,
        times: int = 1,
    ) -> Crash:
        """Kill the actor, as SIGKILL would, the next `times` that it reaches this point.

        `in_step` is after the step's function has run and before its result is stored. `before_commit` is as
        a handler returns. If the point is not reached, closing the harness raises `CrashNotReached`.
        """
        self._check_open()
        steps: dict[Point, str | None] = {
            "before_step": before_step,
            "in_step": in_step,
            "after_step": after_step,
        }
        points = {point: check_name(step, point) for point, step in steps.items() if step is not None}
        if before_commit:
            points["before_commit"] = ""
        if len(points) != 1:
            raise TypeError("crash takes one of before_step, in_step, after_step and before_commit=True.")
        if type(times) is not int or times < 1:
            raise ValueError(f"times={times!r} must be a whole number, 1 or more.")
        crash = Crash(
            check_address(name, key), *points.popitem(), None if kind is None else kind_of(kind), times
        )
        self._node.crashes.append(crash)
        return crash

    # Ending

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._leave(hurried=kind is not None)

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.__exit__(kind)

    def stop(self) -> None:
        self._leave()

    async def astop(self) -> None:
        self._leave()

    async def aclose(self) -> None:
        self._leave()

    async def await_(self, timeout_s: float | None = None) -> bool:
        return await self._client.connection.await_until_ended(check_timeout(timeout_s))

    def _leave(self, *, hurried: bool = False) -> None:
        """`hurried` means that the test has failed already, and that nothing should hide why."""
        if self._closed:
            return
        atexit.unregister(self._leave)
        try:
            with contextlib.suppress(NodeDown, *([Exception] if hurried else [])):
                if not hurried:
                    with contextlib.suppress(CallTimeout):
                        self.drain(TEMPORARY_DRAIN_S)
                if not any(actor.runs for actor in self._scheduler.actors):
                    self._ask(frames.Shutdown())
                    self.wait()
        finally:
            self._closed = True
            self._node.close()
        if not hurried:
            self.verify()

    def verify(self) -> None:
        """Raise if an assertion has failed in a stub, or a crash has not happened. Closing does this too."""
        if not self._closed:
            self._settle()
        for stub in self._stubs:
            if failed := stub._failed_assertions:
                stub._failed_assertions = []
                raise failed[0]
        if missed := [crash for crash in self._node.crashes if crash.count < crash.times]:
            self._node.crashes.clear()
            raise CrashNotReached("\n".join(crash._complaint() for crash in missed))


def _with_stubs(root: Supervisor, stubs: dict[str, Stub]) -> Supervisor:
    """Those that replace no child go first, so that they are up for the others' `__init__`."""

    def replace(spec: Spec) -> Spec:
        if isinstance(spec, Child):
            return stand_in_for(spec) if spec.name in stubs else spec
        if spec.name in stubs:
            raise InvalidSpec(f"{spec.name!r} is a supervisor. Stub the actors under it.")
        return dataclasses.replace(spec, children=[replace(child) for child in spec.children])

    if not stubs:
        return root
    names = {spec.name for spec in root.walk()}
    added = [stand_in_for(stub.child) for stub in stubs.values() if stub.name not in names]
    return dataclasses.replace(root, children=[*added, *map(replace, root.children)])
