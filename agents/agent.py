"""`Agent`: an actor whose handlers give tasks to a model."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar, overload

from bulkheads import Actor, InvalidSpec, Reject, Retry

from ..runtime.client.waiting import run_now
from ..runtime.usercode.schema import schema_of
from . import cancelling, settings
from .conversation.messages import Conversation
from .delegation.subagents import Delegator, Strategy, run_group
from .delegation.tasks import Task
from .errors import drop_own_frames
from .ignored import refuse_ignored
from .limits import limits_of, within
from .media import Media
from .output import output_schema_for
from .text import steady
from .tools.results import as_text
from .tools.toolbox import toolbox_for, toolbox_of
from .waits import Waits

T = TypeVar("T")


class Agent(Actor, settings.AgentSettings):
    """Give it a `system` prompt, `@tool` methods, and handlers that call `ask`.

    Each setting is a class attribute, which `__init__` or the child's `args` can replace.
    """

    __settings__: ClassVar[tuple[str, ...]] = (*settings.NAMES, "_inherited")

    @classmethod
    def __named_actors__(cls, args: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        return settings.named_actors(args.get("budget", cls.budget), args.get("mcp", cls.mcp))

    @classmethod
    def __preload__(cls) -> None:
        from . import loop, model_call  # noqa: F401
        from .providers import choice, warmup

        choice.provider_class(cls.provider)
        warmup.warm_up(cls)
        settings.validators()
        toolbox_of(cls)

    def __ready__(self) -> None:
        from .metering import Pacing
        from .providers.choice import provider_for

        cls: type = type(self)
        if not schema_of(cls).handlers:
            raise InvalidSpec(
                f"{type(self).__name__} has no @handler. For an agent in TOML alone, "
                "use actor = 'bulkheads.agents:SimpleAgent'."
            )
        # Only now, since `__init__` may have chosen another provider or model.
        inherited = dict(vars(self).pop("_inherited", {}))
        max_depth = inherited.pop("max_depth", None)
        own = {name for name, value in vars(self).items() if value is not None}
        if self.api_key_env in settings.KEY_VARIABLES.get(
            settings.vendor_of(inherited.get("provider", self.provider)), ()
        ):
            own.add("base_url")  # it asked for the usual key, and not for that to go to its parent's server
        vars(self).update(settings.inheritable(inherited, own, self.provider))
        settings.check_settings(self)
        refuse_ignored(self, Agent)
        if max_depth is not None:
            self.max_depth = min(self.max_depth, max_depth)
        toolbox_for(self)
        self.__provider, self.__pacing = provider_for(self), Pacing()
        self.__talking = threading.Lock()
        self.__atalking = asyncio.Lock()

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
    def ask(self, task: Any, **options: Any) -> Any:
        """Give the model a task, run the tools that it calls, and return its result as an `output`.

        `check` fails a result by returning False or a complaint, or by raising `ValueError`.
        Its turns are stored under the task's text. If that differs from run to run, give a `name`.
        With `stream`, the model's text is emitted as it comes, if the caller is streaming.
        Raises `AgentFailed`, `ProviderRefused`, or a `Retry` that waits: let those leave the handler.
        """
        self.ctx._refuse_batch("ask")
        self.ctx._connection.warn_if_on_loop("ask", "aask")
        try:
            return run_now(self.__run_loop(task, None, **options))
        except (Reject, Retry) as error:
            drop_own_frames(error)
            raise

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
    async def aask(self, task: Any, **options: Any) -> Any:
        """`ask`, without blocking the event loop. Async tools run on that loop, and plain ones in threads.

        If it is cancelled, it hangs up, and accounts for what was used before it raises.
        """
        self.ctx._refuse_batch("aask")
        loop = asyncio.get_running_loop()
        try:
            return await self.__beside_others(lambda: self.__run_loop(task, loop, **options))
        except (Reject, Retry) as error:
            drop_own_frames(error)
            raise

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
        try:
            return run_group(
                Delegator(self.ctx, self, self.max_parallel), list(tasks), strategy, max_restarts, name
            )
        except (Reject, Retry) as error:
            drop_own_frames(error)
            raise

    async def adelegate(
        self,
        tasks: Sequence[Task],
        *,
        strategy: Strategy = "one_for_one",
        max_restarts: int = 2,
        name: str | None = None,
    ) -> list[Any]:
        try:
            return await self.__beside_others(
                lambda: cancelling.in_thread(
                    lambda: self.delegate(tasks, strategy=strategy, max_restarts=max_restarts, name=name)
                )
            )
        except (Reject, Retry) as error:
            drop_own_frames(error)
            raise

    async def __beside_others(self, work: Callable[[], Awaitable[T]]) -> T:
        """A message has `max_parallel` at once."""
        limits = limits_of(self.ctx)  # now, as the wait for a place uses the deadline too
        if within.get():  # what called this tool has one of the places, and waits for it
            return await work()
        limits.places = limits.places or asyncio.Semaphore(self.max_parallel)
        limits.tasks.add(ended := asyncio.get_running_loop().create_future())
        try:
            try:
                async with limits.places:
                    return await work()
            finally:
                limits.tasks.remove(ended)
                ended.set_result(None)
        except Exception:
            # This ends the handler, and the replies that the others wait for would be paid for twice.
            while limits.tasks:
                await asyncio.wait(limits.tasks)
            raise

    async def __run_loop(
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
        from .loop import AgentLoop
        from .model_call import ModelCaller

        state = getattr(self, "state", None)
        kept = state if isinstance(state, Conversation) and not within.get() else None
        task = (media := Media(self.ctx, kept)).labelled(task)
        text, output_schema = as_text(task), output_schema_for(output)
        step = limits_of(self.ctx).name("ask", name or (steady(task), output_schema.schema))
        if not text.strip():
            raise Reject("the task is empty, so there is nothing to ask", reason="invalid_payload")
        limit = self.max_result_tokens if max_result_tokens is None else max_result_tokens
        if not (limit is None or (isinstance(limit, int) and limit >= 1)):
            raise ValueError(f"max_result_tokens={limit!r:.80} must be a whole number, 1 or more.")
        waits = Waits(self.ctx, blocks=loop is None)
        caller = ModelCaller(self, self.__provider, self.__pacing, waits, media)
        asking = AgentLoop(self, waits, caller, step, text, output_schema, limit, check, kept, loop, stream)
        with self.__talking if kept and not loop else contextlib.nullcontext():
            async with self.__atalking if kept and loop else contextlib.nullcontext():
                return await asking.run()
