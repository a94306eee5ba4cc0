"""One `ask`: the turns of a conversation, and a clean one after each that fails.

All that is paid for or has an effect is a step, so running this again replays the conversation up to
the turn that it had reached. A failure is a step too, and only that moves on to a new conversation.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from bulkheads import BulkheadsError, Reject

from ..protocols.frames import BINDING_STEP
from ..protocols.transcripts import Entry
from ..runtime.client.waiting import run_now
from .conversation.finished import EarlierCalls, FinishedCall
from .conversation.messages import (
    REPAIR,
    Block,
    Conversation,
    LoopWatch,
    ModelContext,
    ModelReply,
    result_block,
    text_block,
)
from .conversation.summary import as_messages, is_only_summary, summarise
from .conversation.unfinished import RESUMED, Held, OpenTurn, ended_text, without_refused
from .conversation.waiting import WaitingCalls
from .errors import AgentFailed, ProviderRefused
from .limits import limits_of, need_time
from .model_call import ModelCaller
from .output import InvalidOutput, OutputSchema
from .providers.failures import STALE_THINKING, TOO_COMPLEX, TOO_LONG
from .settings import AgentSettings
from .text import BYTES_PER_TOKEN, count_tokens, sendable, shorten
from .tools.runner import ToolRunner
from .tools.running import is_async
from .tools.workspace import KEPT, Workspace
from .transcript import Recorder, message_entries, reply_entries, setting_entries
from .waits import Waits

Check = Callable[[Any], object]

_OFF_SCHEMA = "schema_enforcement_failed"
_FAILURES_TOLD = 3
_STEPS_PER_TURN = 2
_STEPS_PER_CALL = 3


@dataclass
class FailedConversation:
    """How a conversation failed. Steps store it, so it stays here, and new fields have defaults."""

    reason: str = ""
    why: str = ""
    attempt: tuple[float, int] = (0.0, 0)
    """The message's `sent_at`, which is new when its dead letter is retried, and its attempt."""
    final: bool = False
    """Another attempt would end the same way, so only a retry of the dead letter makes one."""
    steps: int = 0
    acts: list[str] = field(default_factory=list)
    """The step of its check, which may have sent or changed the state. In format 2, its tools' too."""
    finished: list[FinishedCall] = field(default_factory=list)

    def error(self) -> Exception:
        if not self.final:
            return AgentFailed(self.reason, self.why)
        return (ProviderRefused if self.reason == "provider_error" else Reject)(self.why, reason=self.reason)


@dataclass
class AgentLoop:
    agent: AgentSettings
    waits: Waits
    model_caller: ModelCaller
    step: str
    task: str
    output_schema: OutputSchema
    max_result_tokens: int | None
    check: Check | None
    kept: Conversation | None
    loop: asyncio.AbstractEventLoop | None
    stream: bool
    steps: int = 0
    """About how many this conversation has stored."""
    acts: list[str] = field(default_factory=list)
    finished: list[FinishedCall] = field(default_factory=list)
    is_enforced: bool = True
    """The provider has not refused to hold the model to the schema."""

    async def run(self) -> Any:
        self.ctx = ctx = self.waits.ctx
        kept = self.kept
        self._scrub = self.model_caller.provider.scrub
        self._waiting = WaitingCalls(ctx, self.step, kept.waiting if kept else [])
        self._open_turn = OpenTurn(ctx.message.id, functools.partial(ctx._draft, self.step))
        self._open_turn.others, self._open_turn.first_todo = self._waiting.calls, kept.todo if kept else ""
        self._open_turn.has_effects = ctx.has_step(BINDING_STEP)
        self.model_caller.media.drop_unused()
        self.model_caller.media.keep(self.task)
        self._recorder = Recorder(ctx, self.step, self._scrub, kept is not None, self.model_caller.media.find)
        self._recorded_settings = ""
        if kept and kept.messages and not kept.has_transcript:
            self._recorder.record("earlier", message_entries(kept.messages), is_answering=False)
        try:
            return await self._attempt()
        except BaseException as error:
            with contextlib.suppress(BulkheadsError):  # its handler has ended without it
                self._note_stop(error)
            if kept and self._open_turn.opening:
                if isinstance(error, Reject | AgentFailed):
                    self._open_turn.note_failure(error.reason)
                    self._open_turn.store()
                kept.__adopt__(
                    self._open_turn.draft(), counts=True
                )  # the handler may catch this, and succeed
            raise

    def _note_stop(self, error: BaseException) -> None:
        """What was said is kept. A turn that only waits is to go on, and so has no end yet."""
        if isinstance(error, Reject | AgentFailed):
            self._recorder.record(
                "failed",
                [Entry("note", f"It failed ({error.reason}): {error}", failed=True)],
                is_answering=False,
            )
        elif not isinstance(error, Exception):
            said = self._open_turn.said = self._scrub("".join(self.model_caller.spoken))
            entries = [Entry("assistant", said, self.agent.model)] * bool(said)
            self._recorder.record(
                "stopped", [*entries, Entry("note", "It was interrupted.")], is_answering=False
            )
            if said and self.kept:
                self._open_turn.store()

    async def _attempt(self) -> Any:
        ctx, failures, earlier = self.ctx, list[FailedConversation](), EarlierCalls(self.ctx)
        now = ctx.message.sent_at, ctx.message.attempt
        while ctx.has_step(name := f"{self.step}/{len(failures)}/failed"):
            failures.append(failed := ctx.step(name, FailedConversation))
            limits_of(ctx).take_steps(failed.steps, "another conversation")
            earlier.recall(failed.finished)
            if failed.attempt == now:  # the handler caught it, or died before it was charged
                for act in failed.acts:
                    ctx.step(act, lambda: None)
                raise self._give_up(failed, earlier)
        try:
            return await self._converse(
                f"{self.step}/{len(failures)}", [f for f in failures if not f.final], earlier
            )
        except _Ended as ended:
            why = shorten(self._scrub(ended.why), 2000)
            failed = FailedConversation(
                ended.reason, why, now, ended.final, self.steps + 1, self.acts, self.finished
            )
        await self.waits.keep(name, lambda: failed)
        earlier.recall(failed.finished)
        raise self._give_up(failed, earlier)

    def _give_up(self, failed: FailedConversation, earlier: EarlierCalls) -> Exception:
        """A kept conversation gets only a summary, which cannot overflow the next turn's context."""
        room = self.agent.max_context_tokens // 8
        texts = [shorten(self._scrub(self.task), room * BYTES_PER_TOKEN), *earlier.summary(room)]
        self._open_turn.note_failure(failed.reason, [*map(text_block, texts), *self._ended_calls()])
        return failed.error()

    def _ended_calls(self) -> list[Block]:
        return [text_block(ended_text(call)) for call in self._waiting.ended]

    async def _converse(self, step: str, failures: list[FailedConversation], earlier: EarlierCalls) -> Any:
        agent, kept, task, open_turn = self.agent, self.kept, self._scrub(self.task), self._open_turn
        folder = KEPT if kept else self.ctx.message.id
        workspace = Workspace(
            lambda: agent.workspace or self.ctx.workspace, folder, agent.max_tool_result_tokens
        )
        runner = ToolRunner(
            agent,
            self.waits,
            self._scrub,
            workspace,
            self.loop,
            task,
            earlier,
            self.finished,
            self._waiting,
            open_turn,
            self.model_caller.media,
            self._recorder,
            keeps=kept is not None,
        )
        self._take_steps(len(agent.mcp), "the tools of its MCP servers")
        await runner.catch_up(f"{step}/tools", None)
        context = ModelContext(agent.model, sendable(agent.system.strip()), runner.definitions, kept)
        await self._make_room(step, context, failures)
        todo, repairs, watch, held = open_turn.todo, 0, LoopWatch(), Held(context.messages)
        if kept and any(map(held.has_any, self._stored_turns(step))):
            said, warnings, summary = RESUMED, [], []
        else:
            said, warnings, summary = (
                task,
                _earlier_failures(failures),
                earlier.summary(agent.max_context_tokens // 8),
            )
        open_turn.opening = [*map(text_block, [said, *summary]), *self._ended_calls()]
        if kept and not self.ctx.has_step(f"{step}/1"):
            open_turn.store()
        opening = [said, *warnings, *summary, *self.output_schema.instructions(self.max_result_tokens)]
        context, news = await self._catch_up(f"{step}/0", runner, context)
        context.add_user([*news, *map(text_block, opening), *self._ended_calls(), *self._todo_blocks(todo)])

        for number in itertools.count(1):
            self._take_steps(_STEPS_PER_TURN, "another turn")
            is_replay = self.ctx.has_step(f"{step}/{number}")
            turn = await self._next_turn(f"{step}/{number}", context)
            if turn.stop_reason == _OFF_SCHEMA:  # none of its calls may be run, and so none be kept
                turn = replace(turn, content=[block for block in turn.content if block["type"] == "text"])
            rest, shown = (held if is_replay else Held([])).rest_of(turn)
            context.add_reply(rest)
            if turn.stop_reason == "tool_use" and turn.calls:
                name, times = watch.most_repeated(turn.calls)
                if times > agent.max_repeats:
                    raise _Ended("tool_loop", f"it called {name:.64} {times} times with the same arguments")
                self._need_turn(number)
                self._take_steps(_STEPS_PER_CALL * len(turn.calls), "its tool calls")
                open_turn.begin_round(rest)
                results = await runner.answer(f"{step}/{number}", turn, shown)
                todo = open_turn.todo
                context, news = await self._catch_up(f"{step}/{number}", runner, context)
                pairs = zip(shown, results, strict=True)
                if answers := [result_block(call, result) for call, result in pairs if call]:
                    context.add_results(answers, [*news, *self._todo_blocks(todo)])
            elif turn.stop_reason in ("pause_turn", "compaction") and not turn.calls:
                self._need_turn(number)
            else:
                try:
                    result = self.output_schema.read(_final_text(turn), self.max_result_tokens)
                    break
                except InvalidOutput as invalid:
                    if repairs == agent.max_repairs or number == agent.max_turns:
                        raise _Ended(invalid.reason, f"its reply was not valid: {invalid}") from None
                    mend = "Continue." if invalid.reason == "empty_reply" else "Give it again, corrected."
                    repairs, repair = repairs + 1, text_block(f"{REPAIR}{invalid}\n{mend}")
                earlier.recall(call for call in self.finished if not call.repeat)
                context, news = await self._catch_up(f"{step}/{number}", runner, context)
                context.add_user([repair, *news, *self._todo_blocks(todo)])

        if self.check:
            self._take_steps(1, "its check")
            self.acts.append(f"{step}/check")
        complaint = self.check and await self._check(f"{step}/check", runner, result)
        if complaint:
            raise _Ended("check_failed", f"its result failed the check: {complaint}")
        if kept:
            kept.messages, kept.todo, kept.binding = context.messages, todo, context.binding
            kept.has_transcript = True
            if self.stream and self.ctx.streaming:  # the handler may yet be cancelled
                open_turn.said = turn.text
                open_turn.store()
            if kept.waiting != self._waiting.calls:
                kept.waiting = self._waiting.calls
        return result

    def _stored_turns(self, step: str) -> Iterator[ModelReply]:
        ctx = self.ctx
        for name in itertools.takewhile(ctx.has_step, (f"{step}/{number}" for number in itertools.count(1))):
            yield ctx.step(name, lambda: ModelReply(""))

    async def _catch_up(
        self, step: str, runner: ToolRunner, context: ModelContext
    ) -> tuple[ModelContext, list[Block]]:
        """If the tools have changed, a new context goes on without the thinking that was bound to them."""
        agent, before = self.agent, runner.definitions
        self._take_steps(len(agent.mcp), "news from its MCP servers")
        news = await runner.catch_up(step, context.messages)
        if runner.definitions != before:
            so_far = Conversation(messages=context.messages)
            context = ModelContext(agent.model, sendable(agent.system.strip()), runner.definitions, so_far)
        return context, news

    async def _make_room(self, step: str, context: ModelContext, failures: list[FailedConversation]) -> None:
        """Shorten a kept conversation seldom and by much, since that costs its cache and its thinking."""
        full = self.agent.max_context_tokens * 3 // 4
        if context.tokens > full:
            await self._shorten(step, context, (full - count_tokens([context.system, context.tools])) // 2)
        for failure in failures:
            if failure.reason == "context_limit":
                await self._shorten(step, context, count_tokens(context.messages) // 4)
            elif (
                failure.reason == "refusal"
                and (rest := without_refused(context.messages)) != context.messages
            ):
                context.messages = rest
                context.strip_thinking()

    async def _shorten(self, step: str, context: ModelContext, max_tokens: int) -> None:
        oldest, limit = context.oldest(max_tokens), self.agent.max_context_tokens
        if not oldest or is_only_summary(oldest):
            return
        if self.agent.on_overflow == "drop":
            context.replace_oldest(len(oldest), [])
            return
        if not self.ctx.has_step(f"{step}/1"):  # a cancel meanwhile is not to lose the user's message
            self._open_turn.opening = [text_block(self._scrub(self.task))]
            self._open_turn.store()
        summary = await summarise(oldest, self._ask_aside, limit * 5 // 8, limit // 8)
        self._recorder.record(step, [Entry("summary", summary, self.agent.model)], is_answering=False)
        context.replace_oldest(len(oldest), as_messages(summary))

    async def _ask_aside(self, name: str, prompt: str) -> ModelReply:
        self._take_steps(_STEPS_PER_TURN, "a summary")
        (context := ModelContext(self.agent.model, "", [], None)).add_user([text_block(prompt)])
        return await self.model_caller.take_turn(
            f"{self.step}/{name}", context, {"max_tokens": self.agent.max_tokens}, False
        )

    async def _take_turn(self, step: str, context: ModelContext) -> ModelReply:
        news, context.news, task = context.news, [], self._scrub(self.task)
        if not self.ctx.has_step(step):
            entries = [
                Entry("user" if text == task else "note", text, place=f"{step}/{n}")
                for n, text in enumerate(news)
            ]
            if self._recorded_settings != context.binding:
                entries[:0], self._recorded_settings = (
                    setting_entries(context.system, context.tools),
                    context.binding,
                )
            self._recorder.record(step, entries)

        def record(turn: ModelReply) -> None:
            entries = reply_entries(turn.content, context.model)
            self._recorder.record(f"{step}/reply", entries, is_answering=bool(turn.calls))

        return await self.model_caller.take_turn(step, context, self._extras(), self.stream, record)

    async def _next_turn(self, step: str, context: ModelContext) -> ModelReply:
        limit = self.agent.max_context_tokens
        if context.tokens > limit and not self.ctx.has_step(step):
            why = f"its context grew to about {context.tokens:,} tokens, past max_context_tokens={limit:,}"
            _overflow(context, why)
        turn = await self._take_turn(step, context)
        if turn.stop_reason == TOO_COMPLEX and self.is_enforced and self.output_schema.format:
            self.is_enforced = False  # the schema is in the prompt too
            turn = await self._take_turn(f"{step}/unenforced", context)
        if turn.stop_reason == STALE_THINKING and context.strip_thinking():
            turn = await self._take_turn(f"{step}/stripped", context)
        if turn.stop_reason in (STALE_THINKING, TOO_COMPLEX):
            raise _Ended("provider_error", f"the provider refused the request: {turn.detail}", final=True)
        if turn.stop_reason == TOO_LONG and turn.content:
            raise _Ended("context_limit", "its reply filled what was left of the model's context. Be briefer")
        if turn.stop_reason == TOO_LONG:
            _overflow(context, f"its context grew past what the model takes. {turn.detail}".strip())
        return turn

    def _extras(self) -> dict[str, Any]:
        config = {"format": self.is_enforced and self.output_schema.format, "effort": self.agent.effort}
        config = {key: value for key, value in config.items() if value}
        return {"max_tokens": self.agent.max_tokens} | ({"output_config": config} if config else {})

    def _take_steps(self, count: int, what: str) -> None:
        limits_of(self.ctx).take_steps(count, what)
        self.steps += count

    def _need_turn(self, number: int) -> None:
        if number >= self.agent.max_turns:
            raise _Ended("turn_limit", f"it used all {self.agent.max_turns} turns without giving a result")

    def _todo_blocks(self, todo: str) -> list[Block]:
        if not self.agent.todo:
            return []
        return [
            text_block(f"todo.md:\n{todo}" if todo.strip() else "todo.md is empty. Plan with write_todo.")
        ]

    async def _check(self, step: str, runner: ToolRunner, result: Any) -> str:
        def checking(waits: Waits) -> Awaitable[str]:
            return waits.step(step, lambda: self._complaint(runner, result, waits.blocks), keep_state=True)

        if is_async(self.check) or self.ctx.has_step(step):
            return await checking(self.waits)
        return await self.waits.in_thread(lambda: run_now(checking(Waits(self.ctx, blocks=True))))

    async def _complaint(self, runner: ToolRunner, result: Any, blocks: bool) -> str:
        assert self.check
        need_time(self.ctx)
        try:
            verdict = await runner.code.run(
                f"{self.step}/check", functools.partial(self.check, result), blocks=blocks
            )
        except (ValueError, AssertionError) as error:
            verdict = str(error) or False
        if isinstance(verdict, str):
            return self._scrub(verdict)
        if verdict not in (None, True, False):  # a list of problems is true, and would pass
            raise TypeError(f"check must return None, a bool or a complaint, not {type(verdict).__name__}.")
        return "" if verdict is None or verdict else "the check said no"


class _Ended(Exception):
    """This conversation's own failure, as against one of an `ask` inside a tool."""

    def __init__(self, reason: str, why: str, *, final: bool = False) -> None:
        self.reason = reason
        self.why = why
        self.final = final


def _overflow(context: ModelContext, why: str) -> NoReturn:
    if len(context.messages) == 1:  # a clean context would be no smaller
        raise _Ended("context_limit", f"the task alone is too large: {why}", final=True)
    raise _Ended("context_limit", why)


def _final_text(turn: ModelReply) -> str:
    if turn.stop_reason == "refusal":
        raise _Ended("refusal", f"the model refused the task. {turn.detail}".strip())
    if turn.stop_reason == _OFF_SCHEMA:
        raise InvalidOutput("it does not match its schema")
    if turn.stop_reason not in ("end_turn", "stop_sequence", "tool_use") or turn.calls:
        raise _Ended("truncated", f"its reply was cut short ({turn.stop_reason:.64}). Be briefer")
    if not turn.text.strip():
        raise InvalidOutput("it was empty", "empty_reply")
    return turn.text


def _earlier_failures(failures: list[FailedConversation]) -> list[str]:
    told = [f"- {failure.reason}: {failure.why}" for failure in failures[-_FAILURES_TOLD:]]
    return (
        ["\n".join(["Earlier attempts at this task failed. Avoid what went wrong:", *told])] if told else []
    )
