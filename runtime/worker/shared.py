"""Many messages at once: async handlers as tasks on the main thread's loop, and plain ones in threads.

The node gives each running message, or each key, the number of a consumer. An exception ends only that.
A key with no async handler keeps one thread for all its code, as it would have in a process of its own.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from ...protocols import frames
from ...protocols.envelope import Failure
from ...protocols.errors import StartFailed
from ...protocols.runs import opened
from .connection import ActorConnection, Order, no_results
from .context import Context, NewContext
from .edits.owners import Owners, report_switches
from .failures import failure_of
from .instance import ActorClass, Instance
from .invocation import Invocation, current_key
from .invoker import Handler, record_ends
from .loop_watch import LoopWatch

T = TypeVar("T")

QUIT = Failure("normal", "it called ctx.stop()")
"""Tells an actor's own stop from one that was asked of it, after which a reload would start another."""
TASKS_END_S = 1.0
_FEWEST_THREADS = 32


@dataclass(eq=False, slots=True)
class Consumer:
    number: int
    ctx: Context
    variables: contextvars.Context
    """The context variables that each of its messages starts from."""
    threads: ThreadPoolExecutor
    instance: Instance | None = None
    work: Invocation | None = None
    tasks: WeakSet[asyncio.Task[Any]] | None = None
    """Of a key: all that its code has started. They end with it."""
    is_closing: bool = False
    is_ending: bool = False


_consumer: contextvars.ContextVar[Consumer | None] = contextvars.ContextVar(
    "bulkheads_consumer", default=None
)


@dataclass(eq=False)
class SharedRunner:
    of: ActorClass
    connection: ActorConnection
    loop: asyncio.AbstractEventLoop
    cursor_fd: int
    new_context: NewContext
    consumers: dict[int, Consumer] = field(default_factory=dict)
    instance: Instance | None = None
    """The one that all messages share, unless the child is keyed."""

    def __post_init__(self) -> None:
        threads = max(self.of.spec.concurrency, _FEWEST_THREADS)
        self._threads = ThreadPoolExecutor(self.of.spec.concurrency, "bulkheads-handler")
        self.loop.set_default_executor(ThreadPoolExecutor(threads, "asyncio"))
        self._owners: WeakKeyDictionary[asyncio.Task[Any], int] = WeakKeyDictionary()
        self._own_tasks: set[asyncio.Task[Any]] = set()
        self.loop.set_task_factory(self._make_task)
        if self.of.schema.state:
            report_switches(self.loop, _owners_here)
        self._begun = self._outside_loop = 0
        self._has_closed_all = False
        self._watch = LoopWatch(self.connection, self.loop, self._holder)

    def wait_for(self, value: Awaitable[T]) -> T:
        async def wait() -> T:
            return await value

        return asyncio.run_coroutine_threadsafe(wait(), self.loop).result()

    @property
    def is_stopping(self) -> bool:
        return self.connection.stopping or bool(self.instance and self.instance.ctx._stops)

    def work(self) -> None:
        """Begin on all that the node has sent. Mail that comes after a stop goes back with the process."""
        orders = self.connection.orders
        while orders:
            order = orders.popleft()
            if isinstance(order, frames.Deliver | frames.OpenKey):
                if self.is_stopping:
                    continue
                self._begun += 1
                os.lseek(self.cursor_fd, self._begun * 2 + 1, 0)
            self._obey(order)
        if self.is_stopping and not self._has_closed_all:
            self._has_closed_all = True
            for consumer in list(self.consumers.values()):
                self._close(consumer)

    def _obey(self, order: Order) -> None:
        consumer = self.consumers.get(order.consumer)
        match order:
            case frames.OpenKey():
                self._open(order)
            case frames.Deliver() if self.instance:
                variables = contextvars.copy_context()
                consumer = Consumer(
                    order.consumer, self.instance.ctx, variables, self._threads, self.instance
                )
                self.consumers[consumer.number] = consumer
                self._begin(consumer, order)
            case frames.Deliver() if consumer and not consumer.is_ending:
                self._begin(consumer, order)
            case frames.CloseKey() if consumer:
                self._close(consumer)
            case frames.Interrupt() if consumer and (work := consumer.work):
                work.interrupted = True
                if work.task:
                    work.has_heard = work.task.cancel()
                else:
                    consumer.ctx._wake_sleepers()

    # Tasks

    def _make_task(self, loop: Any, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coroutine, loop=loop, **options)
        variables = options.get("context")
        if consumer := _consumer.get() if variables is None else variables.get(_consumer):
            self._owners[task] = consumer.number
            if consumer.tasks is not None:
                consumer.tasks.add(task)
        return task

    def _spawn(self, consumer: Consumer, coroutine: Coroutine[Any, Any, None], name: str) -> None:
        variables = consumer.variables.copy()
        variables.run(_consumer.set, consumer)
        self._own_tasks.add(task := self.loop.create_task(coroutine, name=name, context=variables))
        task.add_done_callback(self._own_tasks.discard)
        self._watch.begin()

    def _holder(self) -> tuple[int, str]:
        """The consumer whose code has the main thread, and what it is doing. It is for another thread."""
        task = asyncio.current_task(self.loop)
        number = self._outside_loop or (self._owners.get(task, 0) if task else 0)
        work = (consumer := self.consumers.get(number)) and consumer.work
        return number, f"the handler {work.envelope.kind!r}" if work else "a key's own code"

    def _outside_the_loop(self, consumer: Consumer, code: Callable[..., T], *args: Any) -> T:
        self._outside_loop = consumer.number
        self._watch.begin()
        try:
            return code(*args)
        finally:
            self._outside_loop = 0

    # Messages

    def _begin(self, consumer: Consumer, order: frames.Deliver) -> None:
        assert consumer.instance
        mail, invoker = opened(order.mail), consumer.instance.invoker
        envelope = mail[0]
        handler = invoker.handlers.get(envelope.kind, invoker.fallback)
        work = consumer.work = Invocation(envelope, self.connection.clock.monotonic())
        work.past, work.batch = order.past.get(envelope.id), mail if handler.is_batch else None
        if not self.instance:
            consumer.ctx._running = work
        self.connection.busy = True
        self._spawn(consumer, self._handle(consumer, work, handler), _title(work))

    async def _handle(self, consumer: Consumer, work: Invocation, handler: Handler) -> None:
        assert consumer.instance
        connection, ctx, message_id = self.connection, consumer.ctx, work.envelope.id
        began_at, results, failure = work.began_at, no_results(), None
        try:
            work.check_interrupted()
            if self.of.spec.rate_limit or self.of.spec.key_rate_limit:
                with connection.lock:
                    connection.send(frames.Began(consumer.number))
            if handler.is_async:
                work.task = asyncio.current_task()
                end = await consumer.instance.invoker.arun(work, handler)
            else:
                variables = contextvars.copy_context()
                end = await self.loop.run_in_executor(
                    consumer.threads, variables.run, _in_thread, work, handler
                )
            if isinstance(end, BaseException):
                raise end
            work.open, work.task = False, asyncio.current_task()
            if work.interrupted:  # it has swallowed that, and what it returns may be half done
                raise asyncio.CancelledError
            if work.items_ahead:
                await ctx._items.acatch_up(work, is_last=True)
            await ctx._sender.aflush()
            record_ends(results, work, end, connection.clock.monotonic() - began_at)
        except GeneratorExit:
            raise
        except BaseException as error:
            failure = failure_of(error, "interrupted" if work.interrupted else "crashed")
        work.open, work.task, work.notes, work.at_end = False, None, None, None
        connection.readers_left.pop(message_id, None)
        if failure:
            consumer.work = None
            return await self._end(consumer, failure, was_running=True)
        results.consumer, results.started_at = (
            consumer.number,
            connection.clock.time() - sum(results.durations_s),
        )
        with connection.lock:
            connection.flush()
            connection.send(results)
        ctx._stops, consumer.work = ctx._stops or work.stops, None
        if self.instance:
            self._forget(consumer)
        elif consumer.is_closing or ctx._stops:
            self._close(consumer)
        return None

    def _forget(self, consumer: Consumer) -> None:
        del self.consumers[consumer.number]
        self.connection.busy = bool(self.consumers)
        if self.is_stopping and self.connection.idling and not (self.consumers and self._has_closed_all):
            self.loop.stop()

    # Keys

    def _open(self, order: frames.OpenKey) -> None:
        ctx, variables = self.new_context(order.name, order.consumer), contextvars.copy_context()
        consumer = Consumer(
            order.consumer, ctx, variables, ThreadPoolExecutor(1, "bulkheads-key"), tasks=WeakSet()
        )
        self.consumers[consumer.number] = consumer
        variables.run(_consumer.set, consumer)
        variables.run(current_key.set, order.name)

        def start() -> Instance | BaseException:
            return _caught(variables.run, Instance, self.of, ctx, order.state, self.wait_for)

        async def start_in_thread() -> None:
            self._on_started(consumer, await self.loop.run_in_executor(consumer.threads, start))

        if self.of.is_async:
            asyncio.set_event_loop(self.loop)
            self._on_started(consumer, self._outside_the_loop(consumer, start))
        else:
            self._spawn(consumer, start_in_thread(), f"{order.name} __init__")

    def _on_started(self, consumer: Consumer, instance: Instance | BaseException) -> None:
        if isinstance(instance, BaseException):
            failure = failure_of(instance, "crashed")
            if isinstance(instance, StartFailed):
                failure.type = failure.traceback = ""  # it names the cause and the mend itself
            return self._spawn(consumer, self._end(consumer, failure), f"{consumer.ctx.name} ending")
        consumer.instance = instance
        if consumer.is_closing or consumer.ctx._stops:
            return self._close(consumer)
        with self.connection.lock:
            return self.connection.send(frames.KeyOpened(consumer.number))

    def _close(self, consumer: Consumer) -> None:
        """As soon as it is between messages."""
        consumer.is_closing = True
        consumer.ctx._notice_stop()
        if consumer.instance and not (self.instance or consumer.work or consumer.is_ending):
            consumer.is_ending = True
            self._spawn(consumer, self._stop(consumer, consumer.instance), f"{consumer.ctx.name} on_stop")

    async def _stop(self, consumer: Consumer, instance: Instance) -> None:
        if consumer.ctx._stops:
            return await self._end(consumer, QUIT)
        try:
            if self.of.is_async:
                result = instance.stop()
            else:
                variables = contextvars.copy_context()
                result = await self.loop.run_in_executor(
                    consumer.threads, _caught, variables.run, instance.stop
                )
            if isinstance(result, BaseException):
                raise result
            if inspect.isawaitable(result):
                await result
        except (Exception, SystemExit) as error:
            return await self._end(consumer, failure_of(error, "crashed"))
        return await self._end(consumer, None)

    async def _end(self, consumer: Consumer, failure: Failure | None, *, was_running: bool = False) -> None:
        consumer.is_ending = True
        if consumer.tasks is not None:
            if tasks := {task for task in consumer.tasks if not task.done()} - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=TASKS_END_S / 2)
            await consumer.ctx._sender.aflush()
            consumer.ctx._sender.end()
            consumer.threads.shutdown(wait=False)
        with self.connection.lock:
            self.connection.flush()
            self.connection.send(frames.ConsumerEnded(consumer.number, failure, was_running))
        self._forget(consumer)


def _title(work: Invocation) -> str:
    return f"{work.envelope.recipient} {work.envelope.kind} {work.envelope.id}"


def _in_thread(work: Invocation, handler: Handler) -> Any:
    thread = threading.current_thread()
    name, thread.name = thread.name, _title(work)
    try:
        return _caught(handler.run, work, handler)
    finally:
        thread.name = name


def _caught(code: Callable[..., T], *args: Any) -> T | BaseException:
    """A future cannot carry every exception, and puts its own in the place of some."""
    try:
        return code(*args)
    except BaseException as error:
        return error


def _owners_here() -> Owners | None:
    consumer = _consumer.get()
    return (
        consumer.instance.state.owners if consumer and consumer.instance and consumer.instance.state else None
    )
