"""`bulkheads bench`: a load test."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..common import attach, inherited_state_dir, json_option, print_json, state_dir_option, unwind_on_sigterm
from . import options
from .plan import BenchPlan

if TYPE_CHECKING:
    from .trial import TrialResult

SWEEP = (0.1, 0.25, 0.5, 0.75, 0.9, 1.1)
"""Fractions of the highest rate reached."""


@click.command("bench")
@click.argument("words", nargs=-1, metavar="[SCENARIO... | NAME KIND [JSON]]")
@click.option("--seconds", type=options.positive, metavar="S", help="How long each run sends.  [default: 2]")
@click.option("--messages", type=click.IntRange(1), metavar="N", help="End each run after this many.")
@click.option("--payload-bytes", type=click.IntRange(36, 2**24), metavar="N", help="100 by default.")
@click.option("--senders", type=click.IntRange(1, 64), default=1, metavar="N", help="Sending processes.")
@click.option("--actors", type=click.IntRange(1, 1000), metavar="N", help="Actors, stages or replicas.")
@click.option("--in-flight", type=click.IntRange(1, 100_000), metavar="N", help="Open calls for each sender.")
@click.option("--no-durable", is_flag=True, help="Keep mail in memory, not in the journal.")
@click.option("--rate", "rates", type=options.rates, metavar="R[,R...]", help="Offer so many a second.")
@click.option("--sweep", is_flag=True, help="Find the highest rate, then plot latency up to it.")
@click.option(
    "--plot",
    "plot_file",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Write the plot as SVG. Without --rate, this sweeps.",
)
@click.option(
    "--timeout",
    "timeout_s",
    type=options.positive,
    default="60",
    metavar="S",
    help="How long to wait for a reply or a backlog.  [default: 60]",
)
@state_dir_option
@json_option
@click.pass_context
def command(
    ctx: click.Context,
    /,
    words: tuple[str, ...],
    rates: list[float] | None,
    sweep: bool,
    plot_file: Path | None,
    state_dir: Path,
    as_json: bool,
    **shape: Any,
) -> None:
    """Measure throughput and latency, and check that every message arrives.

    Each SCENARIO runs on a temporary node. With none, the four marked * run.
    NAME KIND [JSON] calls a handler of your own running node instead.

    \b
      one-way *     sends that wait for nothing
      round-trip *  one call at a time
      pipelined *   1,000 calls in flight
      pipeline      sends through 3 stages
      fan-out       publications to 4 subscribers
      pool          sends to 4 replicas
      spawn         from starting an actor to its first reply
      recovery *    from SIGKILL to the next reply
      batch         calls to handlers that take 1, 10, 100 and 1,000 at once
      dead-letters  sends of which 1% are rejected
      all           each of these
    """
    # Senders and actors import this package too, and need none of these.
    from . import display, plot

    unwind_on_sigterm()
    if sweep and rates:
        raise click.UsageError("--sweep chooses its own rates. Give it or --rate, not both.")
    if plot_file and rates and len(rates) < 2:
        raise click.UsageError("--plot needs two rates or more, as in --rate 1000,5000.")
    if plot_file and not plot_file.parent.is_dir():
        raise click.UsageError(f"--plot cannot write to {plot_file}: its directory does not exist.")
    sweep = sweep or bool(plot_file and not rates)
    is_given = ctx.get_parameter_source("state_dir") is click.core.ParameterSource.COMMANDLINE
    names_node = is_given or inherited_state_dir(ctx) is not None
    plans = options.plans(
        words, options.LoadShape(**shape), names_node=names_node, is_paced=bool(rates or sweep)
    )
    if plans[0].target:
        _check_target(plans[0].target.name, state_dir)

    outcomes = [outcome for plan in plans for outcome in _series(plan, state_dir, rates, sweep)]
    curves = plot.curves(outcomes)
    problems = [
        f"{outcome.plan.label}: {'. '.join(outcome.problems)}" for outcome in outcomes if outcome.problems
    ]
    if as_json:
        print_json({"ok": not problems, "runs": [display.as_data(outcome) for outcome in outcomes]})
    else:
        click.echo("\n\n".join([display.table(outcomes), *map(plot.as_text, curves)]))
    if plot_file and curves:
        plot_file.write_text(plot.as_svg(curves), encoding="utf-8")
    if problems:
        raise click.ClickException("\n".join(problems))


def _check_target(name: str, state_dir: Path) -> None:
    with attach(state_dir) as node:
        actors = [status.name for status in node.status().values() if status.kind == "actor"]
    if name not in actors:
        raise click.ClickException(f"No actor is named {name!r}. The node has: {', '.join(actors):.200}.")


def _series(
    plan: BenchPlan, state_dir: Path, rates: list[float] | None, sweep: bool
) -> Iterator[TrialResult]:
    """The runs of one plan. They end at the first that fails."""
    if not rates:
        yield (highest := _run(plan, state_dir))
        rates = [highest.rate * share for share in SWEEP] if sweep and not highest.problems else []
    for rate in rates:
        yield (outcome := _run(dataclasses.replace(plan, rate=rate), state_dir))
        if outcome.problems:
            return


def _run(plan: BenchPlan, state_dir: Path) -> TrialResult:
    from . import display, trial

    with contextlib.closing(display.ProgressDisplay(plan)) as progress:
        return trial.run(plan, state_dir, progress)
