"""`health`."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import click

from bulkheads.monitoring import check_health
from bulkheads.monitoring.health import MAX_DOWN_S

from .common import json_option, print_json, seconds, state_dir_option
from .display import say


def _over_zero(text: str) -> float:
    if not (value := seconds(text)):
        raise ValueError("It must be over 0.")
    return value


def _seconds_option(*names: str, default: float | None, help: str) -> click.Option:
    return click.Option(
        names, type=_over_zero, metavar="SECONDS", default=default, show_default=True, help=help
    )


@click.command(
    params=[
        _seconds_option("--timeout", "timeout_s", default=5, help="How long the node may take to answer."),
        _seconds_option(
            "--max-wait", "max_wait_s", default=None, help="How long mail that is due may have waited."
        ),
        _seconds_option(
            "--max-down", "max_down_s", default=MAX_DOWN_S, help="How long a child may take to restart."
        ),
    ]
)
@state_dir_option
@json_option
def command(
    timeout_s: float, max_wait_s: float | None, max_down_s: float, state_dir: Path, as_json: bool
) -> int:
    """Exit with 0 if the node is healthy. Otherwise print the reasons, and exit with 1."""
    health = check_health(state_dir, timeout_s=timeout_s, max_wait_s=max_wait_s, max_down_s=max_down_s)
    if as_json:
        print_json(dataclasses.asdict(health))
    else:
        say("healthy" if health else "unhealthy")
        for reason in health.reasons:
            say(f"  {reason}")
    return int(not health)
