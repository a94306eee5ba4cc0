"""Getting started: `init` writes a small project, and `completion` sets a shell up."""

from __future__ import annotations

import importlib.resources
import shlex
from pathlib import Path

import click
from click.shell_completion import get_completion_class

from .display import say

_FILES = ("bulkheads.toml", "actors.py", "test_actors.py", ".gitignore")


@click.command()
@click.argument("folder", type=click.Path(path_type=Path, file_okay=False), default=".")
def init(folder: Path) -> None:
    """Write a working project into FOLDER: a tree, two actors and their tests. It overwrites nothing."""
    if taken := [name for name in _FILES[:-1] if (folder / name).exists()]:
        raise click.ClickException(f"{folder / taken[0]} exists, so nothing was written. Name a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    templates = importlib.resources.files(__package__) / "project"
    for name in _FILES:
        if not (folder / name).exists():
            with (folder / name).open("xb") as file:
                file.write((templates / f"{name.lstrip('.')}.in").read_bytes())
            say(f"Wrote {folder / name}")
    say("")
    say("Try it:")
    for line in (
        *([f"cd {shlex.quote(str(folder))}"] if folder != Path() else []),
        "bulkheads run --detach",
        """bulkheads call reader read '{"title": "hello", "text": "hello hello world"}'""",
        "bulkheads call tally top 2",
        "bulkheads status",
        "bulkheads stop",
    ):
        say(f"  {line}")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and a running node's actors.

    \b
    bash, in ~/.bashrc:   eval "$(bulkheads completion bash)"
    zsh, in ~/.zshrc:     eval "$(bulkheads completion zsh)"
    fish, in config.fish: bulkheads completion fish | source
    """
    script = get_completion_class(shell)
    assert script
    click.echo(script(ctx.find_root().command, {}, "bulkheads", "_BULKHEADS_COMPLETE").source())
