"""An agent's tools, and how the calls of one turn are carried out."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import re
import time
from collections.abc import Callable
from typing import Any

from bulkheads import Park, Reject, Retry

from ...protocols import codec
from ...protocols.frames import BINDING_STEP
from ...protocols.transcripts import Entry
from ...runtime.client.waiting import run_now
from ...runtime.worker import step_effects
from ..conversation.finished import EarlierCalls, FinishedCall, Result, common, describe
from ..conversation.messages import INVALID_JSON, MEDIA_LABEL, Block, Message, ModelReply
from ..conversation.unfinished import WITHDRAW, OpenTurn, waiting_text
from ..conversation.waiting import WaitingCalls
from ..delegation.subagents import Delegator
from ..delegation.tasks import Task, TaskResult
from ..errors import HALTS, ProviderRefused
from ..limits import need_time, only_once
from ..mcp.tools import McpTool, Servers
from ..media import Media
from ..settings import AgentSettings, usage_name
from ..text import count_tokens, digest, render, shorten, steady
from ..transcript import Recorder
from ..waits import Waits
from .definition import MethodTool, ToolError, arguments_for, question_for, refusal_text
from .results import Unreadable, as_text, drain
from .running import UserCode, is_async
from .toolbox import BUILT_IN, WORKSPACE_TOOLS, toolbox_for
from .workspace import Workspace

log = logging.getLogger("bulkheads.agents")

_ERROR_CHARS = 2_000
_HALTS = HALTS - {"provider_error"}
"""That one may be the fault of what the model asked, so the model is told."""


class ToolRunner:
    """Carries out the tool calls of one conversation, and adds each to `finished`.

    `loop` is the handler's, if the task was given with `aask`. `open_turn` is stored if the agent `keeps` it.
    """

    def __init__(
        self,
        agent: AgentSettings,
        waits: Waits,
        scrub: Callable[[str], str],
        workspace: Workspace,
        loop: asyncio.AbstractEventLoop | None,
        task: str,
        earlier: EarlierCalls,
        finished: list[FinishedCall],
        waiting: WaitingCalls,
        open_turn: OpenTurn,
        media: Media,
        recorder: Recorder,
        *,
        keeps: bool,
    ) -> None:
        self._waiting, self._media, self._recorder = waiting, media, recorder
        self._places: dict[int, str] = {}
        """In the transcript, by the identity of each call of this round."""
        self._open_turn = open_turn
        self._keeps = keeps
        self._shown: dict[str, Block | None] = {}
        self._agent = agent
        self._waits, self._ctx, self._scrub = waits, waits.ctx, scrub
        self._workspace = workspace
        self.code = UserCode(waits.ctx, loop)
        self._task = task
        self._earlier = earlier
        self._finished = finished
        self._box = box = toolbox_for(agent)
        # Offered from the first turn, since a change of tools would cost the cache and the thinking.
        has_tools = box.definitions or agent.mcp
        wanted = {"read_result": has_tools and agent.max_tool_result_tokens, "write_todo": agent.todo}
        built_in = {name: tool for name, tool in BUILT_IN.items() if wanted.get(name, waiting.calls)}
        self._methods: dict[str, MethodTool | McpTool] = {**box.methods, **built_in}
        self.definitions = box.definitions + [tool.definition for tool in built_in.values()]
        self._servers, self._own = (
            Servers(waits, agent.mcp, scrub, workspace),
            (self._methods, self.definitions),
        )

    async def catch_up(self, step: str, history: list[Message] | None) -> list[Block]:
        """Take up the tools that its MCP servers have now, and return the news for the model."""
        notices, served = await self._servers.catch_up(step, history), self._servers.tools
        self._methods = self._own[0] | served
        self.definitions = self._own[1] + [tool.definition for tool in served.values()]
        return notices

    async def answer(self, step: str, turn: ModelReply, shown: list[Block | None]) -> list[Result]:
        """`shown` has each call as the conversation is to hold it, or None if it holds it already."""
        calls, results = turn.calls, dict[int, Result]()
        self._shown = {call["id"]: each for call, each in zip(calls, shown, strict=True)}
        self._places = {id(call): f"{step}/{place}/result" for place, call in enumerate(calls)}
        # The conversation will say that they were made, whatever becomes of the message.
        token = step_effects.binding.set(step_effects.binding.get() or self._keeps)

        def note(place: int, result: Result) -> None:
            results[place] = result
            self._note(calls[place], result)
            if self._keeps and not self._open_turn.has_effects and self._ctx.has_step(BINDING_STEP):
                self._open_turn.has_effects = True
                self._open_turn.store()

        try:
            await self._answer_all(step, turn, note)
        except Park:
            self._note_waiting([call for place, call in enumerate(calls) if place not in results])
            raise
        finally:
            step_effects.binding.reset(token)
        return [results[place] for place in range(len(calls))]

    async def _answer_all(self, step: str, turn: ModelReply, note: Callable[[int, Result], None]) -> None:
        """Sub-agents all run at once, and meanwhile methods run in the order asked."""
        calls, tasks = turn.calls, dict[int, Task]()
        steps = {place: self._step_of(f"{step}/{place}", call) for place, call in enumerate(calls)}
        for place, call in enumerate(calls):  # first, since this turn may park and the other then go on
            if waits := await self._waits_already(steps[place], call):
                del steps[place]
                note(place, self._record(call, waits))
        for place in steps:
            if offered := self._box.subagents.get(calls[place]["name"]):
                try:
                    if known := self._earlier.answer(self._describe("", calls[place])):
                        note(place, self._record(calls[place], known))
                    else:
                        tasks[place] = offered._task_for(calls[place]["input"])
                except ToolError as error:
                    note(place, self._record(calls[place], (str(error), True)))
        began = time.monotonic()
        self._note_begun([calls[place] for place in tasks if not self._ctx.has_step(steps[place])])
        delegator = Delegator(self._ctx, self._agent, self._agent.max_parallel)
        jobs = {f"{steps[place]}/task": task for place, task in tasks.items()}
        group = await self._waits.in_thread(lambda: delegator.send_all(jobs, _HALTS)) if jobs else None
        for place in steps:
            if calls[place]["name"] not in self._box.subagents:
                note(place, await self._use(steps[place], calls[place], turn))
        endings = await self._waits.in_thread(group.finish) if group else []
        for place, ending in zip(tasks, endings, strict=True):
            call = calls[place]
            if ending.reason in _HALTS:
                halt = ProviderRefused if ending.reason.startswith("provider_") else Reject
                raise halt(f"{call['name']} cannot go on: {ending.failure}", reason=ending.reason)
            result = await self._waits.keep(
                steps[place], functools.partial(self._report, call, ending, began)
            )
            self._finished.append(self._describe(steps[place], call))
            note(place, result)

    def _step_of(self, place: str, call: Block) -> str:
        """A method's has its name, for the dead letter of a call that is interrupted."""
        if call["name"] in self._box.subagents:
            return place
        return f"{place}/tool:{re.sub(r'[^a-zA-Z0-9_-]', '', call['name'])[:64]}"

    async def _waits_already(self, step: str, call: Block) -> Result | None:
        """The answer to a call that an earlier turn is waiting to make."""
        ctx, told = self._ctx, f"{step}/waits"
        if ctx.has_step(told):
            return ctx.step(told, lambda: ("", False))
        if self._waiting.calls and not ctx.has_step(step):
            this = self._describe_if_valid(call)
            if waiting := this and self._waiting.same_as(this.key):
                return await self._waits.keep(
                    told, lambda: (f"From an earlier turn, {waiting_text(waiting)}", False)
                )
        return None

    def _describe(self, step: str, call: Block) -> FinishedCall:
        if call["name"] in self._box.subagents:
            return describe(step, call, call["input"], is_task=True)
        return describe(step, call, self._stable(call, self._read(call)[1]))

    def _describe_if_valid(self, call: Block) -> FinishedCall | None:
        with contextlib.suppress(Exception):  # the model is told why when the call's own turn comes
            return self._describe("", call)
        return None

    async def _use(self, step: str, call: Block, turn: ModelReply) -> Result:
        ctx, began = self._ctx, time.monotonic()
        try:
            tool, arguments = self._read(call)
        except (Reject, Retry):
            raise
        except Exception as error:
            told = _told(error)
            return await self._waits.keep(step, lambda: self._hand_in(call, told, began))
        options = tool.options
        stable = self._stable(call, arguments)
        this = describe(step, call, stable, repeat=options.repeat)
        if (known := self._earlier.answer(this)) and not ctx.has_step(step):
            return self._record(call, known)
        if options.approval and not ctx.has_step(step):
            if render(stable) != render(
                tool.arguments.shown(arguments)
            ):  # it is to get the very defaults that are approved
                arguments = await self._waits.keep(f"{step}/arguments", lambda: arguments)
            if refusal := await self._refusal(step, call, arguments, turn):
                return await self._waits.keep(step, lambda: self._hand_in(call, (refusal, True), began))
        if not ctx.has_step(step):
            need_time(ctx, repeat=options.repeat)
        if (
            self._waits.blocks
            or ctx.has_step(step)
            or is_async(self._method_for(self._waits, step, call["name"]))
        ):
            result = await self._call_once(self._waits, step, call, arguments)
        else:
            blocking = Waits(ctx, blocks=True)
            result = await self._waits.in_thread(
                lambda: run_now(self._call_once(blocking, step, call, arguments))
            )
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
        if INVALID_JSON in call["input"]:
            raise ToolError("The arguments are not a JSON object.")
        return tool, tool.arguments.read(call["input"])

    async def _refusal(
        self, step: str, call: Block, arguments: dict[str, Any], turn: ModelReply
    ) -> str | None:
        """Parks the message until a person has decided."""
        tool, ctx = self._methods[call["name"]], self._ctx
        needs = tool.options.approval
        if callable(needs) and not await self._waits.keep(
            f"{step}/needs", lambda: bool(needs(**arguments_for(needs, arguments)))
        ):
            return None
        about = {"Tool": tool.definition["description"], "Task": self._task, "Model": turn.said}
        question = question_for(usage_name(self._agent, ctx), call["name"], about)
        shown = tool.arguments.shown(arguments)
        details = {key: shown[key] for key in (*call["input"], *shown) if key in shown}
        name = f"{step}/{digest(call['name'], steady(details))}"
        decision = await self._waits.approval(question, details, name, tool.options.approval_timeout_s)
        return refusal_text(decision)

    async def _call_once(self, waits: Waits, step: str, call: Block, arguments: dict[str, Any]) -> Result:
        repeat = self._methods[call["name"]].options.repeat
        work = functools.partial(self._call, waits, step, call, arguments)
        token = only_once.set(only_once.get() or not repeat)
        try:
            stepping = waits.step(step, work, repeat=repeat, keep_state=True)
            return await (stepping if repeat else waits.to_the_end(stepping))
        finally:
            only_once.reset(token)

    def _method_for(self, waits: Waits, step: str, name: str) -> Callable[..., Any]:
        if isinstance(tool := self._methods[name], McpTool):
            return functools.partial(tool.call, waits, step)
        if tool.function:
            return tool.function
        owner = (
            self._workspace if name in WORKSPACE_TOOLS else self._waiting if name == WITHDRAW else self._agent
        )
        method: Callable[..., Any] = getattr(owner, name)
        return method

    async def _call(self, waits: Waits, step: str, call: Block, arguments: dict[str, Any]) -> Result:
        name, began, code = call["name"], time.monotonic(), self.code
        if not (tool := self._methods[name]).options.repeat:
            self._note_begun([call])
        method = self._method_for(waits, step, name)
        try:
            # Our own coroutine needs no loop to block on.
            blocks = waits.blocks and not isinstance(tool, McpTool)
            value = await code.run(step, lambda: method(**arguments), blocks=blocks)
            value = await code.run(step, lambda: drain(value, self._media.labelled), blocks=blocks)
            result = as_text(self._media.labelled(value)), False
            await self._media.store(result[0], waits)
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

    def _record(self, call: Block, result: Result) -> Result:
        """Whole, though the model may be shown less."""
        entry = Entry("result", result[0], call["name"], call["id"], result[1])
        self._recorder.record(self._places[id(call)], [entry])
        return result

    def _hand_in(self, call: Block, result: Result, began: float) -> Result:
        self._record(call, result)
        text, failed = self._scrub(result[0]), result[1]
        details: dict[str, Any] = {"input": shorten(render(call["input"]), 300), "tokens": count_tokens(text)}
        if failed:
            text = shorten(text, _ERROR_CHARS)
            details["error"] = shorten(text, 300)
        elif call["name"] not in WORKSPACE_TOOLS:
            labels, text = MEDIA_LABEL.finditer(text), self._workspace.put_away(text)
            text = "\n".join([text, *(label[0] for label in labels if label[0] not in text)])
        name = call["name"] if call["name"] in {*self._methods, *self._box.subagents} else "(unknown)"
        self._ctx.record("tool", name, duration_s=time.monotonic() - began, **details)
        if self._keeps:  # inside the step, since a cancel kills the process as soon as that is stored
            self._note(call, (text, failed))
            self._open_turn.store()
        return text, failed


def _told(error: Exception) -> Result:
    return str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}", True
