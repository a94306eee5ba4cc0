"""Every mailbox of the node, by name, and which of them need a look in this tick."""

from __future__ import annotations

from collections.abc import Iterable

from ....protocols import topics
from ....protocols.addresses import child_of, node_of
from ....protocols.envelope import Envelope, LeftOnDisk, payload_bytes
from ....protocols.errors import suggest
from ...journal.blobs import LARGE_BYTES
from ...journal.spill import BYTES_IN_MEMORY, can_leave_payload
from ..cluster_link import ClusterLink
from .keyed_mailbox import KeyedMailbox
from .mailbox import Mailbox
from .remote_mailbox import RemoteMailbox

_FAILED_STARTS_KEPT = 100
_WORTH_UNLOADING = 256


class Mailboxes:
    def __init__(self) -> None:
        self.cluster = ClusterLink()
        """A cluster's member needs the rest of the core, so it takes this place once that is made."""
        self.remote: dict[str, RemoteMailbox] = {}
        self._local: dict[str, Mailbox] = {}
        self._subscribers: dict[str, Mailbox] = {}
        self._changed: dict[Mailbox, None] = {}
        self._held_back: dict[Mailbox, None] = {}
        self._to_unload: list[tuple[Mailbox, Envelope]] = []
        self._large: dict[str, Envelope] = {}
        self._failed_starts: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._local

    def __getitem__(self, name: str) -> Mailbox:
        return self._local[name]

    def get(self, name: str) -> Mailbox | None:
        return self._local.get(name)

    @property
    def names(self) -> Iterable[str]:
        return self._local.keys()

    @property
    def local(self) -> Iterable[Mailbox]:
        return self._local.values()

    def add(self, box: Mailbox) -> None:
        self._local[box.name] = box

    def remove(self, box: Mailbox) -> None:
        del self._local[box.name]

    def box_for(self, name: str) -> Mailbox | None:
        """A key's or a remote child's mailbox is made when asked for, and goes again if it stays empty."""
        box = self._local.get(name)
        if box is None and isinstance(keyed_box := self._local.get(child_of(name)), KeyedMailbox):
            box = self._local[name] = keyed_box.add(name)
            self._changed[box] = None
        elif box is None and node_of(name) is not None:
            return self.cluster.mailbox_for(child_of(name))
        return box

    def home_of(self, envelope: Envelope) -> Mailbox | None:
        """The mailbox that a pending message belongs to."""
        return self._local.get(envelope.recipient) or self.remote.get(child_of(envelope.recipient))

    def takes_mail(self, name: str) -> bool:
        return not isinstance(self.box_for(name), KeyedMailbox | None)

    def note_failed_start(self, name: str, why: str) -> None:
        """Its spawner may be about to call it, and would otherwise hear only that it is unknown."""
        self._failed_starts = dict([*self._failed_starts.items()][-_FAILED_STARTS_KEPT:]) | {name: why}

    def why_unknown(self, name: str) -> str:
        if name in self._failed_starts:
            return self._failed_starts[name]
        if node_of(name) is not None:
            return f"{name!r} is on another node, and this one is in no cluster. Give it cluster settings."
        if name in self._local:
            return f"{name!r} is keyed, so it needs a key: ref({name!r}, key), or '{name}/KEY'."
        if child_of(name) in self._local:
            return f"{child_of(name)!r} takes no key. Leave the key out, or give the child keyed = True."
        children = (box.name for box in self._local.values() if box is box.child)
        return f"no actor is named {child_of(name)!r}. {suggest(child_of(name), children)}"

    # Topics

    def subscribe(self, child: Mailbox) -> None:
        if child.spec.subscribe:
            self._subscribers[child.name] = child

    def unsubscribe(self, child: Mailbox) -> None:
        self._subscribers.pop(child.name, None)

    def subscribers_here(self, topic: str) -> list[str]:
        return [
            name for name, box in self._subscribers.items() if topics.matches_any(box.spec.subscribe, topic)
        ]

    def audience(self, topic: str) -> list[Mailbox]:
        """The mailboxes that a publication fills."""
        names = dict.fromkeys(self.cluster.audience(topic, self.subscribers_here))
        return [box for name in names if (box := self.box_for(name))]

    # What needs a look

    def mark_changed(self, box: Mailbox) -> None:
        """It may have mail to deliver, or room to tell of."""
        self._changed[box] = None

    @property
    def has_changed(self) -> bool:
        return bool(self._changed)

    def pop_changed(self) -> Mailbox:
        box, _ = self._changed.popitem()
        self._held_back.pop(box, None)
        return box

    def hold_back(self, producer: Mailbox) -> None:
        """It waits for room in a mailbox that its output went to."""
        self._held_back[producer] = None

    def is_held_back(self, box: Mailbox) -> bool:
        return box in self._held_back

    def note_new_wait(self) -> None:
        """A new wait anywhere may close a ring, and so free those that are held back."""
        self._changed.update(self._held_back)
        self._held_back.clear()

    # Payloads that need not stay in memory

    def note_arrival(self, box: Mailbox, mail: list[Envelope]) -> None:
        if payload_bytes(mail) < LARGE_BYTES or isinstance(box, RemoteMailbox):
            return
        _, in_lanes, _, for_later = box.child.used
        if in_lanes + for_later > BYTES_IN_MEMORY:
            self._large.update((envelope.id, envelope) for envelope in filter(can_leave_payload, mail))

    def note_delivery(self, mail: list[Envelope]) -> None:
        for envelope in mail if self._large else ():
            self._large.pop(envelope.id, None)

    def keep_for_later(self, box: Mailbox, envelope: Envelope) -> None:
        """A handler may park or delay any amount. Past `mailbox_mb`, only the journal has the payloads."""
        box.count_as_later(envelope)
        if len(envelope.payload) >= _WORTH_UNLOADING and not isinstance(box, RemoteMailbox):
            self._to_unload.append((box, envelope))

    def unload(self) -> None:
        """After a commit."""
        while self._large:
            _, large = self._large.popitem()
            large.payload = LeftOnDisk(len(large.payload))
        waiting, self._to_unload = self._to_unload, []
        for box, envelope in waiting:
            is_later = box.aside.get(envelope.id) is envelope and envelope.id in box.later
            if is_later and envelope.serial and box.room_for_later[1] < 0:
                box.unload(envelope)

    def release(self, box: Mailbox, envelope: Envelope) -> None:
        """Move a message that was set aside to the tail of its lane."""
        box.withdraw(envelope)
        box.put(envelope)
        self._changed[box] = None
