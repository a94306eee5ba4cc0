"""Agents that need no code: a TOML entry is the whole of one."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import create_model

from bulkheads import InvalidSpec, handler

from ..runtime.usercode.handlers import SHARED_TWIN
from .agent import Agent
from .conversation.messages import Conversation
from .output import output_schema_for

_SCALARS = {"str": str, "int": int, "float": float, "bool": bool}


class SimpleAgent(Agent):
    """Gives each `run` message to the model, in a fresh context.

    `output` is a table of fields and their types, or "module:Class". Without it the result is text.
    """

    __settings__: ClassVar[tuple[str, ...]] = (*Agent.__settings__, "output")

    output: Any = str

    def __ready__(self) -> None:
        try:
            self.output = _output_type(self.output)
            output_schema_for(self.output)
        except Exception as error:
            raise InvalidSpec(f"output cannot be used: {str(error).splitlines()[0]}") from None
        super().__ready__()

    @handler
    def run(self, task: Any) -> Any:
        return self.ask(task, output=self.output, stream=True)

    async def _run_among_many(self, task: Any) -> Any:
        return await self.aask(task, output=self.output, stream=True)

    setattr(run, SHARED_TWIN, _run_among_many)


class ChatAgent(SimpleAgent):
    """A `SimpleAgent` that keeps its conversation."""

    state: Conversation

    @handler
    def forget(self) -> None:
        self.state.clear()


def _output_type(output: Any) -> Any:
    if isinstance(output, str) and ":" in output:
        return pkgutil.resolve_name(output.strip())
    return _field_type(output, "Output") if isinstance(output, str | list | Mapping) else output


def _field_type(spec: Any, name: str) -> Any:
    if isinstance(spec, Mapping) and spec:
        fields: dict[str, Any] = {key: (_field_type(inner, key), ...) for key, inner in spec.items()}
        return create_model(name.title(), **fields)
    if isinstance(spec, list) and len(spec) == 1 and isinstance(spec[0], Mapping):
        return list[_field_type(spec[0], name)]  # type: ignore[misc]
    if isinstance(spec, list) and spec and all(isinstance(choice, str) for choice in spec):
        return Literal[tuple(spec)]
    if isinstance(spec, str):
        text = spec.replace(" ", "")
        if text.endswith("|None"):
            return _field_type(text.removesuffix("|None"), name) | None
        if inner := re.fullmatch(r"list\[(.+)\]", text):
            return list[_field_type(inner[1], name)]  # type: ignore[misc]
        if text in _SCALARS:
            return _SCALARS[text]
    raise TypeError(
        f"{name} = {spec!r:.80} is not a type. Use 'str', 'int', 'float', 'bool', 'list[...]', "
        "'... | None', a list of choices, a table, or a list of one table."
    )
