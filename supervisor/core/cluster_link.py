"""All that the core asks of a cluster. This class answers for a node that is in none."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ...protocols import frames
from ...protocols.envelope import Envelope, Failure
from ...protocols.records import Down
from ..journal.schema import RetryState
from .mail.mailbox import Mailbox
from .mail.remote_mailbox import RemoteMailbox


class ClusterLink:
    name: str | None = None
    trouble: str | None = None

    # Names

    def locate(self, name: str) -> str:
        """Where a child is: here, or on another node."""
        return name

    def resolve(self, name: str) -> str:
        """Where mail for this name goes, which may be a pool that spans nodes."""
        return name

    def is_elsewhere(self, name: str) -> bool:
        """Whether the name leads off this node, and nothing here has it."""
        return False

    def readdress(self, mail: list[Envelope]) -> None:
        """Resolve each recipient, in place."""

    def mailbox_for(self, name: str) -> RemoteMailbox | None:
        return None

    def audience(self, topic: str, subscribers_here: Callable[[str], list[str]]) -> list[str]:
        """The names of the mailboxes that a publication fills."""
        return subscribers_here(topic)

    def why_no_node(self, node: str) -> str | None:
        return None

    # Each tick

    @property
    def has_news(self) -> bool:
        return False

    def take_news(self) -> None:
        """Act on what the bridge has said."""

    def dispatch(self) -> None:
        """Last in a tick: hand the bridge what is to be sent."""

    # Messages

    def hold_for_claims(self, box: Mailbox, done: list[Envelope], results: frames.Results) -> set[str]:
        """Take out of `results` the output of each job from a pool, and return the ids of those jobs."""
        return set()

    @property
    def unclaimed(self) -> Iterable[Envelope]:
        """The jobs that have run, and wait to hear whether that counts."""
        return ()

    @property
    def awaits_claims(self) -> bool:
        return False

    def recall(self, box: RemoteMailbox, envelope: Envelope) -> None:
        """Ask whoever may have a cancelled message to stop it."""

    def tell_down(self, down: Down) -> None:
        """For the watchers on other nodes."""

    # After a restart

    def restore_finished(self, envelope: Envelope, stored: bytes) -> None:
        """Of a job that has run, and waits for its claim."""

    def restore_borrowed(self, envelope: Envelope) -> None:
        """Of another node's job, which the work queue will lend again."""

    def restore_sent(self, box: RemoteMailbox, envelope: Envelope, progress: RetryState) -> None:
        """Of our own message for another node."""

    # For operators

    def statuses(self) -> list[dict[str, Any]]:
        """The fields of each `NodeStatus`."""
        return []

    def remote_status(self, name: str) -> dict[str, Any] | None:
        """The fields of a `Status`, if the name is elsewhere."""
        return None

    def forget(self, node: str) -> Failure | None:
        return Failure("not_found", "This node is in no cluster.")
