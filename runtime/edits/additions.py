"""Tell `n += 5` from `n = 5`, which leave the same value in a number that was 0.

The first must count beside another message's, and the second must never be summed with it. Only the source of
the step says which it was. What that does not show to be an addition is an assignment, which is never merged.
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
from typing import Any, NamedTuple

Chain = tuple[Any, ...]
"""The names and constant keys that lead to a value, with None for a key that is computed."""

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class _Function(NamedTuple):
    name: str
    line: int
    mentions: frozenset[str]
    writes: tuple[tuple[Chain, bool], ...]
    """Each target, and whether it is added to."""


def is_addition(codes: Iterable[CodeType], keys: list[Any], holders: list[Any]) -> bool:
    """Whether that code, with the functions that it names, only ever adds to the value at these keys."""
    classes = frozenset(
        cls for holder in holders for cls in type(holder).__mro__ if cls.__module__ != "builtins"
    )
    writes = [write for write in _writes(frozenset(codes), classes) if _matches(write[0], keys)]
    # A key that is spelt out says more than one that is computed.
    found = [adds for chain, adds in writes if chain[-1] is not None] or [adds for _, adds in writes]
    return all(found) and (bool(found) or isinstance(holders[-1], Counter))


def code_of(function: Any) -> list[CodeType]:
    """Its own, and that of the functions that it names, wherever they are defined."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(getattr(function, "__func__", function))
    return code_with_callees(function.__code__, function.__globals__) if inspect.isfunction(function) else []


def code_with_callees(code: CodeType, module: dict[str, Any]) -> list[CodeType]:
    named = [module.get(name) for name in code.co_names]
    named += [vars(each).get(name) for each in named if type(each) is ModuleType for name in code.co_names]
    return [code, *(each.__code__ for each in named if type(each) is FunctionType)]


def _matches(chain: Chain, keys: list[Any]) -> bool:
    """A variable at its head may be any part of the state, unless nothing else names the value."""
    if "state" in chain:
        chain = chain[chain.index("state") :]
    elif any(step is not None for step in chain[1:]):
        chain = chain[1:]
    pairs = zip(reversed(chain), reversed(keys), strict=False)
    return 0 < len(chain) <= len(keys) and all(step is None or step == key for step, key in pairs)


@functools.lru_cache(maxsize=256)
def _writes(codes: frozenset[CodeType], classes: frozenset[type]) -> tuple[tuple[Chain, bool], ...]:
    files = {code.co_filename for code in codes}
    for cls in classes:
        if not cls.__module__.startswith(("pydantic.", "collections", "typing")):
            methods = (getattr(member, "fset", member) for member in vars(cls).values())
            files |= {method.__code__.co_filename for method in methods if inspect.isfunction(method)}
    known = [function for file in files for function in _functions_in(file)]
    reached = {f for code in codes for f in _functions_in(code.co_filename) if _is_of(f, code)}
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


def _functions_under(node: ast.AST, aliases: dict[str, Chain]) -> Iterator[_Function]:
    if isinstance(node, _FUNCTIONS):
        inside, aliases = list(ast.walk(node)), dict(aliases)
        for each in inside:
            match each:
                case ast.Assign(targets=[ast.Name(id=name)], value=value) if chain := _chain(value, aliases):
                    aliases[name] = chain
        yield _Function(
            getattr(node, "name", "<lambda>"),
            min([node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ()))]),
            frozenset(getattr(each, "attr", None) or getattr(each, "id", "") for each in inside),
            tuple(write for each in inside for write in _writes_of(each, aliases) if write[0]),
        )
    for child in ast.iter_child_nodes(node):
        yield from _functions_under(child, aliases)


def _writes_of(node: ast.AST, aliases: dict[str, Chain]) -> Iterator[tuple[Chain, bool]]:
    match node:
        case ast.AugAssign(target=ast.Attribute() | ast.Subscript() as target, op=op):
            yield _chain(target, aliases), isinstance(op, ast.Add | ast.Sub)
        case ast.Assign(targets=targets, value=value):
            for target in (each for top in targets for each in getattr(top, "elts", [top])):
                if not isinstance(target, ast.Name):
                    yield (chain := _chain(target, aliases)), chain in _added_to(value, aliases)
        case ast.keyword(arg=str(name), value=value):  # as in `replace(state, n=state.n + 1)`
            yield from ((chain, True) for chain in _added_to(value, aliases) if chain[-1:] == (name,))
        case ast.Dict(keys=keys, values=values):
            for key, value in zip(keys, values, strict=True):
                last = (key.value if isinstance(key, ast.Constant) else None,)
                yield from ((chain, True) for chain in _added_to(value, aliases) if chain[-1:] == last)
        case ast.Call(func=ast.Name(id="setattr"), args=[owner, ast.Constant(value=name), value]):
            yield (chain := (*_chain(owner, aliases), name)), chain in _added_to(value, aliases)


def _added_to(value: ast.expr, aliases: dict[str, Chain]) -> list[Chain]:
    """The terms of a sum that count once, and positively."""
    match value:
        case ast.BinOp(left=left, op=ast.Add() | ast.Sub() as op, right=right):
            terms = [left, right] if isinstance(op, ast.Add) else [left]
            return [c for term in terms for c in (_added_to(term, aliases) or [_chain(term, aliases)]) if c]
        case ast.Call(func=ast.Name(id="round"), args=[first, *_]):
            return _added_to(first, aliases)
    return []


def _chain(node: ast.expr, aliases: dict[str, Chain]) -> Chain:
    match node:
        case ast.Name(id=name):
            return aliases.get(name, (name,))
        case ast.Attribute(value=owner, attr=name):
            return (*(_chain(owner, aliases) or ("",)), name)
        case (
            ast.Subscript(value=owner, slice=key)
            | ast.Call(func=ast.Attribute(value=owner, attr="get" | "setdefault"), args=[key, *_])
        ):
            return (*(_chain(owner, aliases) or ("",)), key.value if isinstance(key, ast.Constant) else None)
    return ()
