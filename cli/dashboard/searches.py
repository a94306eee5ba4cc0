"""Searches that go on from one request to the next, so that the page can show how far each has got."""

import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from bulkheads import History, Match

from ..times import moment
from .excerpts import line
from .queries import Json, Query, filters, number

_PAGE = 50
_MAX_PAGES = 200
_SLICE_S = 0.4
_MAX_SEARCHES = 8


@dataclass
class _Search:
    rest: Iterator[Match | float]
    found: list[Match] = field(default_factory=list)
    share: float = 0.0
    has_ended: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


class Searches:
    def __init__(self, history: History) -> None:
        self._history, self._lock = history, threading.Lock()
        self._searches: dict[object, _Search] = {}

    def read(self, query: Query) -> Json:
        """The page gives a new `run` to search afresh."""
        search, page = self._search_for(query), min(number(query, "page") or 1, _MAX_PAGES)
        with search.lock:
            until = time.monotonic() + _SLICE_S
            while not search.has_ended and len(search.found) <= page * _PAGE and time.monotonic() < until:
                if isinstance(each := next(search.rest, None), Match):
                    search.found.append(each)
                else:
                    search.share, search.has_ended = each or search.share, each is None
            has_more = len(search.found) > page * _PAGE
            return {
                "matches": list(map(_match, search.found[(page - 1) * _PAGE : page * _PAGE])),
                "page": page,
                "more": has_more and page < _MAX_PAGES,
                "total": len(search.found) if search.has_ended else None,
                "searched": None if search.has_ended or has_more else search.share,
            }

    def forget(self) -> None:
        with self._lock:
            self._searches.clear()

    def _search_for(self, query: Query) -> _Search:
        given = filters(query, "word", "actor", "kind", "state", "since", "until")
        key = (query.get("run"), *given.values())
        with self._lock:
            if (search := self._searches.pop(key, None)) is None:
                given |= {name: given[name] and moment(given[name]) for name in ("since", "until")}
                search = _Search(self._history._search(given.pop("word") or "", **given))
            self._searches[key] = search  # now the last to be dropped
            if len(self._searches) > _MAX_SEARCHES:
                del self._searches[next(iter(self._searches))]
            return search


def _match(found: Match) -> Json:
    return vars(found) | {key: line(getattr(found, key)) for key in ("recipient", "kind", "line")}
