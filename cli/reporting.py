"""What `run` tells the outside about its node, besides the log: metrics and spans."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from bulkheads import Node, monitoring

from .common import F


def reporting_options(command: F) -> F:
    """Add the options that are the fields of `Reporting`."""
    for decorate in (
        click.option(
            "--otlp",
            is_flag=False,
            flag_value="",
            metavar="[URL]",
            help="Export spans over OTLP/HTTP, to URL or to where the OTEL_* variables say.",
        ),
        click.option("--metrics-host", metavar="ADDRESS", help="Where to serve them.  [default: 127.0.0.1]"),
        click.option("--metrics-port", type=click.IntRange(0, 65535), help="Serve /metrics and /healthz."),
    ):
        command = decorate(command)
    return command


@dataclass(frozen=True)
class Reporting:
    metrics_port: int | None = None
    metrics_host: str | None = None
    otlp: str | None = None
    """Empty to leave the receiver to the OTEL_* variables."""

    def __post_init__(self) -> None:
        if self.metrics_host is not None and self.metrics_port is None:
            raise click.UsageError("--metrics-host needs --metrics-port.")
        if self.otlp is not None:
            _ = monitoring.SpanExport  # a missing extra shows before anything starts
            from ..monitoring.export import url_of

            try:
                if self.otlp:
                    url_of(self.otlp)
            except ValueError as error:
                raise click.UsageError(f"--otlp {error} Put FILE before --otlp.") from None

    @contextlib.contextmanager
    def serving_metrics(self, state_dir: Path) -> Iterator[str | None]:
        """Gives the server's URL. Enter it before the start, so that a port that is taken starts nothing."""
        if (port := self.metrics_port) is None:
            yield None
            return
        with monitoring.MetricsServer(state_dir, port, self.metrics_host or "127.0.0.1") as server:
            yield server.url

    @contextlib.contextmanager
    def hosting(self, node: Node) -> Iterator[None]:
        """`with node`, and the export of its spans, which outlasts it to send those of its last handlers."""
        with contextlib.ExitStack() as exports, node:
            if self.otlp is not None:
                logging.getLogger("opentelemetry").setLevel(logging.ERROR)  # it warns at every retry
                exports.enter_context(monitoring.SpanExport(node, self.otlp or None))
            yield
