"""`nodes`."""

from __future__ import annotations

import time
from pathlib import Path

import click

from bulkheads import NodeStatus

from .common import attach, json_option, print_json, state_dir_option
from .display import age, remark, say, table


@click.command()
@click.option("--forget", metavar="NAME", help="Drop a node that will not return, and dead-letter its mail.")
@state_dir_option
@json_option
def command(forget: str | None, state_dir: Path, as_json: bool) -> None:
    """List the nodes of this one's cluster, and when each was last seen."""
    with attach(state_dir) as node:
        if forget is not None:
            node.forget_node(forget)
        nodes, trouble = node.nodes(), node.stats().cluster_error
    if as_json:
        print_json(nodes)
    elif nodes:
        table(["NODE", "STATE", "LAST SEEN", "WAITING", "POOLS", "EXPOSES"], map(_row, nodes))
    else:
        say("This node is in no cluster. Add a [cluster] table to its TOML file.")
    if trouble:
        remark(f"This node is cut off, so the list may be out of date. {trouble}")


def _row(node: NodeStatus) -> list[object]:
    seen = "never" if node.last_seen_at is None else f"{age(max(0, time.time() - node.last_seen_at))} ago"
    lists = (", ".join(names) or "-" for names in (node.pools, node.expose))
    return [node.name + " (this one)" * node.here, node.state, seen, f"{node.waiting:,}", *lists]
