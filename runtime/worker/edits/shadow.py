"""A shallow copy of each container in a state, by which to tell which have changed.

Parts are compared by identity, since values that are equal can differ, as 1 and True do.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterable
from itertools import compress, repeat
from operator import attrgetter, is_not, methodcaller, ne, or_
from typing import Any

from ....protocols import arrays, codec, instances
from ....protocols.errors import InvalidMessage
from ....protocols.instances import FLAT
from ....protocols.paths import is_model
from .format import is_container, parts_of

_values_of = methodcaller("values")


class ShadowNode:
    """A container, or a value such as an array that can change in place. One that is held twice has two."""

    __slots__ = ("children", "given", "index", "parent", "parts", "value")

    def __init__(self, value: Any, parent: ShadowNode | None, index: int) -> None:
        self.value = value
        self.parent = parent
        self.index = index
        self.children: dict[int, ShadowNode] = {}
        """By the id of their values."""
        self.parts: Any = None
        """As `snapshot` last gave them."""
        self.given: frozenset[str] | None = None
        """Of a model, the fields that then counted as set."""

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


class _Watch:
    """One view of many containers, such as the values of each dict, and the objects that each last showed."""

    def __init__(self, *getters: Callable[[Any], Any]) -> None:
        self._getters = getters
        self._values: dict[ShadowNode, Any] = {}
        self._seen: dict[ShadowNode, tuple[Any, ...]] = {}

    def remember(self, node: ShadowNode, seen: Iterable[Any]) -> None:
        self._values[node], self._seen[node] = node.value, tuple(seen)

    def forget(self, node: ShadowNode) -> None:
        if self._seen.pop(node, None) is not None:
            del self._values[node]

    def changed(self) -> Iterable[ShadowNode]:
        views, seen = list(self._values.values()), self._seen.values()
        for get in self._getters:
            views = list(map(get, views))
        is_resized = map(ne, map(len, views), map(len, seen))
        has_others = map(any, map(map, repeat(is_not), views, seen))
        return compress(self._seen, map(or_, is_resized, has_others))


class Shadow:
    def __init__(self, root: dict[str, Any]) -> None:
        self.known: dict[int, ShadowNode] = {}
        """The latest node of each value that it held before this look, by the value's id."""
        self._added: dict[int, ShadowNode] = {}
        self._size = 0
        self._items, self._dict_values = _Watch(), _Watch(_values_of)
        self._attributes, self._fields = _Watch(vars, dict.values), _Watch(parts_of, dict.values)
        self._given = _Watch(attrgetter("__pydantic_fields_set__"))
        self._watches = self._items, self._dict_values, self._attributes, self._fields, self._given
        self._encoded: dict[ShadowNode, None] = {}
        """Those that have no parts."""
        self.add(root, None)
        self.end_look()
        self._first_size = self._size

    def has(self, value: Any) -> bool:
        return id(value) in self.known or id(value) in self._added

    def end_look(self) -> None:
        self.known.update(self._added)
        self._added.clear()

    @property
    def is_overgrown(self) -> bool:
        """It keeps what has left the state, so it is made anew each time that it has doubled."""
        return self._size > 2 * self._first_size + 100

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
        node = self._added[id(value)] = ShadowNode(value, parent, self._size)
        self._size += 1
        if parent:
            parent.children[id(value)] = node
        return node

    def remember(self, node: ShadowNode, parts: Any) -> None:
        value, node.parts = node.value, parts
        if isinstance(value, dict):
            self._items.remember(node, parts)
            self._dict_values.remember(node, parts.values())
        elif isinstance(value, list | deque | set):
            self._items.remember(node, value if isinstance(value, set) else parts)  # a copy has its own order
        elif isinstance(parts, bytes):
            self._encoded[node] = None
        elif isinstance(parts, dict):
            if _is_all_in_its_dict(value, parts):
                self._attributes.remember(node, (vars(value) | parts).values())
            else:
                self._fields.remember(node, parts.values())
            if is_model(value):
                self._given.remember(node, given := tuple(value.__pydantic_fields_set__))
                node.given = frozenset(given)

    def forget(self, node: ShadowNode) -> None:
        self._encoded.pop(node, None)
        for watch in self._watches:
            watch.forget(node)

    def changed(self) -> list[ShadowNode]:
        """Oldest first."""
        found = {node for node in self._encoded if snapshot(node.value) != node.parts}
        return sorted(found.union(*(watch.changed() for watch in self._watches)), key=attrgetter("index"))


def _is_all_in_its_dict(record: Any, parts: dict[str, Any]) -> bool:
    if is_model(record):
        return not record.__private_attributes__ and record.__pydantic_extra__ is None
    return hasattr(record, "__dict__") and parts.keys() <= vars(record).keys()
