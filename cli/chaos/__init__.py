"""`bulkheads chaos`: kill, freeze and segfault under load, and count what that cost."""

from __future__ import annotations

import contextlib
import logging
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from ..common import attach, inherited_state_dir, json_option, print_json, unwind_on_sigterm
from . import own_node
from .attached_node import AttachedNodeTest
from .plan import deal, plan

_COUNT = click.IntRange(0, 1_000_000)
_USUAL = ((10, 20), (10, 20), (40, 10), (20, 50))
"""For each kind of fault that has an option: one in how many, and up to how many."""
_USUAL_SHARE = "[default: a tenth, up to 20; with --state-dir, 0]"


@click.command("chaos")
@click.option("--messages", type=click.IntRange(1), help="Numbered messages to send.  [default: 50000]")
@click.option("--faults", type=_COUNT, help="Faults of all kinds.  [default: 40; with --state-dir, 6]")
@click.option(
    "--supervisor-kills",
    type=_COUNT,
    help="How many of the faults kill the supervisor process.  " + _USUAL_SHARE,
)
@click.option(
    "--fork-server-kills",
    type=_COUNT,
    help="How many of the faults kill the fork server.  " + _USUAL_SHARE,
)
@click.option(
    "--supervisor-freezes",
    type=_COUNT,
    help="How many of the faults stop the supervisor process with SIGSTOP.  [default: one in 40, up to 10]",
)
@click.option(
    "--sender-kills",
    type=_COUNT,
    help="How many of the faults kill a process as it sends.  [default: one in 20, up to 50]",
)
@click.option("--seed", type=int, help="Repeat the faults of an earlier run.  [default: random]")
@click.option(
    "--patience",
    "patience_s",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=30,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for a reply or a recovery before calling it hung.",
)
@click.option(
    "--state-dir",
    type=click.Path(path_type=Path),
    metavar="DIR",
    callback=lambda ctx, _, value: value or inherited_state_dir(ctx),
    help="Strike the node that runs here, within its restart limits, and check its accounts.",
)
@json_option
def command(
    messages: int | None,
    faults: int | None,
    supervisor_kills: int | None,
    fork_server_kills: int | None,
    supervisor_freezes: int | None,
    sender_kills: int | None,
    seed: int | None,
    patience_s: float,
    state_dir: Path | None,
    as_json: bool,
) -> None:
    """Send numbered messages through workers to a sink while killing, freezing and segfaulting them all, and
    killing senders and the fork server, and killing and freezing the supervisor process.

    Exits with 1 if anything is lost, duplicated, reordered, hung or orphaned.
    """
    unwind_on_sigterm()
    if state_dir and messages:
        raise click.UsageError("--state-dir sends no messages of its own. Leave out --messages.")
    seed = random.randrange(1_000_000) if seed is None else seed
    if state_dir and (supervisor_freezes or sender_kills):
        raise click.UsageError(
            "--state-dir signals nothing itself. Leave out --supervisor-freezes and --sender-kills."
        )
    asked = [supervisor_kills, fork_server_kills, supervisor_freezes, sender_kills]
    counts = _counts(faults, asked, is_visit=state_dir is not None)
    if state_dir:
        kinds = deal(random.Random(seed), *counts[:3])
        with attach(state_dir) as node, _progress(len(kinds), seed) as on_round:
            report = AttachedNodeTest(node, seed, patience_s).run(kinds, on_round)
    else:
        logging.getLogger("bulkheads").disabled = True  # every crash report would be of our own making
        messages = messages or 50_000
        rounds = plan(seed, messages, *counts)
        with _progress(len(rounds), seed) as on_round:
            report = own_node.run(rounds, messages, seed, patience_s, on_round)
    if as_json:
        print_json(report.as_data())
    else:
        click.echo(report.as_text())
    if not report.ok:
        sys.exit(1)
    if counts[0] and not report.delivered:
        sys.exit(2)  # a test that tested nothing has not passed


def _counts(faults: int | None, asked: list[int | None], *, is_visit: bool) -> list[int]:
    """All faults, and then those of each kind that has an option."""
    given = sum(count or 0 for count in asked)
    if faults is None:
        faults = max(6 if is_visit else 40, given)
    if given > faults:
        raise click.UsageError(
            f"--faults {faults} must include the {given} that the other options ask for. Raise it."
        )
    counts, left = [faults], 0 if is_visit else faults - given
    for count, (one_in, most) in zip(asked, _USUAL, strict=True):
        if count is None:
            count = min(faults // one_in, most, left)
            left -= count
        counts.append(count)
    return counts


@contextlib.contextmanager
def _progress(rounds: int, seed: int) -> Iterator[Callable[[], None]]:
    hidden = not sys.stderr.isatty()
    with click.progressbar(length=rounds, label=f"Seed {seed}", file=sys.stderr, hidden=hidden) as bar:
        yield lambda: bar.update(1)
