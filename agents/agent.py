"""`Agent`: an actor whose handlers give tasks to a model."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
import typing
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, TypeVar, overload

from bulkheads import Actor, InvalidSpec, Message, Reject, handlers

from . import settings
from .contract import contract_for
from .conversation import Conversation
from .delegation import Strategy, run_group
from .errands import Task
from .text import digest, render
from .toolbox import toolbox_of, within

T = TypeVar("T")


class Agent(Actor, settings.AgentSettings):
    """Give it a `system` prompt, `@tool` methods, and handlers that call `ask`.

    Each setting is a class attribute, which `__init__` or the child's `args` can replace.
    """

    __settings__: ClassVar[tuple[str, ...]] = settings.NAMES

    @classmethod
    def __preload__(cls) -> None:
        from . import inquiry, meter, warmup  # noqa: F401

        warmup.warm_up(cls)
        settings.validators()
        toolbox_of(cls)

    def __ready__(self) -> None:
        from .meter import Meter

        if not handlers(type(self)):
            raise InvalidSpec(
                f"{type(self).__name__} has no @handler. For an agent in TOML alone, "
                "use actor = 'bulkheads.agents:SimpleAgent'."
            )
        settings.check_settings(self)
        toolbox_of(type(self))
        self.__meter = Meter(self)
        self.__run: tuple[Message | None, Counter[str]] = None, Counter()
        self.__naming, self.__talking = threading.Lock(), threading.Lock()
        self.__threads = ThreadPoolExecutor(self.max_parallel, "bulkheads-ask")
        self.__under_way: set[asyncio.Future[Any]] = set()

    @overload
    def ask(
        self,
        task: Any,
        *,
        check: Callable[[str], object] | None = None,
        name: str | None = None,
        max_result_tokens: int | None = None,
        stream: bool = False,
    ) -> str: ...
    @overload
    def ask(
        self,
        task: Any,
        *,
        output: type[T],
        check: Callable[[T], object] | None = None,
        name: str | None = None,
        max_result_tokens: int | None = None,
        stream: bool = False,
    ) -> T: ...
    def ask(self, task: Any, **terms: Any) -> Any:
        """Give the model a task, run the tools that it calls, and return its result as an `output`.

        `check` fails a result by returning False or a complaint, or by raising `ValueError`.
        Its turns are stored under the task's text. If that differs from run to run, give a `name`.
        With `stream`, the model's text is emitted as it comes, if the caller is streaming.
        Raises `AgentFailed`, `ProviderRefused`, or a `Retry` that waits: let those leave the handler.
        """
        return self.__inquire(task, None, **terms)

    @overload
    async def aask(
        self,
        task: Any,
        *,
        check: Callable[[str], object] | None = None,
        name: str | None = None,
        max_result_tokens: int | None = None,
        stream: bool = False,
    ) -> str: ...
    @overload
    async def aask(
        self,
        task: Any,
        *,
        output: type[T],
        check: Callable[[T], object] | None = None,
        name: str | None = None,
        max_result_tokens: int | None = None,
        stream: bool = False,
    ) -> T: ...
    async def aask(self, task: Any, **terms: Any) -> Any:
        """`ask`, without blocking the event loop. Async tools run on that loop."""
        loop = asyncio.get_running_loop()
        return await self.__in_thread(lambda: self.__inquire(task, loop, **terms))

    def delegate(
        self,
        tasks: Sequence[Task],
        *,
        strategy: Strategy = "one_for_one",
        max_restarts: int = 2,
        name: str | None = None,
    ) -> list[Any]:
        """Run tasks side by side, and return their results in order.

        When one fails, `strategy` says what is done again: that task, all of them, or it and those after
        it. After `max_restarts` such rounds this raises `DelegationFailed`.
        """
        if strategy not in typing.get_args(Strategy):
            raise ValueError(f"strategy={strategy!r} must be one of {', '.join(typing.get_args(Strategy))}.")
        tasks = list(tasks)
        work = [(task.name, task.kind_name, callable(task.payload) or task.payload) for task in tasks]
        return run_group(self, self.__step("group", name or work), tasks, strategy, max_restarts)

    async def adelegate(
        self,
        tasks: Sequence[Task],
        *,
        strategy: Strategy = "one_for_one",
        max_restarts: int = 2,
        name: str | None = None,
    ) -> list[Any]:
        return await self.__in_thread(
            lambda: self.delegate(tasks, strategy=strategy, max_restarts=max_restarts, name=name)
        )

    async def __in_thread(self, work: Callable[[], T]) -> T:
        if within.get():  # what called this tool holds one of the threads, and waits for it
            return await asyncio.to_thread(work)
        loop = asyncio.get_running_loop()
        future = loop.run_in_executor(self.__threads, contextvars.copy_context().run, work)
        self.__under_way.add(future)
        future.add_done_callback(self.__under_way.discard)
        try:
            return await future
        except Exception:
            # This ends the handler, and the replies that the others wait for would be paid for twice.
            while self.__under_way:
                await asyncio.wait(self.__under_way)
            raise

    @property
    def _usage_name(self) -> str:
        """All the keys of a keyed child count as one agent."""
        return self.label or self.ctx.name.partition("/")[0]

    def _scrub(self, text: str) -> str:
        return self.__meter.provider.scrub(text)

    def __inquire(
        self,
        task: Any,
        loop: asyncio.AbstractEventLoop | None,
        /,
        *,
        output: Any = str,
        check: Callable[[Any], object] | None = None,
        name: str | None = None,
        max_result_tokens: int | None = None,
        stream: bool = False,
    ) -> Any:
        from .inquiry import Inquiry

        text, contract = render(task), contract_for(output)
        step = self.__step("ask", name or (_steady(task), contract.schema))
        if not text.strip():
            raise Reject("the task is empty, so there is nothing to ask", reason="invalid_payload")
        state = getattr(self, "state", None)
        kept = state if isinstance(state, Conversation) and not within.get() else None
        limit = self.max_result_tokens if max_result_tokens is None else max_result_tokens
        if not (isinstance(limit, int) and limit >= 1):
            raise ValueError(f"max_result_tokens={limit!r:.80} must be a whole number, 1 or more.")
        with self.__talking if kept else contextlib.nullcontext():
            return Inquiry(self, self.__meter, step, text, contract, limit, check, kept, loop, stream).run()

    def __step(self, kind: str, about: Any) -> str:
        """By content and not by place, so that an `ask` that a later run skips leaves the others theirs."""
        message, name = self.ctx.message, f"{kind}:{digest(within.get(), _steady(about))}"
        with self.__naming:
            if self.__run[0] is not message:
                self.__run = message, Counter()
            self.__run[1][name] += 1
            return f"{name}:{self.__run[1][name]}"


def _steady(value: Any) -> Any:
    """With its sets in order, since theirs differs from one process to the next."""
    if isinstance(value, set | frozenset):
        return sorted(render(_steady(item)) for item in value)
    if isinstance(value, list | tuple):
        return [_steady(item) for item in value]
    if isinstance(value, dict):
        return [(_steady(key), _steady(item)) for key, item in value.items()]
    fields = getattr(type(value), "model_fields", None) or getattr(value, "__dataclass_fields__", None)
    return {name: _steady(getattr(value, name, None)) for name in fields} if fields else value
