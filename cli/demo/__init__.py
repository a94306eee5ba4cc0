"""`bulkheads demo`: index a folder twice, once under fire, and compare."""

from __future__ import annotations

import logging
import sys
from pathlib import Path

import click
from rich.console import Console
from rich.filesize import decimal
from rich.text import Text

import bulkheads

from ..common import safe, unwind_on_sigterm
from . import pipeline, view
from .corpus import gather
from .runs import DemoRun

_BEAT_S = 0.8
"""On a terminal, the least time from one fault to the next, so that an eye can follow."""


@click.command("demo")
@click.argument("folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
def command(folder: Path | None) -> None:
    """Index FOLDER while the workers are killed, frozen and segfaulted, then check the result against an
    undisturbed run. The default is the source of Python's standard library.
    """
    unwind_on_sigterm()
    console = Console(highlight=False)
    logging.getLogger("bulkheads").disabled = True  # every crash report would be of our own making

    def say(text: str | Text = "", style: str = "") -> None:
        console.print(text if isinstance(text, Text) else Text(safe(text), style), soft_wrap=True)

    corpus = gather(folder)
    documents = corpus.documents
    if not documents:
        raise click.ClickException(
            f"{safe(corpus.folder)} has no files that can be read. Name another folder."
        )
    size = decimal(sum(document.size for document in documents))
    say(f"Indexing {view.files(len(documents))} ({size}) in {corpus.folder}")
    for caveat in corpus.caveats():
        say(caveat, "dim")

    say()
    say("1. Under fire: each worker is killed, segfaulted, and frozen until its heartbeat is missed", "bold")
    with bulkheads.start(pipeline.tree()) as node, view.watch(console) as show:
        run = DemoRun(node, documents, show)
        disturbed = run.under_fire(_BEAT_S if console.is_interactive else 0)
    say()
    say("2. Undisturbed, for comparison", "bold")
    with bulkheads.start(pipeline.tree()) as node, view.watch(console) as show:
        undisturbed = DemoRun(node, documents, show).in_peace()

    for line in view.findings(disturbed):
        say(line)
    say()
    say(f"Under fire:   {view.summary(disturbed)}")
    say(f"Undisturbed:  {view.summary(undisturbed)}")
    if disturbed != undisturbed:
        say("The two indexes differ.", "bold red")
        sys.exit(1)
    if disturbed.files != len(documents):
        say(f"Both runs were given {view.files(len(documents))}, and indexed another number.", "bold red")
        sys.exit(1)
    say(f"Identical after {len(run.scene.faults)} faults: nothing lost, nothing counted twice.", "bold green")
