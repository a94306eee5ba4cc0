"""`check`: what can be found wrong with a tree without starting it."""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from ..protocols.cluster import Cluster
from ..protocols.errors import InvalidSpec, suggest
from ..protocols.specs import Child, Supervisor
from ..runtime import loading
from ..runtime.schema import check_arguments, check_class
from .configfile import read_config
from .host import log

StrPath = str | os.PathLike[str]


def check(tree: Supervisor | StrPath) -> Supervisor:
    """Import each actor into this process and check it against its spec, or raise `InvalidSpec`."""
    folder = []
    if not isinstance(tree, Supervisor):
        folder, (tree, settings) = [str(Path(tree).absolute().parent)], read_config(tree)
        check_cluster(tree, settings.cluster)
    sys.path[:0] = folder
    try:
        for child in actors_of(tree):
            try:
                cls = loading.resolve(child.actor) if isinstance(child.actor, str) else child.actor
            except Exception as error:
                cause = str(error) if isinstance(error, ImportError) else f"{type(error).__name__}: {error}"
                raise InvalidSpec(
                    f"child {child.name!r}: actor = {child.actor!r} cannot be loaded. {cause}"
                ) from None
            check_actor(child, cls)
    finally:
        for entry in folder:
            sys.path.remove(entry)
    return tree


def actors_of(tree: Supervisor) -> list[Child]:
    return [spec for spec in tree.walk() if isinstance(spec, Child)]


def check_actor(child: Child, cls: Any) -> None:
    check_class(child, cls)
    check_arguments(child, cls)


def check_cluster(tree: Supervisor, cluster: Cluster | None) -> None:
    if cluster is None:
        return
    children = {child.name: child for child in actors_of(tree)}
    for name in cluster.pools:
        if name in children and children[name].keyed:
            raise InvalidSpec(f"cluster: {name!r} is keyed, so it cannot be in pools. Each key has one home.")
    for name in cluster.expose:
        if name not in children:  # no error, since it may be added later
            log.warning("The cluster exposes %r, which is not in the tree. %s", name, suggest(name, children))
    if importlib.util.find_spec("nats") is None:
        raise InvalidSpec("cluster: this needs the nats extra. Install it: pip install 'bulkheads[nats]'")
