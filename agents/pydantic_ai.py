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

from ..runtime.worker.steps import Unwind
from .frameworks.call import is_stored_outside
from .frameworks.run import REPLY, FrameworkRun, current_run
from .frameworks.run_data import RunData
from .limits import limits_of
from .text import digest
from .waits import Waits

__all__ = ["BulkheadsDurability"]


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
            token = is_stored_outside.set(is_reply)
            try:
                result = await body()
            finally:
                is_stored_outside.reset(token)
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
