"""Commands on the tree: `pause`, `resume`, `wake`, `restart`, `reload` and `stop`."""

from __future__ import annotations

import contextlib
import threading
import time
from pathlib import Path

import click
import psutil

import bulkheads
from bulkheads import NodeDown

from .common import attach, json_option, name_argument, print_json, state_dir_option
from .display import count, remark, say

_HOST_EXIT_S = 30.0
_SLOW_RELOAD_S = 10.0


@click.command()
@name_argument
@state_dir_option
def pause(name: str, state_dir: Path) -> None:
    """Give NAME no more mail until `resume`. Its mailbox still takes sends and calls."""
    with attach(state_dir) as node:
        node.pause(name)
    say(f"Paused {name}.")


@click.command()
@name_argument
@state_dir_option
def resume(name: str, state_dir: Path) -> None:
    """Give NAME its mail again."""
    with attach(state_dir) as node:
        node.resume(name)
    say(f"Resumed {name}.")


@click.command()
@click.argument("signal")
@state_dir_option
@json_option
def wake(signal: str, state_dir: Path, as_json: bool) -> None:
    """Return the messages that are parked until SIGNAL to their lanes, in every mailbox."""
    with attach(state_dir) as node:
        woken = node.wake(signal)
    if as_json:
        print_json({"woken": woken})
    else:
        say(f"Woke {count(woken, 'message')}." if woken else f"No message is parked until {signal}.")


@click.command()
@name_argument
@click.option("--reset-state", is_flag=True, help="Discard its stored state. Works while the node is down.")
@state_dir_option
def restart(name: str, reset_state: bool, state_dir: Path) -> None:
    """Stop NAME if it runs, and start it again. Its mail waits for it."""
    try:
        node = attach(state_dir)
    except NodeDown:
        if not reset_state:
            raise
        bulkheads.reset_state(state_dir, name)
        say(f"Discarded the state of {name}. No node is running: start one with `bulkheads run`.")
        return
    with node:
        node.restart(name, reset_state=reset_state)
    say(f"Restarted {name}{', without its state' if reset_state else ''}.")


@click.command()
@state_dir_option
def reload(state_dir: Path) -> None:
    """Move every actor to the code and the TOML file as they are now, and return once the new ones serve.

    Mailboxes and state are kept. If the new code cannot be imported or started, the old goes on serving.
    """
    waiting = "Still reloading. Each handler that is running finishes first: see `bulkheads status`."
    notice = threading.Timer(_SLOW_RELOAD_S, remark, [waiting])
    with attach(state_dir) as node:
        notice.start()
        try:
            node.reload()
        finally:
            notice.cancel()
        (event,) = node.events(kind="reloaded", limit=1)
    say(f"Reloaded from {event.details['folder']}.")


@click.command()
@state_dir_option
def stop(state_dir: Path) -> None:
    """Stop the node in order, and return once it is gone. Queued mail waits in the journal."""
    with attach(state_dir) as node:
        host = None
        with contextlib.suppress(NodeDown, psutil.Error):  # it may be stopping already
            host = _run_command(node.stats().host_pid) if node._shares_pids else None
        node.stop()
    if host:
        _wait_for_exit(host)
    say("Stopped.")


def _run_command(pid: int) -> psutil.Process | None:
    """The host, if it is a `bulkheads run`. Any other is someone's service, which outlives its node."""
    host = psutil.Process(pid)
    words = host.cmdline()
    for place, word in enumerate(words):
        if Path(word).name in ("bulkheads", "bulkheads.cli", "-mbulkheads.cli") and "run" in words[place:]:
            return host
    return None


def _wait_for_exit(host: psutil.Process) -> None:
    deadline = time.monotonic() + _HOST_EXIT_S
    with contextlib.suppress(psutil.NoSuchProcess):
        # A zombie counts as gone, since its parent may be waiting for this very command.
        while host.is_running() and host.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                raise click.ClickException(
                    f"The node has stopped, but its host (pid {host.pid}) lives on. It may be suspended."
                )
            time.sleep(0.005)
