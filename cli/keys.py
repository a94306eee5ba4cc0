"""`keys`, `state` and `erase`."""

from pathlib import Path

import click

from bulkheads import History

from ..protocols import addresses
from .common import attach, json_option, name_argument, print_json, state_dir_option
from .display import remark, say


@click.command()
@name_argument
@click.option("--after", metavar="KEY", help="Only those that follow this one.")
@click.option("--limit", type=click.IntRange(1, 2**31), default=1000, metavar="N", help="[default: 1000]")
@state_dir_option
@json_option
def keys(name: str, after: str | None, limit: int, state_dir: Path, as_json: bool) -> None:
    """List the keys of NAME that have anything stored. Works while the node is down."""
    found = History(state_dir).keys(name, after=after, limit=limit + 1)
    if as_json:
        print_json(found[:limit])
    for key in () if as_json else found[:limit]:
        say(key)
    if not found:
        remark(f"Nothing is stored of {'any more keys' if after else 'any key'} of {name!r}.")
    elif len(found) > limit:
        remark("There are more. Give the last one as --after.")


@click.command()
@name_argument
@click.argument("key", required=False)
@state_dir_option
def state(name: str, key: str | None, state_dir: Path) -> None:
    """Print the stored state of NAME, or of one of its keys, as JSON. Works while the node is down."""
    if (found := History(state_dir).state(name, key)) is None:
        raise click.ClickException(
            f"No state is stored under that name. For a keyed child, see `bulkheads keys {name}`."
        )
    print_json(found)


@click.command()
@name_argument
@click.argument("key", required=False)
@state_dir_option
def erase(name: str, key: str | None, state_dir: Path) -> None:
    """Cancel the mail of a KEY of NAME, and remove for good all that it and its sub-agents have stored."""
    if key is None and (key := addresses.key_of(name)) is None:
        raise click.UsageError(f"Name the key too: bulkheads erase {name} KEY.")
    name = addresses.child_of(name)
    with attach(state_dir) as node:
        say(
            "Erased."
            if node.erase(name, key)
            else f"Nothing was stored of that key. See `bulkheads keys {name}`."
        )
