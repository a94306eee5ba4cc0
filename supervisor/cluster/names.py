"""Where a name leads: to a child here, to one on another node, or to a pool that spans nodes."""

from __future__ import annotations

from ...protocols.addresses import ANY_NODE, AT, child_of, node_of, on_node
from ...protocols.cluster import Cluster
from ...protocols.envelope import Envelope
from ..core.mail.messages import MessageTable
from ..tree import Tree


class Names:
    def __init__(self, messages: MessageTable, tree: Tree, cluster: Cluster) -> None:
        self._messages = messages
        self._tree = tree
        self._cluster = cluster
        self._homes = {on_node(address, None): address.partition(AT)[2] for address in cluster.remote}

    def locate(self, name: str) -> str:
        """Where a child is: here, or on the node that its address or `remote` gives."""
        child = child_of(name)
        if child in self._homes and child not in self._messages.boxes:
            name = on_node(name, self._homes[child])
        return on_node(name, None) if node_of(name) == self._cluster.node else name

    def resolve(self, name: str) -> str:
        """Where mail for this name goes."""
        box = self._messages.boxes.get(name)
        is_pooled = name in self._cluster.pools and not (box and box.spec.keyed)
        return on_node(name, ANY_NODE) if is_pooled else self.locate(name)

    def is_elsewhere(self, name: str) -> bool:
        """Whether the name leads off this node, and nothing here has it."""
        return not self._tree.view(name) and node_of(self.resolve(name)) is not None

    def readdress(self, mail: list[Envelope]) -> None:
        name = address = None
        for envelope in mail:
            if envelope.recipient != name:  # mail comes in runs
                name, address = envelope.recipient, self.resolve(envelope.recipient)
            if address and not (envelope.headers and envelope.headers.published):
                envelope.recipient = address
