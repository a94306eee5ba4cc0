"""`start` and `connect`, and what can be done with a tree or a state directory while no node runs."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TypedDict, Unpack

from ...protocols import addresses
from ...protocols.cluster import Cluster
from ...protocols.errors import ChildError, InvalidSpec, NodeDown, StartFailed, StorageFull
from ...protocols.spec_codec import encode_spec
from ...protocols.specs import Settings, Supervisor
from ...runtime.actor import Actor
from ...runtime.client.client import Client
from ...runtime.client.connection import NodeLocator
from ...runtime.client.waiting import in_own_thread
from ...runtime.system import statedir
from ...runtime.usercode import loading
from ..journal import schema
from ..journal.writer import Journal
from .check import StrPath, actors_of, check_actor, check_cluster
from .configfile import read_config
from .host import Host
from .node import Node
from .releases import as_typed, first_release


class SettingsOptions(TypedDict, total=False):
    fsync: bool | None
    retention_s: float
    retention_mb: float
    idempotency_s: float
    dead_letter_alert: int
    max_supervisor_restarts: int
    cluster: Cluster | None


def _actor_modules(cls: type[Actor] = Actor) -> Iterator[str]:
    """Of every actor class that is loaded, since any may be added to the tree later."""
    for subclass in cls.__subclasses__():
        yield subclass.__module__
        yield from _actor_modules(subclass)


def start(
    tree: Supervisor | StrPath, *, state_dir: StrPath | None = None, **settings: Unpack[SettingsOptions]
) -> Node:
    """Start a node, and return once its tree is up. Raises `StartFailed`, and leaves nothing running.

    `tree` is a `Supervisor` or the path of a TOML file. Without `state_dir` the journal is temporary.
    """
    if loading.is_importing():
        raise StartFailed(
            "start() was called while an actor's module was being imported. Actors import the main script, "
            'so put the code that starts the node under `if __name__ == "__main__":`.'
        )
    config, folder, defaults = None, [], Settings()
    if isinstance(tree, str | os.PathLike):
        config = os.fsencode(as_typed(tree))
        folder, (tree, defaults) = [os.path.dirname(config)], read_config(tree)
    if not isinstance(tree, Supervisor):
        raise InvalidSpec(
            f"start takes Supervisor(name, children) or the path of a TOML file, not {tree!r:.80}."
        )
    for child in actors_of(tree):
        if isinstance(child.actor, type):
            check_actor(child, child.actor)
    imports = loading.current_imports({*_actor_modules(), *(child._actor_path for child in actors_of(tree))})
    if folder:  # a module beside the file wins over one that the host happens to have loaded
        imports.path[:0] = folder
        imports.files = {name: file for name, file in imports.files.items() if not _is_in(folder[0], name)}
    directory = None if state_dir is None else Path(state_dir).absolute()
    chosen = dataclasses.replace(defaults, **settings)
    if chosen.fsync is None:
        chosen = dataclasses.replace(chosen, fsync=directory is not None)
    check_cluster(tree, chosen.cluster)
    try:
        release = first_release(imports, config)
    except FileNotFoundError:
        raise StartFailed("The working directory has been removed. Change to another.") from None
    host = Host(encode_spec(tree), chosen, release, directory, config)
    try:
        host.settled.wait()
        if not host.up:
            raise StartFailed(host.ending.why if host.ending else "The node did not start.")
    except BaseException:
        host.stop()
        if host.temporary:
            shutil.rmtree(host.state_dir, ignore_errors=True)
        raise
    client = Client(
        host.locate,
        locator=NodeLocator(host.state_dir),
        spool_in=host.state_dir,
        owns_directory=host.temporary,
    )
    with contextlib.suppress(NodeDown):  # a tree may end as soon as it is up, and its handle then says so
        client.connection.wait_until_connected(1)
    return Node(client, host.state_dir, host)


def _is_in(folder: bytes, module: str) -> bool:
    path = Path(os.fsdecode(folder), module.partition(".")[0])
    return module != "__main__" and (path.with_suffix(".py").is_file() or (path / "__init__.py").is_file())


def connect(state_dir: StrPath, *, wait_s: float = 10, patient: bool = False, offline: bool = False) -> Node:
    """Attach to the node that runs in `state_dir`, waiting up to `wait_s` for there to be one.

    The handle follows each later node in that directory. Between two, its sends are kept there for the next.
    Its calls raise `NodeDown` at once, or if it is `patient`, wait up to `wait_s` for the next.
    With `offline`, it is returned at once even if no node runs yet.
    """
    if isinstance(wait_s, bool) or not (isinstance(wait_s, int | float) and wait_s >= 0):
        raise ValueError(f"wait_s={wait_s!r:.80} must be a number of seconds, 0 or more.")
    directory = Path(state_dir).absolute()
    locator = NodeLocator(directory, wait_s, patient=patient)
    if offline and not directory.is_dir():
        raise NodeDown(f"There is no state directory {directory}. Check the path, or create it.")
    client = Client(locator.locate, locator=locator, spool_in=directory, rejoins=offline)
    if offline:
        with contextlib.suppress(NodeDown):
            client.connection.wait_until_connected(1)
        return Node(client, directory)
    try:
        if not client.connection.wait_until_connected(min(wait_s, 1e8) + 10):
            raise NodeDown(
                f"The node in {directory} does not answer. It may be paused, or have its socket in a "
                "folder that this process does not share, as when its state directory's path is very long."
            )
    except BaseException:
        client.close()
        raise
    client.connection.rejoins = True
    return Node(client, directory)


def reset_state(state_dir: StrPath, name: str) -> None:
    """Discard a child's stored state while no node runs: for when that state keeps the node from starting."""
    directory, name = Path(state_dir).absolute(), addresses.normal(name)
    schema.open_to_read(directory / schema.FILE_NAME).close()
    if (lock_fd := statedir.try_lock(directory)) is None:
        raise ChildError(
            f"A node is running in {directory}. Ask it, with restart(name, reset_state=True).", "running"
        )
    try:
        journal, _ = Journal.open(directory / schema.FILE_NAME, Settings())
        try:
            if journal.state(name) is None:
                raise ChildError(
                    f"No state is stored for {name!r} in {directory}. Check the name.", "not_found"
                )
            journal.save_state(name, None)
            if not journal.commit(time.time()):
                raise StorageFull(f"The journal cannot be written: {journal.error}.")
        finally:
            journal.close()
    finally:
        os.close(lock_fd)


async def astart(
    tree: Supervisor | StrPath, *, state_dir: StrPath | None = None, **settings: Unpack[SettingsOptions]
) -> Node:
    """`start`, without blocking the event loop."""
    return await _in_thread(lambda: start(tree, state_dir=state_dir, **settings))


async def aconnect(
    state_dir: StrPath, *, wait_s: float = 10, patient: bool = False, offline: bool = False
) -> Node:
    """`connect`, without blocking the event loop."""
    return await _in_thread(lambda: connect(state_dir, wait_s=wait_s, patient=patient, offline=offline))


async def _in_thread(make: Callable[[], Node]) -> Node:
    """If the caller is cancelled, nobody could ever close the node, so that is done here."""
    made = in_own_thread(make, "bulkheads-start", daemon=True)

    def close(done: Future[Node]) -> None:
        if done.exception() is None:
            threading.Thread(target=done.result().close, name="bulkheads-close").start()

    try:
        return await asyncio.wrap_future(made)
    except asyncio.CancelledError:
        made.add_done_callback(close)
        raise
