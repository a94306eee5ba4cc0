"""Posts from handles: each is taken once and in order, stored, and confirmed with the room that is left."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...protocols import frames
from ...protocols.envelope import Envelope, Failure
from . import callers, publishing, results
from .mailbox import Mailbox
from .office import Office

_MAX_EARLY_POSTS = 10_000
_OPEN_ROOM = (100_000, 256 * 2**20)
_FORGOTTEN = Failure("interrupted", "the journal no longer has its outcome")


@dataclass(slots=True)
class Sender:
    taken: int
    """The last post that is stored."""
    staged: int
    early: dict[int, frames.Post] = field(default_factory=dict)
    """Posts that overtook an earlier one, which came on another socket."""


class Intake:
    def __init__(self, office: Office) -> None:
        self._office = office
        self._turn = office.turn
        self.senders: dict[str, Sender] = {}
        self._mail: list[Envelope] = []
        self._posting: dict[str, Sender] = {}
        self._confirm: dict[str, set[str]] = {}
        """The handles that are owed a confirmation, each with the names whose room it must hear."""

    def _sender(self, origin: str) -> Sender:
        if (sender := self.senders.get(origin)) is None:
            mark = self._office.journal.mark(origin)
            sender = self.senders[origin] = Sender(mark, mark)
        return sender

    def greet(self, origin: str, settled: int) -> None:
        sender = self._sender(origin)
        sender.taken, sender.staged = max(sender.taken, settled), max(sender.staged, settled)
        sender.early = {number: post for number, post in sender.early.items() if number > sender.staged}
        if post := sender.early.pop(sender.staged + 1, None):
            self.stage(origin, post)

    def forget(self, origin: str) -> None:
        if self.senders.pop(origin, None):
            for box in (*self._office.boxes.values(), *self._office.outposts.values()):
                if box.credited or box.starved:
                    box.credited = {credit for credit in box.credited if credit[0] != origin}
                    box.starved = {credit for credit in box.starved if credit[0] != origin}

    def stage(self, origin: str, first: frames.Post) -> None:
        sender = self._sender(origin)
        if first.number > sender.staged + 1:
            if len(sender.early) < _MAX_EARLY_POSTS:
                sender.early[first.number] = first
            return
        post: frames.Post | None = first
        while post:
            if post.number > sender.staged:
                sender.staged = post.number
                self._mail += post.mail
                self._posting[origin] = sender
            if post.confirm:
                names = self._confirm.setdefault(origin, set())
                names.update(post.wants, [frames.room_name(e) if e.terms else e.recipient for e in post.mail])
            post = sender.early.pop(sender.staged + 1, None) if sender.early else None

    def store(self) -> None:
        """Commit the staged posts and route their mail, or refuse them all."""
        if not self._posting:
            return
        office, posting, repeats = self._office, self._posting, list[Envelope]()
        mail, stored = office.screen(self._mail, repeats)
        self._mail, self._posting = [], {}
        marks = {origin: sender.staged for origin, sender in posting.items()}
        if not office.journal.accept(stored, marks, self._turn.wall):
            for origin, sender in posting.items():
                sender.staged, sender.early = sender.taken, {}
                self._confirm.pop(origin, None)
                self._turn.frames.append((origin, frames.Refused(sender.taken, office.journal.error or "")))
            return
        for sender in posting.values():
            sender.taken = sender.staged
        office.route(mail)
        for repeat in repeats:
            results.join(office, repeat)
            if repeat.reply_to:
                callers.join_call(office, repeat, _FORGOTTEN)

    def review_room(self, box: Mailbox) -> None:
        """Tell the handles that wait for room of any, and those that count on room that there is none."""
        misled = box.credited if box.full else box.starved
        for origin, name in misled:
            self._confirm.setdefault(origin, set()).add(name)
        misled.clear()

    def correct_room(self, box: Mailbox) -> None:
        """Handles may hold credit from before this mailbox had its name."""
        if any(new < old for new, old in zip(box.room, _OPEN_ROOM, strict=True)):
            for origin in self.senders:
                self._confirm.setdefault(origin, set()).add(box.name)

    def confirm(self) -> None:
        for origin, names in self._confirm.items():
            if sender := self.senders.get(origin):
                room = {name: self._room(origin, name) for name in names}
                self._turn.frames.append((origin, frames.Stored(sender.taken, room)))
        self._confirm.clear()

    def _room(self, origin: str, name: str) -> tuple[int, int]:
        office = self._office
        if name.startswith(frames.TOPIC_ROOM):
            boxes = publishing.audience(office, name.removeprefix(frames.TOPIC_ROOM))
        elif office.exchange and (box := office.box_for(office.exchange.names.resolve(name))):
            boxes = [box]
        else:
            boxes = [office.boxes[name]] if name in office.boxes else []
        rooms = [box.room for box in boxes] or [_OPEN_ROOM]
        for box, room in zip(boxes, rooms, strict=False):
            (box.credited if min(room) > 0 else box.starved).add((origin, name))
        return min(room[0] for room in rooms), min(room[1] for room in rooms)
