"""`backup`."""

from __future__ import annotations

from pathlib import Path

import click

import bulkheads

from .common import state_dir_option
from .display import say


@click.command()
@click.argument("destination", type=click.Path(path_type=Path))
@state_dir_option
def command(destination: Path, state_dir: Path) -> None:
    """Copy the node's state to the new folder DESTINATION, whether or not the node runs.

    The copy is a state directory: `bulkheads run --state-dir DESTINATION` starts from it.
    """
    bulkheads.backup(state_dir, destination)
    say(f"Copied {state_dir} to {destination}.")
