"""Make a skipped step's edits again, in place, since the handler may hold parts of the state.

Where no other message has changed a field, each edit in it is made. Where one has, additions are still made,
and an edit that would overwrite the other's change is a conflict.
"""

from __future__ import annotations

import copy
import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from ....protocols import instances
from ....protocols.paths import fields_of, is_equal, is_model
from .format import (
    ABSENT,
    Edit,
    Edits,
    Place,
    is_container,
    is_same,
    keys_by_id,
    mark_of,
    part_of,
    parts_of,
    put,
    refill,
    remove,
    text_mark_of,
)

Checksums = Callable[[bytes], tuple[int, int]]
"""Of a field as it is stored and as it was loaded, by its encoded name."""


class StateConflict(Exception):
    """Its text says what the step changed, and what has happened to that since."""


class _NotThere(Exception):
    pass


class EditReplay:
    """For one attempt."""

    def __init__(
        self, root: dict[str, Any], decode: Callable[[bytes], Any], version: int, checksums: Checksums
    ) -> None:
        self._root = root
        self._decode = decode
        self._version = version
        self._checksums = checksums
        self._made: set[bytes] = set()
        # These four are of the edits that are being made.
        self._taken_out: list[Any] = []
        self._put_in: list[tuple[Any, Any]] = []
        self._indexes: dict[tuple[int, int], int] = {}
        self._edited: dict[tuple[int, int], int] = {}
        self.waiting: list[Edit] = []
        """They lead into what a step that ran beside theirs put there, and that has yet to be reached."""

    def apply(self, found: Edits, captures: list[Any], *, yields: bool = False) -> None:
        """Once, though an outer step stores the edits of those inside it too.

        If it `yields`, an edit that would overwrite another message's is left out.
        """
        if found.id in self._made:
            return
        self._made.add(found.id)
        self._taken_out, self._put_in, self._indexes, self._edited = [], [], {}, {}
        waited, is_whole = len(self.waiting), True
        for edit in found.edits:
            then, now = found.found[field_of(edit)], self._checksums(field_of(edit))
            if found.version != self._version and then[1] != now[1]:
                raise StateConflict(f"{self.describe(edit)}, which has another schema version now")
            try:
                self._try(edit, found.version == self._version and then[0] != now[0])
            except StateConflict:
                if not yields:
                    raise
                is_whole = False
        sources = {"taken_out": self._taken_out, "state": self._root, "captures": captures}
        for origin in found.origins if is_whole and len(self.waiting) == waited else ():
            if origin.source == "captures" and not captures:  # no handler runs, so none holds the value
                continue
            original = functools.reduce(part_of, self._decode(origin.keys), sources[origin.source])
            holder, value = self._put_in[origin.put_in]
            # What is still in the state may have been changed by another message, or be another object.
            if origin.source != "state" or is_same(original, value):
                _keep_identity(holder, value, original)
        self.catch_up()

    def catch_up(self) -> None:
        waiting, self.waiting = self.waiting, []
        for edit in waiting:
            self._indexes, self._edited = {}, {}
            self._try(edit, False)

    def describe(self, edit: Edit) -> str:
        keys = (self._decode(place.key) for place in edit.path[1:])
        return "state" + "".join(f".{k}" if str(k).isidentifier() else f"[{k!r:.60}]" for k in keys)

    def _try(self, edit: Edit, is_shared: bool) -> None:
        try:
            is_inside = edit.action in ("splice", "members", "reorder")
            holder = self._root
            for place in edit.path if is_inside else edit.path[:-1]:
                holder = part_of(holder, self._key_in(holder, place, is_shared))
            if not is_container(holder) or (isinstance(holder, set) and not is_inside):
                raise _NotThere
            number, place_number = edit.container
            if self._edited.setdefault((number, id(holder)), place_number) != place_number:
                self._pass_over(edit)  # it is one object here too, and has had this edit by its other path
            elif is_inside:
                self._edit_inside(edit, holder, is_shared)
            else:
                self._edit_at(edit, holder, self._key_in(holder, edit.path[-1], is_shared), is_shared)
        except _NotThere:
            if is_shared:
                self._refuse_if(True, edit)
            self.waiting.append(edit)

    def _pass_over(self, edit: Edit) -> None:
        self._taken_out += [ABSENT] * (1 if edit.action == "renew" else len(edit.marks))
        self._put_in += [(None, None)] * (len(edit.values) if edit.action in ("set", "splice") else 0)

    def _key_in(self, holder: Any, place: Place, is_shared: bool) -> Any:
        key = self._decode(place.key)
        if isinstance(holder, dict):
            is_gone = place.position is not None and key not in holder
            if is_gone and len(holder) == place.size and not is_shared:
                return list(holder)[place.position or 0]  # the handler makes this key anew in each attempt
        if not isinstance(holder, list | tuple | deque):
            return key
        if place.mark is None:
            if is_shared and len(holder) != place.size:
                raise _NotThere
            return key
        # Found once, since the first edit of an item may change the text that it is known by.
        if (known := (id(holder), key)) not in self._indexes:
            self._indexes[known] = _index_of(holder, key, place, is_shared)
        return self._indexes[known]

    def _edit_at(self, edit: Edit, holder: Any, key: Any, is_shared: bool) -> None:
        now, values = part_of(holder, key), list(map(self._decode, edit.values))
        if now is ABSENT and (edit.action == "renew" or isinstance(holder, list | deque)):
            raise _NotThere
        match edit.action:
            case "renew":
                self._refuse_if(is_shared and edit.marks not in ([], [mark_of(now)]), edit)
                self._taken_out.append(now)
                put(holder, key, _shallow_copy(now))
            case "ensure":
                self._taken_out += [now] * len(edit.marks)
                if edit.marks or not isinstance(now, type(values[0])):
                    self._refuse_if(is_shared and now is not ABSENT, edit)
                    put(holder, key, values[0])
            case "given":
                if now is not ABSENT and is_model(holder):
                    given = holder.__pydantic_fields_set__
                    (given.add if values[0] else given.discard)(key)
            case "add":
                put(holder, key, _added(now, values))
            case _:
                # Two messages may set one flag. Two that count from 0 to 1 do not agree, though they seem to.
                is_agreed = (
                    is_equal(now, values[0]) and isinstance(now, str | bool | None)
                    if values
                    else now is ABSENT
                )
                self._refuse_if(is_shared and not is_agreed and edit.marks != [mark_of(now)], edit)
                self._taken_out += [now] * len(edit.marks)
                if not values:
                    remove(holder, key)
                else:
                    self._put_in.append((holder, values[0]))
                    put(holder, key, values[0])

    def _edit_inside(self, edit: Edit, container: Any, is_shared: bool) -> None:
        values = list(map(self._decode, edit.values))
        if edit.action == "members" and isinstance(container, set):
            container.difference_update(values[1])
            container.update(values[0])
        elif edit.action == "reorder" and isinstance(container, dict):
            for key in filter(container.__contains__, values[0]):
                container[key] = container.pop(key)
        elif edit.action != "splice" or not isinstance(container, list | deque):
            raise _NotThere
        elif edit.start is None:
            container.extend(values)
        else:
            items, count = container if isinstance(container, list) else list(container), len(edit.marks)
            start = _find(items, edit.marks, edit.start)
            if start is None and (is_shared or edit.start + count > len(items)):
                raise _NotThere
            start = edit.start if start is None else start
            self._taken_out += items[start : start + count]
            items[start : start + count] = values
            if items is not container:
                refill(container, items)
        if edit.action == "splice":
            self._put_in += [(container, value) for value in values]

    def _refuse_if(self, is_conflict: bool, edit: Edit) -> None:
        if is_conflict:
            raise StateConflict(f"{self.describe(edit)}, which another message has changed since") from None


def _keep_identity(holder: Any, value: Any, original: Any) -> None:
    if (
        type(original) is type(value)
        and (key := keys_by_id(parts_of(holder)).get(id(value), ABSENT)) is not ABSENT
    ):
        if not is_same(original, value):
            refill(original, value)
        put(holder, key, original)


def field_of(edit: Edit) -> bytes:
    """The encoded name of the state's field that it is in, or nothing for the state as a whole."""
    return edit.path[1].key if len(edit.path) > 1 else b""


def _index_of(items: Any, index: int, place: Place, is_shared: bool) -> int:
    def is_it(item: Any) -> bool:
        return is_container(item) and text_mark_of(parts_of(item)) == place.mark

    has_no_text = place.mark == text_mark_of(None)
    if len(items) == place.size and (is_it(items[index]) or (has_no_text and not is_shared)):
        return index
    found = [number for number, item in enumerate(items) if is_it(item)]
    if len(found) != 1 and is_shared:
        raise _NotThere
    return found[0] if len(found) == 1 else index


def _added(now: Any, values: list[Any]) -> Any:
    try:
        if len(values) == 1:
            return now + values[0]
        before, after = values
        # The second form keeps a float exact where nothing else has changed it.
        return after if now is ABSENT or is_equal(now, before) else now + (after - before)
    except TypeError:
        raise _NotThere from None


def _find(items: list[Any], marks: list[int], start: int) -> int | None:
    """Where the items with these marks are: where they were, or else at the first place that has them."""
    if list(map(mark_of, items[start : start + len(marks)])) == marks:
        return min(start, len(items))
    have = list(map(mark_of, items))
    return next(
        (n for n, mark in enumerate(have) if mark == marks[0] and have[n : n + len(marks)] == marks), None
    )


def _shallow_copy(value: Any) -> Any:
    if (fields := fields_of(value)) is None:
        return copy.copy(value)
    return instances.build_record(
        type(value), fields, instances.unset_of(value, fields), instances.private_of(value, fields)
    )
