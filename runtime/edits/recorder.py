"""Find the edits that were made to a state since the last look.

It keeps a shallow copy of each container in the state. A look compares them all in C, which is quick since
unchanged parts are the same objects, and only those that differ are examined, encoded and stored.
"""

from __future__ import annotations

import contextlib
import copy
import logging
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from itertools import compress, count, repeat
from operator import is_not, ne
from typing import Any

from ...protocols import arrays, codec, instances
from ...protocols.errors import InvalidMessage
from ...protocols.instances import FLAT
from ...protocols.paths import is_equal, is_model
from .format import ABSENT, Edit, Place, is_container, mark_of, parts_of, text_mark_of

log = logging.getLogger("bulkheads")

IsAddition = Callable[[list[Any], list[Any]], bool]
"""Whether the code added to the value that has these keys, and these containers, on its path."""

_NUMBERS = (int, float, Decimal, Fraction, complex, timedelta)
_GROWABLE = (list, dict, set, deque, Counter, OrderedDict, defaultdict)


class _Node:
    """A container, or a value such as an array that can change in place."""

    __slots__ = ("index", "parents", "parts", "value")

    def __init__(self, value: Any, index: int) -> None:
        self.value = value
        self.index = index
        self.parents: list[_Node] = []
        self.parts: Any = None

    def __ne__(self, parts: object) -> bool:
        return not is_equal(_snapshot(self.value), parts)


def _snapshot(value: Any) -> Any:
    if (parts := parts_of(value)) is not None:
        return parts
    with contextlib.suppress(InvalidMessage):
        return codec.encode(value)
    return b""


def _is_watched(value: Any) -> bool:
    cls = type(value)
    if cls in FLAT:
        return False
    return is_container(value) or cls is bytearray or cls in instances.codecs or arrays.is_mutable(cls)


class Recorder:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._begin()

    def _begin(self) -> None:
        self._by_id: dict[int, _Node] = {}
        self._nodes: list[_Node] = []
        self._live: list[Any] = []
        """For each node, what compares unequal to its entry in `_copies` once it has changed."""
        self._copies: list[Any] = []
        self._watch(self._root, None)
        self._full_at = 2 * len(self._nodes) + 100

    def _watch(self, top: Any, parent: _Node | None) -> None:
        """Take it and all that it holds as they are now."""
        waiting, seen = [(top, parent)], set()
        while waiting:
            value, parent = waiting.pop()
            node = self._node_for(value, parent)
            if id(value) not in seen:
                seen.add(id(value))
                self._remember(node, parts := _snapshot(value))
                if isinstance(parts, dict | list):
                    held = parts.values() if isinstance(parts, dict) else parts
                    waiting += [(part, node) for part in held if type(part) not in FLAT and _is_watched(part)]

    def _node_for(self, value: Any, parent: _Node | None) -> _Node:
        if (node := self._by_id.get(id(value))) is None:
            node = self._by_id[id(value)] = _Node(value, len(self._nodes))
            self._nodes.append(node)
            self._live.append(None)
            self._copies.append(None)
        if parent and not any(known is parent for known in node.parents):
            node.parents.append(parent)
        return node

    def _remember(self, node: _Node, parts: Any) -> None:
        value = live = node.value
        kept = node.parts = parts
        if isinstance(value, OrderedDict | deque):
            kept = (OrderedDict if isinstance(value, OrderedDict) else deque)(parts)
        elif isinstance(value, tuple):
            kept = value
        elif not isinstance(value, dict | list | set):
            has_more = is_model(value) and (
                value.__private_attributes__ or value.__pydantic_extra__ is not None
            )
            if (
                isinstance(parts, dict)
                and not has_more
                and parts.keys() <= getattr(value, "__dict__", {}).keys()
            ):
                live = vars(value)
                kept = live | {name: part for name, part in parts.items() if name in live}
            else:
                live = node
        self._live[node.index], self._copies[node.index] = live, kept

    def _changed(self) -> list[_Node]:
        try:
            return list(compress(self._nodes, map(ne, self._live, self._copies)))
        except Exception:  # an array has been replaced, and two have no single answer
            pairs = zip(self._nodes, self._live, self._copies, strict=True)
            return [node for node, live, kept in pairs if live is node or not is_equal(live, kept)]

    def look(self, is_addition: IsAddition | None) -> tuple[list[Edit], list[tuple[int, int]]]:
        """The edits since the last look, and their moves. With no `is_addition` they are only passed over."""
        look = _Look(self, is_addition)
        waiting = self._changed()
        examined: set[int] = set()
        while waiting:
            paths = {node.index: path for node in waiting if (path := look.path_to(node)) is not None}
            if not paths:
                # They have left the state, or a container above them was replaced by an equal one.
                above = {parent.index: parent for node in waiting for parent in look.ancestors_of(node)}
                if not (above := {index: node for index, node in above.items() if index not in examined}):
                    break
                waiting += above.values()
                examined |= above.keys()
                continue
            # Outermost first, since a path leads through containers as their own edits left them.
            depth = min(map(len, paths.values()))
            for node in waiting:
                if len(paths.get(node.index, [None] * (depth + 1))) == depth:
                    look.examine(node, paths[node.index])
                    examined.add(node.index)
            waiting = [node for node in waiting if len(paths.get(node.index, [None] * (depth + 1))) != depth]
        for node in waiting:
            self._remember(node, _snapshot(node.value))
        if len(self._nodes) > self._full_at:
            self._begin()  # lets go of what has left the state
        return look.edits, look.moves()


_Step = tuple[_Node, Any]
"""A container, and a key or an index in it."""


class _Look:
    def __init__(self, recorder: Recorder, is_addition: IsAddition | None) -> None:
        self._recorder = recorder
        self._is_addition = is_addition
        self._keys: dict[int, dict[int, Any]] = {}
        self._before: dict[int, Any] = {}
        """The earlier parts of each node that has been examined."""
        self._taken_out: list[Any] = []
        self._put_in: list[Any] = []
        self.edits: list[Edit] = []

    def moves(self) -> list[tuple[int, int]]:
        out = {id(value): place for place, value in enumerate(self._taken_out) if is_container(value)}
        return [(place, out[id(value)]) for place, value in enumerate(self._put_in) if id(value) in out]

    # Paths

    def path_to(self, node: _Node, below: tuple[int, ...] = ()) -> list[_Step] | None:
        """None if the state no longer holds it."""
        if node.index == 0:
            return []
        for parent in node.parents:
            key = self._keys_in(parent).get(id(node.value), ABSENT)
            is_held = key is not ABSENT and parent.index not in below
            if is_held and (path := self.path_to(parent, (*below, node.index))) is not None:
                return [*path, (parent, key)]
        return None

    def ancestors_of(self, node: _Node) -> Iterator[_Node]:
        found = {parent.index: parent for parent in node.parents}
        for ancestor in (waiting := list(found.values())):
            yield ancestor
            waiting += [found.setdefault(p.index, p) for p in ancestor.parents if p.index not in found]

    def _keys_in(self, parent: _Node) -> dict[int, Any]:
        """By the id of what each holds."""
        if (keys := self._keys.get(parent.index)) is None:
            parts = parts_of(parent.value)
            held, names = (parts.values(), parts) if isinstance(parts, dict) else (parts, count())
            keys = self._keys[parent.index] = dict(zip(map(id, held), names, strict=False))
        return keys

    def _places(self, path: list[_Step], last: _Node | None) -> list[Place]:
        places = []
        for (holder, key), inner in zip(path, [*(node for node, _ in path[1:]), last], strict=False):
            place = Place(codec.encode(key), len(holder.parts))
            if isinstance(holder.parts, list) and inner and not isinstance(inner.parts, bytes):
                place.mark = text_mark_of(self._before.get(inner.index, inner.parts))
            elif isinstance(holder.value, dict) and inner:
                place.position = list(holder.parts).index(key)
            places.append(place)
        return places

    def _emit(
        self,
        action: Any,
        path: list[_Step],
        last: _Node | None = None,
        values: Any = (),
        *,
        old: Any = (),
        new: Any = (),
        start: int | None = None,
    ) -> None:
        """`last` is the container that the path leads to, if the edit is inside that."""
        if self._is_addition is None:
            return
        try:
            encoded = [codec.encode(value, "it") for value in (*values, *new)]
            places = self._places(path, last)
        except InvalidMessage as error:
            if not any(isinstance(key, str) and key.startswith("_") for _, key in path):
                log.warning("A step cannot store a change to the state, which a retry would lose: %s", error)
            return
        self.edits.append(Edit(action, places, encoded, [self._mark_of(value) for value in old], start))
        self._taken_out += old
        self._put_in += new

    def _mark_of(self, value: Any) -> int:
        """As it was before this look."""
        if (node := self._recorder._by_id.get(id(value))) is None or isinstance(node.parts, bytes):
            return mark_of(value)
        return mark_of(value, self._before.get(node.index, node.parts))

    # Containers

    def examine(self, node: _Node, path: list[_Step]) -> None:
        old, new = node.parts, _snapshot(node.value)
        self._before.setdefault(node.index, old)
        self._recorder._remember(node, new)
        if isinstance(new, dict):
            self._examine_dict(node, path, old, new)
        elif isinstance(new, list):
            self._examine_list(node, path, old, new)
        elif isinstance(new, set) and new != old:
            self._emit("members", path, node, [list(new - old), list(old - new)])
        elif new != old:
            self._emit("set", path, new=[node.value])

    def _examine_dict(self, node: _Node, path: list[_Step], old: Any, new: Any) -> None:
        for key in old.keys() - new.keys():
            self._emit("delete", [*path, (node, key)], old=[old[key]])
        for key in list(compress(new, map(is_not, new.values(), map(old.get, new, repeat(ABSENT))))):
            self._replace([*path, (node, key)], old.get(key, ABSENT), new[key])
        keys = list(new)
        if isinstance(node.value, dict) and keys[: len(old)] != list(old):
            as_edited = iter([*filter(new.__contains__, old), *(key for key in keys if key not in old)])
            if (
                in_order := next((n for n, key in enumerate(keys) if key not in as_edited), None)
            ) is not None:
                self._emit("reorder", path, node, [keys[in_order:]])

    def _examine_list(self, node: _Node, path: list[_Step], old: list[Any], new: list[Any]) -> None:
        start = _alike(old, new)
        end = _alike(old[start:][::-1], new[start:][::-1])
        gone, come = old[start : len(old) - end], new[start : len(new) - end]
        # A queue or a bounded log loses items at one place and gains them at another.
        shift = next((n for n, item in enumerate(gone) if item is come[0]), 0) if gone and come else 0
        if shift and _alike(gone[shift:], come) == len(gone) - shift:
            if len(new) != getattr(node.value, "maxlen", None) or start or end:
                self._splice(node, path, start, gone[:shift], [])
            kept = len(gone) - shift
            self._splice(node, path, start + kept if end else None, [], come[kept:])
        elif len(gone) == len(come):
            for index in compress(count(start), map(is_not, gone, come)):
                self._replace([*path, (node, index)], old[index], new[index])
        else:
            self._splice(node, path, start if gone or end else None, gone, come)

    def _splice(self, node: _Node, path: list[_Step], start: int | None, old: Any, new: Any) -> None:
        if old or new:
            self._emit("splice", path, node, old=old, new=new, start=start)
        for item in filter(_is_watched, new):
            self._recorder._watch(item, node)

    def _replace(self, path: list[_Step], old: Any, new: Any) -> None:
        recorder, holder = self._recorder, path[-1][0]
        is_fresh = id(new) not in recorder._by_id and not isinstance(new, tuple)
        if is_fresh and type(new) is type(old) and is_container(new) and _has_same_settings(old, new):
            self._emit("renew", path, old=[old])
            earlier = recorder._by_id[id(old)]
            self._examine_anew(new, path, self._before.get(earlier.index, earlier.parts))
        elif is_fresh and old is ABSENT and type(new) in _GROWABLE:
            (empty := copy.copy(new)).clear()
            self._emit("ensure", path, values=[empty])
            self._examine_anew(new, path, parts_of(empty))
        else:
            if added := self._addition(path, old, new):
                self._emit("add", path, values=added)
            elif _is_watched(new) or not (type(old) is type(new) and is_equal(old, new)):
                self._emit("set", path, old=[old], new=[new])
            if _is_watched(new):
                recorder._watch(new, holder)

    def _examine_anew(self, value: Any, path: list[_Step], parts: Any) -> None:
        """A container that has taken another's place, as a change to what that one held."""
        node = self._recorder._node_for(value, path[-1][0])
        node.parts = parts
        for part in filter(_is_watched, parts.values() if isinstance(parts, dict) else parts):
            self._recorder._node_for(part, node)
        self.examine(node, path)

    def _addition(self, path: list[_Step], old: Any, new: Any) -> list[Any] | None:
        if self._is_addition is None or isinstance(new, bool):
            return None
        if isinstance(new, _NUMBERS) and (old is ABSENT or isinstance(old, _NUMBERS)):
            values = [new - new if old is ABSENT else old, new]  # type: ignore[operator]
            if is_equal(*values) and old is not ABSENT:
                return None
        elif type(new) in (str, bytes, tuple) and type(old) is type(new) and len(new) > len(old):
            if not is_equal(new[: len(old)], old):
                return None
            values = [new[len(old) :]]
        else:
            return None
        holders = [node.value for node, _ in path]
        return values if self._is_addition([key for _, key in path], holders) else None


def _has_same_settings(old: Any, new: Any) -> bool:
    return all(getattr(old, name, None) == getattr(new, name, None) for name in ("maxlen", "default_factory"))


def _alike(first: list[Any], second: list[Any]) -> int:
    """How many items they begin with that are the same objects, or equal scalars."""
    for index in compress(count(), map(is_not, first, second)):
        one, other = first[index], second[index]
        if type(one) not in FLAT or type(one) is not type(other) or one != other:
            return index
    return min(len(first), len(second))
