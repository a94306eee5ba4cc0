"""`draw`: a workflow as Mermaid."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path

import click

import bulkheads
from bulkheads import Child, InvalidSpec
from bulkheads.agents import mermaid


@click.command("draw")
@click.argument("name")
@click.argument("file", type=click.Path(path_type=Path), default="bulkheads.toml")
@click.option("--subset", default="run", metavar="S", help="Only the stages of this subset.")
def command(name: str, file: Path, subset: str) -> None:
    """Print the workflow NAME of FILE (default: bulkheads.toml) as a Mermaid flowchart. Nothing starts."""
    with contextlib.redirect_stdout(sys.stderr):  # a module may print as it is imported
        children = {spec.name: spec for spec in bulkheads.check(file).walk() if isinstance(spec, Child)}
        if name not in children:
            raise InvalidSpec(f"{file} has no actor named {name!r}. Its actors are: {', '.join(children)}.")
        sys.path.insert(0, str(file.absolute().parent))  # where its modules are
        try:
            chart = mermaid(children[name], subset)
        except InvalidSpec as error:
            raise InvalidSpec(f"{name!r} cannot be drawn: {error}") from None
    click.echo(chart)
