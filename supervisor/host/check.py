"""`check`: what can be found wrong with a tree without starting it."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...protocols import addresses
from ...protocols.cluster import Cluster
from ...protocols.errors import InvalidSpec, suggest
from ...protocols.specs import Child, Supervisor
from ...runtime.system.extras import install_command
from ...runtime.usercode import loading
from ...runtime.usercode.schema import check_arguments, check_class, check_schedules
from .configfile import read_config
from .host import log

StrPath = str | os.PathLike[str]


def check(tree: Supervisor | StrPath) -> Supervisor:
    """Import each actor into this process and check it against its spec, or raise `InvalidSpec`.

    A spec that names an actor which is not in the tree is logged as a warning, since it may be added later.
    """
    tree, doubts = examine(tree)
    for doubt in doubts:
        log.warning("%s", doubt)
    return tree


def examine(tree: Supervisor | StrPath) -> tuple[Supervisor, list[str]]:
    """`check`, but it returns its warnings about names."""
    doubts: list[str] = []
    elsewhere: Collection[str] = ()
    folder = []
    if not isinstance(tree, Supervisor):
        folder, (tree, settings) = [str(Path(tree).absolute().parent)], read_config(tree)
        check_cluster(tree, settings.cluster)
        if cluster := settings.cluster:
            elsewhere = [*cluster.pools, *(addresses.on_node(address, None) for address in cluster.remote)]
    specs = {spec.name: spec for spec in tree.walk()}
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
            for place, name in _named_actors(child, cls):
                if fault := _fault_in_name(name, specs, elsewhere):
                    doubts.append(f"child {child.name!r}: {place} names {name!r}, {fault}")
    finally:
        for entry in folder:
            sys.path.remove(entry)
    return tree, doubts


def _named_actors(child: Child, cls: Any) -> Iterator[tuple[str, str]]:
    """Each place where a spec names an actor, and that name. A class knows those in its own `args`."""
    if child.sandbox:
        yield from (("sandbox.recipients", name) for name in child.sandbox.recipients or ())
    if named := getattr(cls, "__named_actors__", None):
        try:
            yield from named(child.args)
        except InvalidSpec as error:
            # A user's own `__init__` may take them in another form.
            if getattr(cls.__init__, "__module__", "bulkheads.").startswith("bulkheads."):
                raise InvalidSpec(f"child {child.name!r}: {error}") from None


def _fault_in_name(
    name: str, specs: Mapping[str, Child | Supervisor], elsewhere: Collection[str]
) -> str | None:
    listed = addresses.child_of(name)
    if addresses.node_of(name) is not None or listed in elsewhere:
        return None  # only the other nodes know
    if (spec := specs.get(listed)) is None:
        actors = [other.name for other in specs.values() if isinstance(other, Child)]
        return f"which is not in the tree, so it must be added at run time. {suggest(listed, actors)}"
    if not isinstance(spec, Child):
        return "which is a supervisor and takes no messages. Name one of its actors."
    if listed != name and not spec.keyed:
        return f"but {listed!r} is not keyed. Leave the key out, or set keyed = true."
    return None


def actors_of(tree: Supervisor) -> list[Child]:
    return [spec for spec in tree.walk() if isinstance(spec, Child)]


def check_actor(child: Child, cls: Any) -> None:
    check_class(child, cls)
    check_arguments(child, cls)
    check_schedules(child, cls, is_encoded=False)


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
        raise InvalidSpec(f"cluster: this needs the nats extra. Install it: {install_command('nats')}")
