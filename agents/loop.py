"""One `ask`: the turns of a conversation, and a clean one after each that fails.

All that is paid for or has an effect is a step, so running this again replays the conversation up to
the turn that it had reached. A failure is a step too, and only that moves on to a new conversation.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from bulkheads import Reject

from ..protocols.frames import BINDING_STEP
from ..runtime.client.waiting import run_now
from .conversation.finished import EarlierCalls, FinishedCall
from .conversation.messages import (
    REPAIR,
    Block,
    Conversation,
    LoopWatch,
    ModelReply,
    Transcript,
    result_block,
    text_block,
)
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
        try:
            return await self._attempt()
        except BaseException as error:
            if kept and self._open_turn.opening:
                if isinstance(error, Reject | AgentFailed):
                    self._open_turn.note_failure(error.reason)
                    self._open_turn.store()
                kept.__adopt__(
                    self._open_turn.draft(), counts=True
                )  # the handler may catch this, and succeed
            raise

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
            keeps=kept is not None,
        )
        self._take_steps(len(agent.mcp), "the tools of its MCP servers")
        await runner.catch_up(f"{step}/tools", None)
        transcript = Transcript(agent.model, sendable(agent.system.strip()), runner.definitions, kept)
        self._make_room(transcript, failures)
        todo, repairs, watch, held = open_turn.todo, 0, LoopWatch(), Held(transcript.messages)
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
        transcript, news = await self._catch_up(f"{step}/0", runner, transcript)
        transcript.add_user(
            [*news, *map(text_block, opening), *self._ended_calls(), *self._todo_blocks(todo)]
        )

        for number in itertools.count(1):
            self._take_steps(_STEPS_PER_TURN, "another turn")
            is_replay = self.ctx.has_step(f"{step}/{number}")
            turn = await self._next_turn(f"{step}/{number}", transcript)
            if turn.stop_reason == _OFF_SCHEMA:  # none of its calls may be run, and so none be kept
                turn = replace(turn, content=[block for block in turn.content if block["type"] == "text"])
            rest, shown = (held if is_replay else Held([])).rest_of(turn)
            transcript.add_reply(rest)
            if turn.stop_reason == "tool_use" and turn.calls:
                name, times = watch.most_repeated(turn.calls)
                if times > agent.max_repeats:
                    raise _Ended("tool_loop", f"it called {name:.64} {times} times with the same arguments")
                self._need_turn(number)
                self._take_steps(_STEPS_PER_CALL * len(turn.calls), "its tool calls")
                open_turn.begin_round(rest)
                results = await runner.answer(f"{step}/{number}", turn, shown)
                todo = open_turn.todo
                transcript, news = await self._catch_up(f"{step}/{number}", runner, transcript)
                pairs = zip(shown, results, strict=True)
                if answers := [result_block(call, result) for call, result in pairs if call]:
                    transcript.add_results(answers, [*news, *self._todo_blocks(todo)])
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
                transcript, news = await self._catch_up(f"{step}/{number}", runner, transcript)
                transcript.add_user([repair, *news, *self._todo_blocks(todo)])

        if self.check:
            self._take_steps(1, "its check")
            self.acts.append(f"{step}/check")
        complaint = self.check and await self._check(f"{step}/check", runner, result)
        if complaint:
            raise _Ended("check_failed", f"its result failed the check: {complaint}")
        if kept:
            kept.messages, kept.todo, kept.binding = transcript.messages, todo, transcript.binding
            if kept.waiting != self._waiting.calls:
                kept.waiting = self._waiting.calls
        return result

    def _stored_turns(self, step: str) -> Iterator[ModelReply]:
        ctx = self.ctx
        for name in itertools.takewhile(ctx.has_step, (f"{step}/{number}" for number in itertools.count(1))):
            yield ctx.step(name, lambda: ModelReply(""))

    async def _catch_up(
        self, step: str, runner: ToolRunner, transcript: Transcript
    ) -> tuple[Transcript, list[Block]]:
        """If the tools have changed, a new transcript goes on without the thinking that was bound to them."""
        agent, before = self.agent, runner.definitions
        self._take_steps(len(agent.mcp), "news from its MCP servers")
        news = await runner.catch_up(step, transcript.messages)
        if runner.definitions != before:
            so_far = Conversation(messages=transcript.messages)
            transcript = Transcript(agent.model, sendable(agent.system.strip()), runner.definitions, so_far)
        return transcript, news

    def _make_room(self, transcript: Transcript, failures: list[FailedConversation]) -> None:
        """Trim a kept conversation seldom and by much, since each trim costs its cache and its thinking."""
        limit = self.agent.max_context_tokens
        if transcript.tokens > limit * 0.75:
            transcript.trim(limit // 2)
        for failure in failures:
            if failure.reason == "context_limit":
                transcript.trim(count_tokens(transcript.messages) // 4)
            elif (
                failure.reason == "refusal"
                and (rest := without_refused(transcript.messages)) != transcript.messages
            ):
                transcript.messages = rest
                transcript.strip_thinking()

    async def _next_turn(self, step: str, transcript: Transcript) -> ModelReply:
        limit = self.agent.max_context_tokens
        if transcript.tokens > limit and not self.ctx.has_step(step):
            why = f"its context grew to about {transcript.tokens:,} tokens, past max_context_tokens={limit:,}"
            _overflow(transcript, why)
        turn = await self.model_caller.take_turn(step, transcript, self._extras(), self.stream)
        if turn.stop_reason == TOO_COMPLEX and self.is_enforced and self.output_schema.format:
            self.is_enforced = False  # the schema is in the prompt too
            turn = await self.model_caller.take_turn(
                f"{step}/unenforced", transcript, self._extras(), self.stream
            )
        if turn.stop_reason == STALE_THINKING and transcript.strip_thinking():
            turn = await self.model_caller.take_turn(
                f"{step}/stripped", transcript, self._extras(), self.stream
            )
        if turn.stop_reason in (STALE_THINKING, TOO_COMPLEX):
            raise _Ended("provider_error", f"the provider refused the request: {turn.detail}", final=True)
        if turn.stop_reason == TOO_LONG and turn.content:
            raise _Ended("context_limit", "its reply filled what was left of the model's context. Be briefer")
        if turn.stop_reason == TOO_LONG:
            _overflow(transcript, f"its context grew past what the model takes. {turn.detail}".strip())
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


def _overflow(transcript: Transcript, why: str) -> NoReturn:
    if len(transcript.messages) == 1:  # a clean context would be no smaller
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
