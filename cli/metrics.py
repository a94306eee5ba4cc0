"""`metrics`."""

from __future__ import annotations

import signal
import sys
from pathlib import Path

import click

from bulkheads import monitoring

from .common import state_dir_option
from .display import say


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), help="Serve /metrics and /healthz on this port.")
@click.option("--host", metavar="ADDRESS", help="The address to serve on.  [default: 127.0.0.1]")
@state_dir_option
def command(port: int | None, host: str | None, state_dir: Path) -> None:
    """Print the node's metrics in Prometheus's text format, or serve them until Ctrl-C or SIGTERM.

    With no node running, bulkheads_up is 0.
    """
    if port is None:
        if host is not None:
            raise click.UsageError("--host needs --port.")
        collector = monitoring.NodeCollector(state_dir, past_usage=True)
        from prometheus_client import generate_latest  # after the line that names the extra if it is missing

        sys.stdout.buffer.write(generate_latest(collector))
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with monitoring.MetricsServer(state_dir, port, host or "127.0.0.1") as server:
        say(f"Serving {server.url}/metrics and {server.url}/healthz")
        sys.stdout.flush()
        while True:
            signal.pause()
