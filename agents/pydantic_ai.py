"""Pydantic AI's durability hooks, for an agent with `capabilities=[BulkheadsDurability()]`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    DurableOperationId,
    JournalCallableOperationBackend,
    ModelRequestId,
    RoleBasedOperationConfig,
    ToolsetCallToolId,
)
from pydantic_ai.messages import ModelMessagesTypeAdapter

from ..runtime.worker.steps import Unwind
from .conversation.messages import Block, ModelReply, text_block
from .frameworks.call import stored_outside
from .frameworks.recording import CallRecording
from .frameworks.run import REPLY, FrameworkRun, current_run
from .frameworks.run_data import RunData
from .limits import limits_of
from .providers.openai_shapes import call_block
from .text import digest, render, sendable
from .waits import Waits

__all__ = ["BulkheadsDurability"]

_ROLES = {"system-prompt": "system"}


class BulkheadsDurability(BaseDurabilityCapability[Any]):
    """Inside a handler, each model request and each call of a tool, an MCP server's too, is a step."""

    engine_spec = DurabilityEngineSpec(
        engine_name="bulkheads",
        durable_unit_noun="step",
        durable_container_noun="handler",
        codec=JSON_CODEC,
        control_flow_error_types=(Unwind,),
    )

    @property
    def in_durable_context(self) -> bool:
        return current_run() is not None

    def get_durable_operation_backend(self) -> _Backend:
        config = RoleBasedOperationConfig(model=None, event=None, capability=None, tool=None)
        return _Backend(agent_name=self.name, default_model_id=self.default_model_id, config=config)

    async def durable_sleep(self, seconds: float) -> None:
        run = current_run()
        assert run
        with run.leaving():
            await run.ctx.asleep(max(seconds, 0))


class _Backend(JournalCallableOperationBackend[None]):
    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: None,
    ) -> object:
        if (run := current_run()) is None:
            return await body()
        is_reply, waits = isinstance(operation_id, ModelRequestId), Waits(run.ctx, blocks=False)
        tool = cache_key[0] if isinstance(operation_id, ToolsetCallToolId) else ""
        ctx = next((part for part in cache_key if isinstance(part, RunContext)), None)
        about, data = digest(name, tool, ctx and _place_of(run, ctx)), RunData(run, ctx if tool else None)
        step = run.name(
            f"{REPLY if is_reply else 'unit:'}{name.replace('/', '_').replace('@', '_'):.120}:{about}"
        )

        async def work() -> object:
            token = stored_outside.set((requests := list[str]()) if is_reply else None)
            try:
                result = await body()
            finally:
                stored_outside.reset(token)
            if is_reply and ctx and not requests:  # it had no `http_client`, which records its own
                _record(run, step, ctx.model.model_name, cache_key, result)
            if is_reply:
                await run.before_storing_reply(step, waits)
            return data.with_changes(result)

        with run.leaving():
            limits_of(run.ctx).take_steps(1, "the agent's next step")
            if run.ctx.has_step(step):
                return data.replay(run.ctx.step(step, lambda: data.with_changes(None)))
        async with run.calling(waits):
            stored: Any = await waits.step(step, work, keep_state=not is_reply)
            return stored.value


def _place_of(run: FrameworkRun, ctx: RunContext[Any]) -> object:
    """In which run of an agent, and where in that. Runs side by side get there in any order."""
    if ctx.run_id not in run.numbers:
        run.numbers[ctx.run_id] = run.name(f"run:{digest(ctx.prompt if isinstance(ctx.prompt, str) else '')}")
    return run.numbers[ctx.run_id], ctx.run_step, ctx.tool_call_id


def _record(run: FrameworkRun, step: str, model: str, cache_key: tuple[Any, ...], result: Any) -> None:
    _, history, _, parameters, *_ = cache_key
    given = ModelMessagesTypeAdapter.dump_python(history, mode="json")
    messages = [
        {
            "role": _ROLES.get(part["part_kind"], "user" if each["kind"] == "request" else "assistant"),
            "content": _blocks(part),
        }
        for each in given
        for part in each["parts"]
    ]
    tools = [
        {"name": tool.name, "description": tool.description, "input_schema": tool.parameters_json_schema}
        for tool in parameters.function_tools
    ]
    request = {"model": model, "system": given[-1].get("instructions"), "tools": tools, "messages": messages}
    content = [block for part in result.get("response", result).get("parts", ()) for block in _blocks(part)]
    CallRecording(run.recording, step, request, sendable).reply(ModelReply("", content))


def _blocks(part: dict[str, Any]) -> list[Block]:
    kind, content = part["part_kind"], part.get("content")
    if kind == "tool-call":
        return [call_block(part["tool_call_id"], part["tool_name"], part["args"])]
    if kind == "thinking":
        return [{"type": "thinking", "thinking": content}]
    blocks = list(map(_block, content if kind == "user-prompt" and isinstance(content, list) else [content]))
    if part.get("tool_name"):
        result = {"tool_use_id": part["tool_call_id"], "content": blocks, "is_error": kind == "retry-prompt"}
        return [{"type": "tool_result", **result}]
    return blocks


def _block(content: Any) -> Block:
    match content:
        case {"kind": "binary", "media_type": media_type, "data": str(data)}:
            data = data.replace("-", "+").replace("_", "/")  # pydantic writes the alphabet for URLs
            return {"type": "file", "source": {"type": "base64", "media_type": media_type, "data": data}}
    return text_block(render(content))
