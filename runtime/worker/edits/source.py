"""Tell `n += 5` from `n = 5`, which leave the same value in a number that was 0.

The first must count beside another message's, and the second must never be merged with it. Only the source of
the step says which it was. What that does not show to be an addition is an assignment.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import linecache
from collections import Counter
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

from .format import ABSENT

Chain = tuple[Any, ...]
"""The names and constant keys that lead to a value, with None for a key that is computed."""
Aliases = dict[str, Chain]

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_NOT_STATE: Chain = ("",)


class Write(NamedTuple):
    target: Chain
    how: Literal["add", "derive", "assign", "default", "update"]
    """To derive is to make the new value from the old in another way than by adding, as a copy does."""
    default: Any = ABSENT
    """The constant that stands for a key that is missing."""


class WriteIntent(NamedTuple):
    """What the code does to one value, whichever of its paths it takes."""

    adds: bool = False
    derives: bool = False
    """It adds to it, or makes the new value from the old."""
    fills_in: bool = False
    """It gives the key a value only if there is none."""
    default: Any = ABSENT


class _Function(NamedTuple):
    name: str
    line: int
    mentions: frozenset[str]
    writes: tuple[Write, ...]


def intent_of(codes: Iterable[CodeType], keys: list[Any], holders: list[Any]) -> WriteIntent:
    """Of that code and the functions that it names, for the value at these keys in these containers."""
    classes = frozenset(cls for each in holders for cls in type(each).__mro__ if cls.__module__ != "builtins")
    writes = [write for write in _writes(frozenset(codes), classes) if _matches(write.target, keys)]
    # A key that is spelt out says more than one that is computed.
    writes = [write for write in writes if write.target[-1] is not None] or writes
    update = "add" if isinstance(holders[-1], Counter) else "assign"
    ways = {update if write.how == "update" else write.how for write in writes}
    defaults = {write.default for write in writes if write.how == "default"}
    return WriteIntent(
        adds=ways - {"default"} == {"add"},
        derives="assign" not in ways and bool(ways - {"default"}),
        fills_in="assign" not in ways and bool(defaults),
        default=defaults.pop() if len(defaults) == 1 else ABSENT,
    )


def code_of(function: Any) -> list[CodeType]:
    """Its own, and that of the functions that it names or holds, wherever they are defined."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function):
        return []
    held = (getattr(each, "__func__", each) for each in captures_of(function))
    codes = [each.__code__ for each in held if type(each) is FunctionType]
    return codes + code_with_callees(function.__code__, function.__globals__)


def code_with_callees(code: CodeType, module: dict[str, Any]) -> list[CodeType]:
    named: list[Any] = []
    seen = {id(module)}
    for scope in (waiting := [module]):  # it grows, to follow `package.module.function`
        for each in map(scope.get, code.co_names):
            if type(each) is not ModuleType:
                named.append(each)
            elif id(inner := vars(each)) not in seen:
                seen.add(id(inner))
                waiting.append(inner)
    return [code, *(each.__code__ for each in named if type(each) is FunctionType)]


def captures_of(function: Any) -> list[Any]:
    """What the handler gave it: its arguments, its defaults and its closure."""
    if isinstance(function, functools.partial):
        return [*function.args, *function.keywords.values(), *captures_of(function.func)]
    if inspect.ismethod(function):
        return [function.__self__, *captures_of(function.__func__)]
    if not inspect.isfunction(function):
        return []
    captures = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        try:
            captures.append(cell.cell_contents)
        except ValueError:  # it has yet to be assigned
            captures.append(None)
    return captures


def _matches(chain: Chain, keys: list[Any]) -> bool:
    """A variable at its head may be any part of the state, unless nothing else names the value."""
    if "state" in chain:
        chain = chain[chain.index("state") :]
    elif any(step is not None for step in chain[1:]):
        chain = chain[1:]
    pairs = zip(reversed(chain), reversed(keys), strict=False)
    return 0 < len(chain) <= len(keys) and all(step is None or step == key for step, key in pairs)


@functools.lru_cache(maxsize=256)
def _writes(codes: frozenset[CodeType], classes: frozenset[type]) -> tuple[Write, ...]:
    files = {code.co_filename for code in codes}
    for cls in classes:
        if not cls.__module__.startswith(("pydantic.", "collections", "typing")):
            methods = (getattr(member, "fset", member) for member in vars(cls).values())
            files |= {method.__code__.co_filename for method in methods if inspect.isfunction(method)}
    known = [function for file in files for function in _functions_in(file)]
    reached = {each for code in codes for each in _functions_in(code.co_filename) if _is_of(each, code)}
    for function in (waiting := list(reached)):
        called = {other for other in known if other.name in function.mentions} - reached
        reached |= called
        waiting += called
    return tuple(write for function in reached for write in function.writes)


def _is_of(function: _Function, code: CodeType) -> bool:
    return (function.name, function.line) == (code.co_name, code.co_firstlineno)


@functools.lru_cache(maxsize=64)
def _functions_in(file: str) -> tuple[_Function, ...]:
    with contextlib.suppress(SyntaxError, ValueError):
        return tuple(_functions_under(ast.parse("".join(linecache.getlines(file))), {}))
    return ()


def _functions_under(node: ast.AST, aliases: Aliases) -> Iterator[_Function]:
    if isinstance(node, _FUNCTIONS):
        inside, aliases = list(ast.walk(node)), dict(aliases)
        for each in inside:
            match each:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    aliases[name] = _chain(value, aliases)
        guarded = {id(first) for each in inside if (first := _first_value(each, aliases))}
        writes = (write for each in inside for write in _writes_of(each, aliases, id(each) in guarded))
        yield _Function(
            getattr(node, "name", "<lambda>"),
            min([node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ()))]),
            frozenset(getattr(each, "attr", None) or getattr(each, "id", "") for each in inside),
            tuple(writes),
        )
    for child in ast.iter_child_nodes(node):
        yield from _functions_under(child, aliases)


def _first_value(node: ast.AST, aliases: Aliases) -> ast.stmt | None:
    """The assignment in `if key not in table: table[key] = 0`."""
    match node:
        case ast.If(
            test=ast.Compare(ops=[ast.NotIn()], comparators=[table]),
            body=[ast.Assign(targets=[ast.Subscript(value=owner)]) as first, *_],
        ) if _chain(table, aliases) == _chain(owner, aliases):
            return first
    return None


def _writes_of(node: ast.AST, aliases: Aliases, is_guarded: bool) -> Iterator[Write]:
    match node:
        case ast.AugAssign(target=ast.Attribute() | ast.Subscript() as target, op=op):
            adds = isinstance(op, ast.Add | ast.Sub)
            yield Write(chain := _chain(target, aliases), "add" if adds else "derive")
            yield Write((*chain, None), "update" if adds else "assign")
        case ast.Assign(targets=[target], value=value) if is_guarded:
            yield Write(_chain(target, aliases), "default", _constant(value))
        case ast.Assign(targets=targets, value=value):
            for target in (each for top in targets for each in getattr(top, "elts", [top])):
                if not isinstance(target, ast.Name):
                    yield _assignment(_chain(target, aliases), value, aliases)
        case ast.Call(func=ast.Name(id="setattr"), args=[owner, ast.Constant(value=name), value]):
            yield _assignment((*_chain(owner, aliases), name), value, aliases)
        case ast.Call(func=ast.Attribute(attr="get" | "setdefault"), args=[_, default]):
            yield Write(_chain(node, aliases), "default", _constant(default))
        case ast.Call(func=ast.Attribute(value=owner, attr="update" | "subtract")):
            yield Write((*_chain(owner, aliases), None), "update")
        case ast.keyword(arg=str(name), value=value):  # as in `replace(state, n=state.n + 1)`
            yield from _copied_with(name, value, aliases)
        case ast.Dict(keys=keys, values=values):
            for key, value in zip(keys, values, strict=True):
                if key is not None:
                    yield from _copied_with(
                        key.value if isinstance(key, ast.Constant) else None, value, aliases
                    )


def _assignment(target: Chain, value: ast.expr, aliases: Aliases) -> Write:
    if target in _terms(value, aliases):
        return Write(target, "add")
    return Write(target, "derive" if target in _chains_in(value, aliases) else "assign")


def _copied_with(key: Any, value: ast.expr, aliases: Aliases) -> Iterator[Write]:
    sources = (chain for chain in _chains_in(value, aliases) if len(chain) > 1 and chain[-1] == key)
    return (_assignment(chain, value, aliases) for chain in sources)


def _terms(value: ast.expr, aliases: Aliases) -> list[Chain]:
    """Those of a sum that count once, and positively."""
    match value:
        case ast.BinOp(left=left, op=ast.Add() | ast.Sub() as op, right=right):
            terms = [left, right] if isinstance(op, ast.Add) else [left]
            return [chain for term in terms for chain in _terms(term, aliases) or [_chain(term, aliases)]]
        case ast.Call(func=ast.Name(id="round"), args=[first, *_]):
            return _terms(first, aliases)
    return []


def _chains_in(value: ast.expr, aliases: Aliases) -> set[Chain]:
    return {_chain(part, aliases) for part in ast.walk(value) if isinstance(part, ast.expr)}


def _chain(node: ast.expr, aliases: Aliases) -> Chain:
    match node:
        case ast.Name(id=name):
            return aliases.get(name, (name,))
        case ast.Attribute(value=owner, attr=name):
            return (*_chain(owner, aliases), name)
        case (
            ast.Subscript(value=owner, slice=key)
            | ast.Call(func=ast.Attribute(value=owner, attr="get" | "setdefault"), args=[key, *_])
        ):
            return (*_chain(owner, aliases), key.value if isinstance(key, ast.Constant) else None)
    return _NOT_STATE


def _constant(node: ast.expr) -> Any:
    return node.value if isinstance(node, ast.Constant) else ABSENT
