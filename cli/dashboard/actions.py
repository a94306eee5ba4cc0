"""What the page's buttons do. Each takes the request's JSON, and returns a sentence for the operator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bulkheads import BulkheadsError, ChildError, Node, UnknownMessage

from ...protocols.addresses import child_of, key_of
from ...protocols.errors import suggest
from ..approvals import os_user
from ..display import count
from ..jsonio import parse_json
from .journal import LETTER_FILTERS
from .queries import filters

Body = dict[str, Any]


@dataclass(frozen=True)
class Action:
    run: Callable[[Node, Body], str]
    keys: tuple[str, ...]

    def check_keys(self, body: Body) -> None:
        for key in body:
            if key not in self.keys:
                raise ValueError(f"The request takes no {key!r:.80}. {suggest(key, self.keys)}")


def _restart(node: Node, body: Body) -> str:
    node.restart(name := _text(body, "name"))
    return f"Restarted {name}."


def _pause(node: Node, body: Body) -> str:
    node.pause(name := _text(body, "name"))
    return f"Paused {name}."


def _resume(node: Node, body: Body) -> str:
    node.resume(name := _text(body, "name"))
    return f"Resumed {name}."


def _cancel(node: Node, body: Body) -> str:
    return "Cancelled the message." if node.cancel(_text(body, "id")) else "That message had already ended."


def _retry(node: Node, body: Body) -> str:
    """The payload is JSON text, since a browser would round its numbers."""
    mended = {"payload": parse_json(_text(body, "payload"))} if "payload" in body else {}
    node.retry_dead_letter(_text(body, "id"), **mended)
    return "Queued the message again."


def _retry_matching(node: Node, body: Body) -> str:
    """Up to the position `through`, so only those that the page has counted."""
    if type(through := body.get("through")) is not int or not 0 <= through < 2**62:
        raise ValueError('The request needs "through", as a whole number.')
    given = filters({key: _text(body, key) for key in LETTER_FILTERS if key in body}, *LETTER_FILTERS)
    ids = node.history._dead_ids(through, **given)
    gone, refusals = 0, []
    for id in ids:
        try:
            node.retry_dead_letter(id)
        except UnknownMessage:
            gone += 1
        except ChildError as error:  # one refusal must not hold up the rest
            refusals.append(str(error))
    note = f" {gone} had already left the queue." if gone else ""
    text = f"Queued {count(len(ids) - gone - len(refusals), 'message')} again.{note}"
    if refusals:
        raise BulkheadsError(f"{text} {len(refusals)} could not be retried. {refusals[0]}")
    return text


def _erase(node: Node, body: Body) -> str:
    if (key := key_of(address := _text(body, "address"))) is None:
        raise ValueError(f"{address!r:.80} has no key.")
    return "Erased." if node.erase(child_of(address), key) else "Nothing was stored of that key."


def _approve(node: Node, body: Body) -> str:
    node.approve(_text(body, "id"), _text({"note": ""} | body, "note"), by=os_user())
    return "Approved."


def _reject(node: Node, body: Body) -> str:
    node.reject(_text(body, "id"), _text({"note": ""} | body, "note"), by=os_user())
    return "Rejected."


def _text(body: Body, key: str) -> str:
    if not isinstance(value := body.get(key), str):
        raise ValueError(f'The request needs "{key}", as text.')
    return value


ACTIONS = {
    "restart": Action(_restart, ("name",)),
    "pause": Action(_pause, ("name",)),
    "resume": Action(_resume, ("name",)),
    "cancel": Action(_cancel, ("id",)),
    "retry": Action(_retry, ("id", "payload")),
    "retry-matching": Action(_retry_matching, ("through", *LETTER_FILTERS)),
    "erase": Action(_erase, ("address",)),
    "approve": Action(_approve, ("id", "note")),
    "reject": Action(_reject, ("id", "note")),
}
