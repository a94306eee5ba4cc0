"""`@durable`: another framework's tool, as a step."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import inspect
import itertools
import sys
import textwrap
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from types import CellType
from typing import Any, TypeVar, overload

import pydantic_core

from bulkheads import BulkheadsError, InvalidMessage, InvalidSpec, Reject, Retry

from ...runtime.client.waiting import run_now
from ...runtime.usercode import loading
from ..limits import limits_of, need_time, only_once
from ..text import count_tokens, digest, render, shorten
from ..tools.definition import MARK, ToolOptions, arguments_for, as_plain, question_for, refusal_text
from ..waits import Waits
from .run import FrameworkRun, current_run
from .run_data import RunData

F = TypeVar("F", bound=Callable[..., Any])

_FRAMEWORKS = ("pydantic_ai", "agents", "langchain", "langchain_core", "langgraph", "mcp")
"""Their objects, such as a run's context, are no argument of the model's."""
_STEPS = 2


@overload
def durable(function: F, /) -> F: ...
@overload
def durable(
    *,
    repeat: bool = True,
    approval: bool | Callable[..., bool] = False,
    approval_timeout_s: float = ToolOptions.approval_timeout_s,
) -> Callable[[F], F]: ...
def durable(
    function: Any = None,
    /,
    *,
    repeat: bool = True,
    approval: bool | Callable[..., bool] = False,
    approval_timeout_s: float = ToolOptions.approval_timeout_s,
) -> Any:
    """Inside a handler, each call of this function is a step. The options are those of `@tool`.

    Put it under the framework's own decorator. A call that is refused returns a text that says so.
    """
    chosen = ToolOptions(repeat, approval, approval_timeout_s)
    return functools.partial(_wrap, chosen) if function is None else _wrap(chosen, function)


def _wrap(options: ToolOptions, function: Any) -> Any:
    if not inspect.isroutine(function):
        raise InvalidSpec(
            f"@durable takes a function, not a {type(function).__name__}. "
            "Put it under the framework's decorator."
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidSpec(f"@durable cannot store what {function.__name__} yields. Return a list.")
    if registrar := _registered_by(function):
        raise InvalidSpec(
            f"@{registrar} has taken {function.__name__} without @durable. Put @durable under it."
        )
    tool = _DurableTool(function, options)

    @functools.wraps(function)
    def plain(*args: Any, **kwargs: Any) -> Any:
        run = tool.run()
        return run_now(tool.call(run, args, kwargs, blocks=True)) if run else function(*args, **kwargs)

    @functools.wraps(function)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        run = tool.run()
        return await (tool.call(run, args, kwargs, blocks=False) if run else function(*args, **kwargs))

    return awaited if inspect.iscoroutinefunction(function) else plain


def _registered_by(function: Any) -> str | None:
    """Some decorators keep a function and return it as it was. Only the source shows that they ran."""
    with contextlib.suppress(OSError, TypeError, SyntaxError, AttributeError):
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        names = [ast.unparse(getattr(each, "func", each)) for each in definition.decorator_list]
        below = itertools.dropwhile(lambda name: not name.endswith("durable"), names)
        return next((name for name in below if ".tool" in name and not hasattr(function, MARK)), None)
    return None


def _cells_read_by(function: Any) -> list[CellType]:
    """Not those that it assigns, such as a counter, since a replay leaves those behind."""
    assigned = {each.argval for each in dis.get_instructions(function) if each.opname == "STORE_DEREF"}
    cells = zip(function.__code__.co_freevars, function.__closure__, strict=True)
    return [cell for name, cell in cells if name not in assigned]


class _DurableTool:
    def __init__(self, function: Any, options: ToolOptions) -> None:
        self._function, self._options, self._name = function, options, function.__name__
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        self._injected = {p.name for p in parameters if p.name == "self" or _is_injected(p.annotation)}
        self._cells = _cells_read_by(function) if getattr(function, "__closure__", None) else []

    def run(self) -> FrameworkRun | None:
        if (run := current_run()) is None and self._options.approval:
            raise BulkheadsError(
                f"{self._name} needs an approval, so it can be called only inside a handler."
            )
        return run

    async def call(self, run: FrameworkRun, args: Any, kwargs: Any, *, blocks: bool) -> Any:
        (bound := self._signature.bind(*args, **kwargs)).apply_defaults()
        given = bound.arguments.items()
        shown = {k: _data(v) for k, v in given if k not in self._injected and not _is_injected(type(v))}
        call = f"tool:{self._name:.64}:{digest(self._function.__qualname__, shown)}"
        step, waits, ctx = run.name(f"{call}:{self._enclosed()}"), Waits(run.ctx, blocks), run.ctx
        contexts = (v for v in bound.arguments.values() if _is_injected(type(v)))
        data = RunData(run, next((v for v in contexts if hasattr(v, "deps") or hasattr(v, "context")), None))
        with run.leaving():
            limits_of(ctx).take_steps(_STEPS, "another tool call")
            if ctx.has_step(f"{step}/raised"):
                raise ctx.step(f"{step}/raised", lambda: StoredError("", [], {})).rebuilt()
            if ctx.has_step(step):
                return data.replay(ctx.step(step, self._function))
            if not self._options.repeat and any(self._enclosed() not in name for name in run.unclaimed(call)):
                raise Reject(
                    f"{self._name} has been called with these arguments, but with other values in the "
                    "variables that it closes over, so this may be the same call. Pass those as arguments, "
                    "or make them in a step."
                )
        async with run.calling(waits):
            if refusal := await self._refusal(run, waits, step, shown, bound.arguments):
                return refusal
            need_time(ctx, repeat=self._options.repeat)
            made = functools.partial(self._function, *args, **kwargs)
            return (await self._make(run, waits, step, made, shown, data)).value

    def _enclosed(self) -> str:
        """The texts and ids that it closes over tell apart the tools that one factory makes for each user."""
        values = []
        for cell in self._cells:
            with contextlib.suppress(ValueError):  # it is empty
                values.append(cell.cell_contents)
        return digest([value for value in values if isinstance(value, str | int | uuid.UUID)])

    async def _refusal(
        self, run: FrameworkRun, waits: Waits, step: str, shown: Any, arguments: dict[str, Any]
    ) -> str | None:
        needs = self._options.approval
        if callable(needs):
            decide = needs
            needs = await waits.keep(
                f"{step}/needs", lambda: bool(decide(**arguments_for(decide, arguments)))
            )
        if not needs:
            return None
        about = {"Tool": inspect.getdoc(self._function) or ""} | run.recording.reason_for(self._name, shown)
        question = question_for(waits.ctx.name.partition("/")[0], self._name, about)
        return refusal_text(await waits.approval(question, shown, step, self._options.approval_timeout_s))

    async def _make(
        self, run: FrameworkRun, waits: Waits, step: str, call: Callable[[], Any], shown: Any, data: RunData
    ) -> Any:
        began, repeat, has_returned = time.monotonic(), self._options.repeat, False

        def record(**ending: Any) -> None:
            text = shorten(render(shown), 300)
            run.ctx.record("tool", self._name, duration_s=time.monotonic() - began, input=text, **ending)

        async def work() -> Any:
            nonlocal has_returned
            value, has_returned = call() if waits.blocks else await call(), True
            record(tokens=count_tokens(value))
            return data.with_changes(value)

        limits_of(run.ctx).is_fresh, token = False, only_once.set(only_once.get() or not repeat)
        try:
            stepping: Awaitable[Any] = waits.step(step, work, repeat=repeat, keep_state=True)
            return await (stepping if repeat else waits.to_the_end(stepping))
        except (Reject, Retry):
            raise
        except Exception as error:
            if has_returned and isinstance(error, InvalidMessage):  # the model would be told to call it again
                raise Reject(f"{self._name} has run, but {error}", reason="invalid_reply") from None
            record(tokens=0, error=shorten(f"{type(error).__name__}: {error}", 300))
            run.errors[f"{step}/raised"] = StoredError.of(error)
            raise
        finally:
            only_once.reset(token)


@dataclass
class StoredError:
    """Steps store it, so it stays here, and new fields have defaults."""

    path: str
    args: list[Any]
    attributes: dict[str, Any]
    text: str = ""

    @classmethod
    def of(cls, error: Exception) -> StoredError:
        args = list(error.args) if all(map(_is_plain, error.args)) else [str(error)]
        attributes = {name: value for name, value in vars(error).items() if _is_plain(value)}
        return cls(f"{type(error).__module__}:{type(error).__qualname__}", args, attributes, str(error))

    def rebuilt(self) -> Exception:
        """Of its own class, if one can be made that reads the same."""
        with contextlib.suppress(Exception):
            cls: Any = loading.resolve(self.path)
            error: Exception = cls.__new__(cls)
            error.args = tuple(self.args)
            vars(error).update(self.attributes)
            if str(error) != self.text:
                error.args = (self.text,)
            if str(error) == self.text:
                return error
        stand_in: type[Exception] = type(self.path.rpartition(":")[2].rpartition(".")[2], (Exception,), {})
        return stand_in(self.text)


def _is_plain(value: Any) -> bool:
    return value is None or type(value) in (str, bool, float) or (type(value) is int and abs(value) < 2**63)


def _is_injected(annotation: Any) -> bool:
    if isinstance(annotation, str):
        return annotation.partition(" ")[0].endswith("RunnableConfig")
    marks = getattr(annotation, "__metadata__", ())  # as in Annotated[dict, InjectedState]
    return any(_is_framework(str(getattr(each, "__module__", ""))) for each in (annotation, *marks))


@functools.cache
def _is_framework(module: str) -> bool:
    """An application may have a package of its own that is named `agents`."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == "bulkheads" or (package in _FRAMEWORKS and loading.is_installed(file))


def _data(value: Any) -> Any:
    """The same in every run. An object that is no data is known only by its class."""
    leaf = functools.partial(
        pydantic_core.to_jsonable_python, bytes_mode="base64", fallback=lambda each: type(each).__name__
    )
    return as_plain(value, leaf, lambda part: _is_injected(type(part)))
