"""`run` and `check`."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import Any

import click

import bulkheads
from bulkheads import Child

from . import daemon, hosting, nodelog
from .common import DEFAULT_STATE_DIR, inherited_state_dir, json_option, print_json
from .display import count, say
from .reporting import Reporting, reporting_options

_file_argument = click.argument("file", type=click.Path(path_type=Path), default="bulkheads.toml")


@click.command()
@_file_argument
@click.option("--detach", "-d", is_flag=True, help="Return once the tree is up, and leave it running.")
@click.option(
    "--state-dir",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Where the journal is kept.  [default: .bulkheads beside FILE]",
)
@click.option(
    "--fsync/--no-fsync", default=None, help="Keep what is confirmed through a power cut.  [default: on]"
)
@click.option("--watch", is_flag=True, help="Reload when FILE, or a .py file under its folder, changes.")
@nodelog.level_option
@nodelog.format_option
@reporting_options
@json_option
@click.pass_context
def run(
    ctx: click.Context,
    /,
    file: Path,
    detach: bool,
    state_dir: Path | None,
    fsync: bool | None,
    watch: bool,
    log_level: str,
    log_format: str,
    as_json: bool,
    **reported: Any,
) -> None:
    """Start the tree in FILE (default: bulkheads.toml).

    SIGTERM, Ctrl-C and `bulkheads stop` stop it in order. SIGHUP reloads it.
    """
    state_dir = (state_dir or inherited_state_dir(ctx) or file.parent / DEFAULT_STATE_DIR).absolute()
    nodelog.configure(log_level, log_format, detach=detach)
    reporting = Reporting(**reported)
    if as_json and not detach:
        raise click.UsageError("--json needs --detach, since a node in the foreground prints only logs.")
    ctx.ensure_object(contextlib.ExitStack).pop_all()  # the signals stay held until the host has its handlers
    if not detach:
        hosting.host(file, state_dir, fsync, watch, reporting)
        return
    pid, log = daemon.detach(file, state_dir, fsync, watch, reporting), state_dir / nodelog.DIRECTORY
    if as_json:
        print_json({"pid": pid, "state_dir": state_dir, "log": log})
    else:
        say(f"The tree is up (host pid {pid}). Read its log with `bulkheads logs`.")


@click.command()
@_file_argument
@click.option("--state-dir", hidden=True, expose_value=False)  # so a script can give it to every command
@json_option
def check(file: Path, as_json: bool) -> None:
    """Check FILE (default: bulkheads.toml), import its actors and check their arguments. Nothing starts."""
    with contextlib.redirect_stdout(sys.stderr):  # a module may print as it is imported
        tree = bulkheads.check(file)
    actors = [spec.name for spec in tree.walk() if isinstance(spec, Child)]
    supervisors = [spec.name for spec in tree.walk() if not isinstance(spec, Child)]
    if as_json:
        print_json({"name": tree.name, "supervisors": supervisors, "actors": actors})
    else:
        say(f"{file} is valid: {count(len(actors), 'actor')} under {count(len(supervisors), 'supervisor')}.")
