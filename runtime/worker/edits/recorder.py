"""Find the edits that were made to a state since the last look. Only what has changed is encoded."""

from __future__ import annotations

import copy
import functools
import logging
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from itertools import compress, count, filterfalse, repeat
from operator import is_not, not_
from typing import Any

from ....protocols import codec
from ....protocols.errors import InvalidMessage
from ....protocols.instances import FLAT
from ....protocols.paths import is_equal, is_record_class
from .format import (
    ABSENT,
    Edit,
    Origin,
    Place,
    is_container,
    is_same,
    keys_by_id,
    mark_of,
    parts_of,
    text_mark_of,
)
from .shadow import Shadow, ShadowNode, can_change, snapshot
from .source import WriteIntent

log = logging.getLogger("bulkheads")

Intents = Callable[[list[Any], list[Any]], WriteIntent]
"""What the code does to the value that has these keys, and these containers, on its path."""

_Path = list[tuple[ShadowNode, Any]]
"""Each container on the way, with the key or the index that leads on."""

_NUMBERS = (int, float, Decimal, Fraction, complex, timedelta)
_GROWABLE = (list, dict, set, deque, Counter, OrderedDict, defaultdict)


class Recorder:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._shadow = Shadow(root)

    def look(self, intents: Intents | None, captures: Sequence[list[Any]] = ()) -> Look | None:
        """None if nothing has changed. With no `intents`, the changes are only passed over.

        `captures` has what the handler gave to the function of each step that is to store the edits.
        """
        if not (changed := self._shadow.changed()):
            return None
        look = Look(self._shadow, intents, captures)
        for node in changed:
            look.reach(node)
        look.find_origins()
        self._shadow.end_look()
        if self._shadow.is_overgrown:
            self._shadow = Shadow(self._root)
        return look


class Look:
    def __init__(self, shadow: Shadow, intents: Intents | None, captures: Sequence[list[Any]]) -> None:
        self._shadow = shadow
        self._intents = intents
        self._captures = captures
        self._before: dict[int, Any] = {}
        """The earlier parts of each node that has been examined, by its index."""
        self._keys: dict[int, dict[int, Any]] = {}
        self._positions: dict[int, dict[Any, int]] = {}
        self._objects: dict[int, int] = {}
        self._taken_out: list[Any] = []
        self._put_in: list[Any] = []
        self.edits: list[Edit] = []
        self.origins: list[list[Origin]] = [[] for _ in captures]
        """For each step."""

    def find_origins(self) -> None:
        taken_out = keys_by_id(self._taken_out)
        for ordinal, value in list(enumerate(self._put_in)):
            if not is_container(value) or isinstance(value, tuple):
                continue
            held_at = self.reach(node) if (node := self._shadow.known.get(id(value))) else None
            for step, origins in enumerate(self.origins):
                found: tuple[Any, Any] = "captures", self._captured[step](value)
                if id(value) in taken_out:
                    found = "taken_out", [taken_out[id(value)]]
                elif held_at:
                    found = "state", [key for _, key in held_at]
                if found[1]:
                    origins.append(Origin(ordinal, found[0], codec.encode(found[1])))

    @functools.cached_property
    def _captured(self) -> list[Callable[[Any], list[Any] | None]]:
        return [_finder_in(captures, self._shadow.known) for captures in self._captures]

    def reach(self, node: ShadowNode) -> _Path | None:
        """Examine it after all above it, since a path leads through containers as their own edits left them.

        Returns its path, or None if it has left the state.
        """
        path: _Path = []
        while parent := node.parent:
            above = self.reach(parent)
            if node.parent is not parent:  # a copy of its container has taken that one's place
                continue
            is_held = above is not None and parent.children.get(id(node.value)) is node
            if above is None or not is_held or id(node.value) not in self._keys_in(parent):
                self._shadow.forget(node)
                return None
            path = [*above, (parent, self._keys_in(parent)[id(node.value)])]
            break
        if node.index not in self._before:
            self._examine(node, path)
        return path

    def _keys_in(self, parent: ShadowNode) -> dict[int, Any]:
        """By the id of what each holds."""
        if (keys := self._keys.get(parent.index)) is None:
            keys = self._keys[parent.index] = keys_by_id(parent.parts)
        return keys

    # Comparing

    def _examine(self, node: ShadowNode, path: _Path) -> None:
        old = self._before[node.index] = node.parts
        given = node.given
        self._shadow.remember(node, new := snapshot(node.value))
        if isinstance(new, dict):
            written = self._examine_dict(node, path, old, new)
            if given is not None and node.given is not None:
                written &= type(node.value).__pydantic_fields__.keys() | node.given
                for name in sorted(((given | written) ^ node.given) & new.keys()):
                    self._emit("given", [*path, (node, name)], values=[name in node.given])
        elif isinstance(new, list):
            self._examine_list(node, path, old, new)
        elif isinstance(new, set):
            if (twins := _exchanged(old, new)) or new != old:
                self._emit("members", path, node, [[*(new - old), *twins], [*(old - new), *twins]])
        elif new != old:
            self._emit("set", path, new=[node.value])

    def _examine_dict(self, node: ShadowNode, path: _Path, old: Any, new: Any) -> set[Any]:
        """Returns the keys that its edits assign to."""
        twins, written = _exchanged(old, new), set()
        for key in [*(old.keys() - new.keys()), *twins]:
            self._emit("delete", [*path, (node, key)], old=[old[key]])
        if twins:
            old = {key: old[key] for key in filterfalse(set(twins).__contains__, old)}
        changed = compress(new, map(is_not, new.values(), map(old.get, new, repeat(ABSENT))))
        # Twins first, while the dict is too short for a replay to take them for keys that are made anew.
        for key in (changed_keys := dict.fromkeys([*twins, *changed])):
            if self._replace([*path, (node, key)], old.get(key, ABSENT), new[key]):
                written.add(key)
        keys = list(new)
        if isinstance(node.value, dict) and (twins or keys[: len(old)] != list(old)):
            as_edited = iter(
                [*filter(new.__contains__, old), *(key for key in changed_keys if key not in old)]
            )
            if (
                in_order := next((n for n, key in enumerate(keys) if key not in as_edited), None)
            ) is not None:
                self._emit("reorder", path, node, [keys[in_order:]])
        return written

    def _examine_list(self, node: ShadowNode, path: _Path, old: list[Any], new: list[Any]) -> None:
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

    def _splice(self, node: ShadowNode, path: _Path, start: int | None, old: Any, new: Any) -> None:
        if old or new:
            self._emit("splice", path, node, old=old, new=new, start=start)
        for item in filter(can_change, new):
            self._shadow.add(item, node)

    def _replace(self, path: _Path, old: Any, new: Any) -> bool:
        """False if nothing tells the two apart."""
        holder = path[-1][0]
        earlier = holder.children.get(id(old))
        is_fresh = is_container(new) and not self._shadow.has(new) and not isinstance(new, tuple)
        is_fresh = is_fresh and not any(find(new) for find in self._captured)
        if is_fresh and earlier and type(new) is type(old) and _is_made_alike(old, new):
            self._emit("renew", path, old=[old], is_checked=not self._intent(path).derives)
            node = self._shadow.add_node(new, holder)
            node.parts, node.given = earlier.parts, earlier.given
            node.children, earlier.children = earlier.children, {}
            for child in node.children.values():
                child.parent = node
            self._examine(node, path)
        elif is_fresh and old is ABSENT and type(new) in _GROWABLE:
            (empty := copy.copy(new)).clear()
            fills_in = isinstance(holder.value, defaultdict) or self._intent(path).fills_in
            self._emit("ensure", path, values=[empty], old=[] if fills_in else [ABSENT])
            (node := self._shadow.add_node(new, holder)).parts = parts_of(empty)
            self._examine(node, path)
        else:
            if added := self._addition(path, old, new):
                self._emit("add", path, values=added)
            elif can_change(new) or not is_same(old, new):
                self._emit("set", path, old=[old], new=[new])
            else:
                return False
            if can_change(new):
                self._shadow.add(new, holder)
        return True

    def _intent(self, path: _Path) -> WriteIntent:
        keys, holders = [key for _, key in path], [node.value for node, _ in path]
        return self._intents(keys, holders) if self._intents else WriteIntent()

    def _addition(self, path: _Path, old: Any, new: Any) -> list[Any] | None:
        is_number = isinstance(new, _NUMBERS) and not isinstance(new, bool)
        if not (is_number or type(new) in (str, bytes, tuple)) or not (intent := self._intent(path)).adds:
            return None
        if old is ABSENT and is_number:
            table = path[-1][0].value
            factory = getattr(table, "default_factory", None)
            old = 0 if isinstance(table, Counter) else factory() if factory else intent.default
        if is_number:
            return [old, new] if isinstance(old, _NUMBERS) else None
        is_longer = type(old) is type(new) and len(new) > len(old) and is_equal(new[: len(old)], old)
        # The containers in a tuple may have changed as well.
        return (
            [new[len(old) :]]
            if is_longer and not (type(old) is tuple and any(map(can_change, old)))
            else None
        )

    # Writing

    def _emit(
        self,
        action: Any,
        path: _Path,
        inside: ShadowNode | None = None,
        values: Any = (),
        *,
        old: Any = (),
        new: Any = (),
        start: int | None = None,
        is_checked: bool = True,
    ) -> None:
        """`inside` is the container that the path leads to, if the edit is to that and not to its place."""
        if self._intents is None:
            return
        try:
            encoded = [codec.encode(value, "it") for value in (*values, *new)]
            places = self._places(path, inside)
        except InvalidMessage as error:
            if not any(isinstance(key, str) and key.startswith("_") for _, key in path):
                log.warning("A step cannot store a change to the state, which a retry would lose: %s", error)
            return
        holder = inside or path[-1][0]
        marks = [mark_of(value, self._earlier_parts) for value in old if is_checked]
        number = self._objects.setdefault(id(holder.value), len(self._objects))
        self.edits.append(Edit(action, places, (number, holder.index), encoded, marks, start))
        self._taken_out += old
        self._put_in += new

    def _places(self, path: _Path, inside: ShadowNode | None) -> list[Place]:
        places = []
        for (holder, key), inner in zip(path, [*(node for node, _ in path[1:]), inside], strict=True):
            place = Place(codec.encode(key), len(holder.parts))
            if inner and isinstance(holder.parts, list):
                place.mark = text_mark_of(self._parts_before(inner))
            elif isinstance(holder.value, dict):
                # A path leads through a dict as it is now, and ends in one as it was.
                keys = holder.parts if inner else self._parts_before(holder)
                if id(keys) not in self._positions:
                    self._positions[id(keys)] = dict(zip(keys, count()))
                place.size, place.position = len(keys), self._positions[id(keys)].get(key)
            places.append(place)
        return places

    def _parts_before(self, node: ShadowNode | None) -> Any:
        parts = node and self._before.get(node.index, node.parts)
        return None if isinstance(parts, bytes) else parts

    def _earlier_parts(self, value: Any) -> Any:
        node = self._shadow.known.get(id(value))
        return self._parts_before(node) if node else parts_of(value)


def _finder_in(captures: list[Any], in_state: Collection[int]) -> Callable[[Any], list[Any] | None]:
    """Gives the path to an object that is one of these, in one, or in a field of one."""
    tables: list[tuple[list[Any], dict[int, Any]]] = [([], keys_by_id(captures))]
    for index, capture in enumerate(captures):
        if is_container(capture) and not isinstance(capture, set) and id(capture) not in in_state:
            tables.append(([index], keys_by_id(parts := parts_of(capture))))
            for name, field in parts.items() if is_record_class(type(capture)) else ():
                if isinstance(field, dict | list | tuple):
                    tables.append(([index, name], keys_by_id(field)))
    return lambda value: next(([*path, keys[id(value)]] for path, keys in tables if id(value) in keys), None)


def _is_made_alike(old: Any, new: Any) -> bool:
    return all(getattr(old, name, None) == getattr(new, name, None) for name in ("maxlen", "default_factory"))


def _exchanged(old: Collection[Any], new: Collection[Any]) -> list[Any]:
    """The keys or members that have taken the place of one that is equal and not the same."""
    if isinstance(old, dict) and not any(map(is_not, old, new)):
        return []
    others = compress(new, map(not_, map(set(map(id, old)).__contains__, map(id, new))))
    equal = list(filter(old.__contains__, others))
    earlier = dict(zip(old, old, strict=True)) if equal else {}
    return [key for key in equal if not is_same(earlier[key], key)]


def _alike(first: list[Any], second: list[Any]) -> int:
    """How many items they begin with that are the same objects, or equal scalars."""
    for index in compress(count(), map(is_not, first, second)):
        one, other = first[index], second[index]
        if type(one) not in FLAT or not is_same(one, other):
            return index
    return min(len(first), len(second))
