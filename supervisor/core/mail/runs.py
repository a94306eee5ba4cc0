"""The runs that are pending. One stays closed until somebody needs one of its messages."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ....protocols.envelope import Envelope
from ....protocols.runs import Run


@dataclass(eq=False, slots=True)
class PendingRun:
    """Opening it moves nothing, so that may happen anywhere. Its holder puts `mail` in its place later."""

    run: Run
    table: PendingRuns
    done: int = 0
    """How many of its messages have ended."""
    mail: list[Envelope] | None = None

    @property
    def left(self) -> int:
        return self.run.count - self.done

    def open(self) -> list[Envelope]:
        if self.mail is None:
            self.table.remove(self)
            self.mail = self.table.add_mail(self.run.open()[self.done :])
        return self.mail

    def end(self, count: int) -> None:
        """The next so many, while it is closed."""
        self.done += count
        if not self.left:
            self.table.remove(self)


class PendingRuns:
    def __init__(self, add_mail: Callable[[list[Envelope]], list[Envelope]]) -> None:
        self.add_mail = add_mail
        self._closed: dict[str, list[PendingRun]] = {}
        """By their stems."""

    def add(self, run: Run) -> PendingRun:
        self._closed.setdefault(run.stem, []).append(added := PendingRun(run, self))
        return added

    def remove(self, pending: PendingRun) -> None:
        (alike := self._closed[pending.run.stem]).remove(pending)
        if not alike:
            del self._closed[pending.run.stem]

    def open_for(self, message_id: str) -> bool:
        """False if no closed run has that message."""
        for pending in self._closed.get(message_id[:-2], ()):
            if (place := pending.run.place_of(message_id)) is not None and place >= pending.done:
                return bool(pending.open())
        return False

    def open_all(self) -> None:
        for pending in [pending for alike in self._closed.values() for pending in alike]:
            pending.open()
