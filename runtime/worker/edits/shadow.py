"""A shallow copy of each container in a state, by which to tell which have changed.

They are all compared in C, and that is quick, since the parts that have not changed are the same objects.
"""

from __future__ import annotations

import contextlib
from collections import OrderedDict, deque
from collections.abc import Iterable
from itertools import compress, repeat
from operator import is_not, ne
from typing import Any

from ....protocols import arrays, codec, instances
from ....protocols.errors import InvalidMessage
from ....protocols.instances import FLAT
from ....protocols.paths import is_equal, is_model
from .format import is_container, parts_of


class ShadowNode:
    """A container, or a value such as an array that can change in place. One that is held twice has two."""

    __slots__ = ("children", "index", "parent", "parts", "value")

    def __init__(self, value: Any, parent: ShadowNode | None, index: int) -> None:
        self.value = value
        self.parent = parent
        self.index = index
        self.children: dict[int, ShadowNode] = {}
        """By the id of their values."""
        self.parts: Any = None
        """As `snapshot` last gave them."""

    def __ne__(self, parts: object) -> bool:
        return not is_equal(snapshot(self.value), parts)

    def lineage(self) -> Iterable[ShadowNode]:
        node: ShadowNode | None = self
        while node:
            yield node
            node = node.parent


def snapshot(value: Any) -> Any:
    """Its parts, or if it has none, its bytes."""
    if (parts := parts_of(value)) is not None:
        return parts
    with contextlib.suppress(InvalidMessage):
        return codec.encode(value)
    return b""


def can_change(value: Any) -> bool:
    cls = value.__class__
    if cls in FLAT:
        return False
    return is_container(value) or cls is bytearray or cls in instances.codecs or arrays.is_mutable(cls)


class Shadow:
    def __init__(self, root: dict[str, Any]) -> None:
        self.known: dict[int, ShadowNode] = {}
        """The latest node of each value that it held before this look, by the value's id."""
        self._added: dict[int, ShadowNode] = {}
        self._nodes: list[ShadowNode] = []
        self._live: list[Any] = []
        """For each node, what compares unequal to its entry in `_copies` once it has changed."""
        self._copies: list[Any] = []
        self._dicts: dict[ShadowNode, Any] = {}
        self._last_keys: dict[ShadowNode, Any] = {}
        """Dicts are equal in any order, but to use a key as a cache does moves it to the end."""
        self.add(root, None)
        self.end_look()
        self._first_size = len(self._nodes)

    def has(self, value: Any) -> bool:
        return id(value) in self.known or id(value) in self._added

    def end_look(self) -> None:
        self.known.update(self._added)
        self._added.clear()

    @property
    def is_overgrown(self) -> bool:
        """It keeps what has left the state, so it is made anew each time that it has doubled."""
        return len(self._nodes) > 2 * self._first_size + 100

    def add(self, top: Any, parent: ShadowNode | None) -> None:
        """It and all that it holds, as they are now."""
        waiting = [(top, parent)]
        while waiting:
            value, parent = waiting.pop()
            if self.has(value) and parent and any(node.value is value for node in parent.lineage()):
                continue  # it holds itself
            self.remember(node := self.add_node(value, parent), parts := snapshot(value))
            if isinstance(parts, dict | list):
                held = parts.values() if isinstance(parts, dict) else parts
                waiting += [(part, node) for part in held if type(part) not in FLAT and can_change(part)]

    def add_node(self, value: Any, parent: ShadowNode | None) -> ShadowNode:
        self._nodes.append(node := ShadowNode(value, parent, len(self._nodes)))
        self._live.append(None)
        self._copies.append(None)
        self._added[id(value)] = node
        if parent:
            parent.children[id(value)] = node
        return node

    def remember(self, node: ShadowNode, parts: Any) -> None:
        value = live = node.value
        kept = node.parts = parts
        if isinstance(value, OrderedDict | deque):
            kept = (OrderedDict if isinstance(value, OrderedDict) else deque)(parts)
        elif isinstance(value, tuple):
            kept = value
        elif isinstance(parts, dict) and not isinstance(value, dict) and _is_all_in_its_dict(value, parts):
            live = vars(value)
            kept = live | parts
        elif not isinstance(value, dict | list | set):
            live = node
        self._live[node.index], self._copies[node.index] = live, kept
        if isinstance(value, dict):
            self._dicts[node], self._last_keys[node] = value, next(reversed(parts), None)

    def forget(self, node: ShadowNode) -> None:
        self._live[node.index] = self._copies[node.index] = None
        self._dicts.pop(node, None)
        self._last_keys.pop(node, None)

    def changed(self) -> list[ShadowNode]:
        last_keys = map(next, map(reversed, self._dicts.values()), repeat(None))
        return [*self._unequal(), *compress(self._dicts, map(is_not, last_keys, self._last_keys.values()))]

    def _unequal(self) -> list[ShadowNode]:
        try:
            return list(compress(self._nodes, map(ne, self._live, self._copies)))
        except Exception:  # an array has been replaced, and two have no single answer
            pairs = zip(self._nodes, self._live, self._copies, strict=True)
            return [
                node
                for node, live, kept in pairs
                if (node != kept if live is node else not is_equal(live, kept))
            ]


def _is_all_in_its_dict(record: Any, parts: dict[str, Any]) -> bool:
    if is_model(record):
        return not record.__private_attributes__ and record.__pydantic_extra__ is None
    return hasattr(record, "__dict__") and parts.keys() <= vars(record).keys()
