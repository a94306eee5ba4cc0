"""Who watches whom, and the `Down` that each watcher is sent."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ....protocols import frames
from ....protocols.addresses import child_of, node_of, on_node
from ....protocols.records import Down
from ..mail.messages import MessageTable
from ..mail.remote_mailbox import RemoteMailbox


class Watches:
    def __init__(self, messages: MessageTable) -> None:
        self._messages = messages
        self._mailboxes = messages.mailboxes
        self._journal = messages.journal
        self._watchers: dict[str, dict[str, str]] = {}
        """For each name that is watched, its watchers and the kind that each is told with."""

    def watch(self, watcher: str, name: str, kind: str, *, restoring: bool = False) -> None:
        address = self._mailboxes.cluster.locate(name)
        box, watchers = self._mailboxes.box_for(address), self._watchers.get(name, {})
        if watchers.get(watcher, "") == kind:
            return
        if box:
            self._watchers[name] = {w: k for w, k in (watchers | {watcher: kind}).items() if k}
        self._journal.save_watch(name, watcher, kind if box else "")
        if not kind or restoring:
            return
        if isinstance(box, RemoteMailbox) and not box.is_reachable():
            self._notify({watcher: kind}, Down(name, "node_down"))
        elif box is None or (box.is_stopped and not self._messages.processes.under(box)):
            self._notify({watcher: kind}, Down(name, "stopped" if box else "unknown_actor"))

    def forget(self, is_gone: Callable[[str], bool]) -> None:
        """Drop the watches on the actors that are gone, and their own."""
        for watched, watchers in list(self._watchers.items()):
            for watcher in [watcher for watcher in watchers if is_gone(watched) or is_gone(watcher)]:
                del watchers[watcher]
                self._journal.save_watch(watched, watcher, "")
            if not watchers:
                del self._watchers[watched]

    def on_down(self, name: str, reason: str, error: str | None) -> None:
        watchers = self._watchers.get(name, {})
        if reason == "crashed":  # whoever watches a keyed child hears of each key's crash
            watchers = self._watchers.get(child_of(name), {}) | watchers
        self._notify(watchers, Down(name, reason, error))
        if (cluster := self._mailboxes.cluster).name:
            cluster.tell_down(Down(name, reason, error))
            self.on_remote_down(cluster.name, Down(name, reason, error))

    def on_remote_down(self, node: str, down: Down) -> None:
        """A child of that node is down, or the node itself if `down` has no name."""
        for name, watchers in list(self._watchers.items()):
            address = name if node_of(name) else self._mailboxes.cluster.locate(name)
            watched = on_node(address, None)
            is_crash_of_key = down.reason == "crashed" and watched == child_of(down.name)
            if node_of(address) == node and (down.name in ("", watched) or is_crash_of_key):
                key = down.name.removeprefix(watched) if down.name else ""
                self._notify(watchers, Down(name + key, down.reason, down.error))

    def _notify(self, watchers: dict[str, str], down: Down) -> None:
        for watcher, kind in list(watchers.items()):
            if watcher != down.name:
                self._messages.post(
                    [self._messages.compose(watcher, kind, frames.pack(dataclasses.asdict(down)))],
                    resolved=True,
                )
