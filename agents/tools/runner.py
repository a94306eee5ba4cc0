"""An agent's tools, and how the calls of one turn are carried out."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
import logging
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from bulkheads import Context, InvalidSpec, Park, Reject, Retry

from ...protocols import codec
from ...protocols.frames import BINDING_STEP
from ...runtime.worker import step_effects
from .. import cancelling
from ..conversation.finished import EarlierCalls, FinishedCall, Result, common, describe
from ..conversation.messages import Block, Message, ModelReply
from ..conversation.unfinished import WITHDRAW, OpenTurn, waiting_text
from ..conversation.waiting import WaitingCalls
from ..delegation.subagents import Delegator, subagent
from ..delegation.tasks import Task, TaskResult
from ..errors import HALTS, ProviderRefused
from ..limits import limits_of, need_time, only_once, within
from ..mcp.tools import McpTool, Servers
from ..settings import AgentSettings, usage_name
from ..text import count_tokens, digest, render, shorten, steady
from .definition import MARK, MethodTool, ToolError
from .results import Unreadable, as_text, drain
from .workspace import Workspace

log = logging.getLogger("bulkheads.agents")

_ERROR_CHARS = 2_000
_HALTS = HALTS - {"provider_error"}
"""That one may be the fault of what the model asked, so the model is told."""

_holds_tool_loop: contextvars.ContextVar[bool] = contextvars.ContextVar("holds_tool_loop", default=False)
"""This code runs inside an async tool that has the process's loop for tools until it returns."""


class Toolbox:
    def __init__(self, cls: type) -> None:
        self.methods: dict[str, MethodTool] = {}
        self.subagents: dict[str, subagent] = {}
        self.definitions: list[Block] = []
        for name in sorted(dir(cls)):  # in a steady order, as the cache and thinking blocks depend on it
            member = inspect.getattr_static(cls, name)
            if isinstance(member, subagent):
                self.subagents[name] = member
                self.definitions.append(member._offer(name))
            elif marked := _marked_method(cls, name):
                self.methods[name] = MethodTool(name, marked)
                self.definitions.append(self.methods[name].definition)
        for name in BUILT_IN.keys() & {*self.methods, *self.subagents}:
            raise InvalidSpec(f"{cls.__name__}.{name} has the name of a built-in tool. Rename it.")


def _marked_method(cls: type, name: str) -> Any:
    """An override is a tool if the method that it overrides is."""
    members = (vars(base).get(name) for base in cls.__mro__)
    found = next((m for m in members if inspect.isfunction(m) and hasattr(m, MARK)), None)
    return found if callable(inspect.getattr_static(cls, name)) else None


WORKSPACE_TOOLS = {name: MethodTool(name, getattr(Workspace, name)) for name in ("read_result", "write_todo")}
BUILT_IN = WORKSPACE_TOOLS | {WITHDRAW: MethodTool(WITHDRAW, WaitingCalls.withdraw_waiting_call)}
toolbox_of: Callable[[type], Toolbox] = functools.cache(Toolbox)


class ToolRunner:
    """Carries out the tool calls of one conversation, and adds each to `finished`.

    `loop` is the handler's, if the task runs in a thread. `open_turn` is stored if the agent `keeps` it.
    """

    def __init__(
        self,
        agent: AgentSettings,
        ctx: Context,
        scrub: Callable[[str], str],
        workspace: Workspace,
        loop: asyncio.AbstractEventLoop | None,
        task: str,
        earlier: EarlierCalls,
        finished: list[FinishedCall],
        waiting: WaitingCalls,
        open_turn: OpenTurn,
        *,
        keeps: bool,
    ) -> None:
        self._waiting = waiting
        self._open_turn = open_turn
        self._keeps = keeps
        self._shown: dict[str, Block | None] = {}
        self._agent = agent
        self._ctx, self._scrub = ctx, scrub
        self._workspace = workspace
        self._loop = loop
        self._task = task
        self._earlier = earlier
        self._finished = finished
        self._box = box = toolbox_of(type(agent))
        # Offered from the first turn, since a change of tools would cost the cache and the thinking.
        has_tools = box.definitions or agent.mcp
        wanted = {"read_result": has_tools and agent.max_tool_result_tokens, "write_todo": agent.todo}
        built_in = {name: tool for name, tool in BUILT_IN.items() if wanted.get(name, waiting.calls)}
        self._methods: dict[str, MethodTool | McpTool] = {**box.methods, **built_in}
        self.definitions = box.definitions + [tool.definition for tool in built_in.values()]
        self._servers, self._own = (
            Servers(ctx, agent.mcp, scrub, workspace),
            (self._methods, self.definitions),
        )

    def catch_up(self, step: str, history: list[Message] | None) -> list[Block]:
        """Take up the tools that its MCP servers have now, and return the news for the model."""
        notices, served = self._servers.catch_up(step, history), self._servers.tools
        self._methods = self._own[0] | served
        self.definitions = self._own[1] + [tool.definition for tool in served.values()]
        return notices

    def answer(self, step: str, turn: ModelReply, shown: list[Block | None]) -> list[Result]:
        """`shown` has each call as the conversation is to hold it, or None if it holds it already."""
        calls, results = turn.calls, dict[int, Result]()
        self._shown = {call["id"]: each for call, each in zip(calls, shown, strict=True)}
        # The conversation will say that they were made, whatever becomes of the message.
        token = step_effects.binding.set(step_effects.binding.get() or self._keeps)
        try:
            for place, result in self._answers(step, turn):
                results[place] = result
                self._note(calls[place], result)
                if self._keeps and not self._open_turn.has_effects and self._ctx.has_step(BINDING_STEP):
                    self._open_turn.has_effects = True
                    self._open_turn.store()
        except Park:
            self._note_waiting([call for place, call in enumerate(calls) if place not in results])
            raise
        finally:
            step_effects.binding.reset(token)
        return [results[place] for place in range(len(calls))]

    def _answers(self, step: str, turn: ModelReply) -> Iterator[tuple[int, Result]]:
        """Sub-agents all run at once, and meanwhile methods run in the order asked."""
        calls, tasks = turn.calls, dict[int, Task]()
        steps = {place: self._step_of(f"{step}/{place}", call) for place, call in enumerate(calls)}
        for place, call in enumerate(calls):  # first, since this turn may park and the other then go on
            if waits := self._waits_already(steps[place], call):
                del steps[place]
                yield place, waits
        for place in steps:
            if offered := self._box.subagents.get(calls[place]["name"]):
                try:
                    if known := self._earlier.answer(self._describe("", calls[place])):
                        yield place, known
                    else:
                        tasks[place] = offered._task_for(calls[place]["input"])
                except ToolError as error:
                    yield place, (str(error), True)
        began = time.monotonic()
        self._note_begun([calls[place] for place in tasks if not self._ctx.has_step(steps[place])])
        delegator = Delegator(self._ctx, self._agent, self._agent.max_parallel)
        wave = delegator.send_all({f"{steps[p]}/task": task for p, task in tasks.items()}, _HALTS)
        for place in steps:
            if calls[place]["name"] not in self._box.subagents:
                yield place, self._use(steps[place], calls[place], turn)
        for place, ending in zip(tasks, wave.finish(), strict=True):
            call = calls[place]
            if ending.reason in _HALTS:
                halt = ProviderRefused if ending.reason.startswith("provider_") else Reject
                raise halt(f"{call['name']} cannot go on: {ending.failure}", reason=ending.reason)
            result = self._ctx.step(steps[place], functools.partial(self._report, call, ending, began))
            self._finished.append(self._describe(steps[place], call))
            yield place, result

    def _step_of(self, place: str, call: Block) -> str:
        """A method's has its name, for the dead letter of a call that is interrupted."""
        if call["name"] in self._box.subagents:
            return place
        return f"{place}/tool:{re.sub(r'[^a-zA-Z0-9_-]', '', call['name'])[:64]}"

    def _waits_already(self, step: str, call: Block) -> Result | None:
        """The answer to a call that an earlier turn is waiting to make."""
        ctx, told = self._ctx, f"{step}/waits"
        if ctx.has_step(told):
            return ctx.step(told, lambda: ("", False))
        if self._waiting.calls and not ctx.has_step(step):
            this = self._describe_if_valid(call)
            if waiting := this and self._waiting.same_as(this.key):
                return ctx.step(told, lambda: (f"From an earlier turn, {waiting_text(waiting)}", False))
        return None

    def _describe(self, step: str, call: Block) -> FinishedCall:
        if call["name"] in self._box.subagents:
            return describe(step, call, call["input"], is_task=True)
        return describe(step, call, self._stable(call, self._read(call)[1]))

    def _describe_if_valid(self, call: Block) -> FinishedCall | None:
        with contextlib.suppress(Exception):  # the model is told why when the call's own turn comes
            return self._describe("", call)
        return None

    def _use(self, step: str, call: Block, turn: ModelReply) -> Result:
        ctx, began = self._ctx, time.monotonic()
        try:
            tool, arguments = self._read(call)
        except (Reject, Retry):
            raise
        except Exception as error:
            told = _told(error)
            return ctx.step(step, lambda: self._hand_in(call, told, began))
        options = tool.options
        stable = self._stable(call, arguments)
        this = describe(step, call, stable, repeat=options.repeat)
        if (known := self._earlier.answer(this)) and not ctx.has_step(step):
            return known
        if options.approval and not ctx.has_step(step):
            if render(stable) != render(
                tool.arguments.shown(arguments)
            ):  # it is to get the very defaults that are approved
                arguments = ctx.step(f"{step}/arguments", lambda: arguments)
            if refusal := self._refusal(step, call, arguments, turn):
                return ctx.step(step, lambda: self._hand_in(call, (refusal, True), began))
        if not ctx.has_step(step):
            need_time(ctx, repeat=options.repeat)
        run = functools.partial(self._call, step, call, arguments)
        token = only_once.set(only_once.get() or not options.repeat)
        try:
            with contextlib.nullcontext() if options.repeat else cancelling.put_off():
                result = ctx.step(step, run, repeat=options.repeat)
        finally:
            only_once.reset(token)
        if call["name"] not in WORKSPACE_TOOLS:
            self._finished.append(this)
        return result

    def _stable(self, call: Block, arguments: dict[str, Any]) -> Any:
        """As plain data, without the defaults that are made anew at each reading."""
        tool, again = self._read(call)
        return common(tool.arguments.shown(arguments), tool.arguments.shown(again))

    def _note(self, call: Block, result: Result) -> None:
        if shown := self._shown[call["id"]]:
            self._open_turn.note(shown, result)

    def _note_begun(self, calls: list[Block]) -> None:
        if self._keeps and calls:
            for shown in filter(None, (self._shown[call["id"]] for call in calls)):
                self._open_turn.note_begun(shown)
            self._open_turn.store()

    def _note_waiting(self, calls: list[Block]) -> None:
        """All that are left of the round, since they too will be made when it goes on."""
        if self._keeps:
            for call in calls:
                if this := self._describe_if_valid(call):
                    self._open_turn.note_waiting(self._shown[call["id"]] or call, this.key, this.shown)
            self._open_turn.store()

    def _read(self, call: Block) -> tuple[MethodTool | McpTool, dict[str, Any]]:
        if (tool := self._methods.get(call["name"])) is None:
            names = ", ".join(definition["name"] for definition in self.definitions) or "none"
            raise ToolError(f"There is no such tool. The tools are: {names}.")
        return tool, tool.arguments.read(call["input"])

    def _refusal(self, step: str, call: Block, arguments: dict[str, Any], turn: ModelReply) -> str | None:
        """Parks the message until a person has decided."""
        tool, ctx = self._methods[call["name"]], self._ctx
        needs = tool.options.approval
        if callable(needs) and not ctx.step(f"{step}/needs", lambda: bool(needs(**_named(needs, arguments)))):
            return None
        about = {"Tool": tool.definition["description"], "Task": self._task, "Model": turn.said}
        lines = [f"{name}: {shorten(' '.join(text.split()), 2_000)}" for name, text in about.items() if text]
        question = "\n".join([f"May {usage_name(self._agent, ctx)} call {call['name']}?", *lines])
        shown = tool.arguments.shown(arguments)
        details = {key: shown[key] for key in (*call["input"], *shown) if key in shown}
        name = f"{step}/{digest(call['name'], steady(details))}"
        decision = ctx.approval(question, details, name=name, timeout_s=tool.options.approval_timeout_s)
        if decision.timed_out:
            return "This call needs a person's approval, and nobody answered in time. It was not made."
        return None if decision else f"A person refused this call. {decision.note}".strip()

    def run(self, step: str, code: Callable[[], Any]) -> Any:
        """The user's code, which may be async."""
        token = within.set(step)
        try:
            return self._wait_for(value) if inspect.isawaitable(value := code()) else value
        finally:
            within.reset(token)
            limits_of(self._ctx).is_fresh = False

    def _call(self, step: str, call: Block, arguments: dict[str, Any]) -> Result:
        name, began = call["name"], time.monotonic()
        owner = (
            self._workspace if name in WORKSPACE_TOOLS else self._waiting if name == WITHDRAW else self._agent
        )
        if not (tool := self._methods[name]).options.repeat:
            self._note_begun([call])
        method = tool.caller(step) if isinstance(tool, McpTool) else getattr(owner, name)
        try:
            value = self.run(step, lambda: method(**arguments))
            result = as_text(self.run(step, lambda: drain(value))), False
        except (Reject, Retry):
            raise
        except Unreadable as error:
            # For a tool that must not repeat it is no error, which would invite a second call.
            log.error("The result of the tool %s cannot be given to the model: %s.", name, error)
            result = f"The call was made, but its result cannot be shown: {error}.", tool.options.repeat
        except Exception as error:
            result = _told(error)
        return self._hand_in(call, result, began)

    def _report(self, call: Block, ending: TaskResult, began: float) -> Result:
        failure = f"It failed ({ending.reason}): {ending.failure}"
        text = failure if ending.reason else as_text(codec.plain(ending.result))
        return self._hand_in(call, (text, bool(ending.reason)), began)

    def _hand_in(self, call: Block, result: Result, began: float) -> Result:
        text, failed = self._scrub(result[0]), result[1]
        details: dict[str, Any] = {"input": shorten(render(call["input"]), 300), "tokens": count_tokens(text)}
        if failed:
            text = shorten(text, _ERROR_CHARS)
            details["error"] = shorten(text, 300)
        elif call["name"] not in WORKSPACE_TOOLS:
            text = self._workspace.put_away(text)
        name = call["name"] if call["name"] in {*self._methods, *self._box.subagents} else "(unknown)"
        self._ctx.record("tool", name, duration_s=time.monotonic() - began, **details)
        if self._keeps:  # inside the step, since a cancel kills the process as soon as that is stored
            self._note(call, (text, failed))
            self._open_turn.store()
        return text, failed

    def _wait_for(self, awaitable: Awaitable[Any]) -> Any:
        async def wait() -> Any:
            task, loop = asyncio.current_task(), asyncio.get_running_loop()
            assert task
            with cancelling.waking(lambda: loop.call_soon_threadsafe(task.cancel)):
                return await awaitable

        if self._loop:
            try:
                return asyncio.run_coroutine_threadsafe(wait(), self._loop).result()
            except concurrent.futures.CancelledError:
                cancelling.check()
                raise
        # In a thread, since this one may be inside a running loop.
        context = contextvars.copy_context()
        if _holds_tool_loop.get():  # to wait for that loop would be to wait for ourselves
            with concurrent.futures.ThreadPoolExecutor(1, "bulkheads-tools") as thread:
                return thread.submit(context.run, asyncio.run, wait()).result()
        context.run(_holds_tool_loop.set, True)
        return _tool_thread().submit(_tool_loop().run, wait(), context=context).result()


@functools.cache
def _tool_thread() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(1, "bulkheads-tools")


@functools.cache
def _tool_loop() -> asyncio.Runner:
    """One loop for the life of the process, so that a tool can keep a connection on it."""
    return asyncio.Runner()


def _named(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Those that it takes."""
    takes = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in takes.values())
    return {name: value for name, value in arguments.items() if takes_all or name in takes}


def _told(error: Exception) -> Result:
    return str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}", True
