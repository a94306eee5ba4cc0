"""A node as monitoring systems expect it: a health check, Prometheus metrics and OpenTelemetry spans.

Metrics need the extra `metrics`, and spans the extra `otel`. Each is imported on first use.
"""

import importlib
from typing import TYPE_CHECKING

from bulkheads import BulkheadsError

from ..runtime.system.extras import install_command
from .health import Health, acheck_health, check_health

if TYPE_CHECKING:
    from .export import SpanExport
    from .metrics import NodeCollector
    from .server import MetricsServer

__all__ = [
    "Health",
    "MetricsServer",
    "MissingExtra",
    "NodeCollector",
    "SpanExport",
    "acheck_health",
    "check_health",
]

_HOMES = {
    "NodeCollector": ("metrics", "metrics"),
    "MetricsServer": ("server", "metrics"),
    "SpanExport": ("export", "otel"),
}


class MissingExtra(BulkheadsError, ImportError):
    """A library that this feature needs is not installed."""


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home, extra = _HOMES[name]
        try:
            return getattr(importlib.import_module(f".{home}", __name__), name)
        except ModuleNotFoundError as error:
            text = f"{error.name} is not installed. Install it with: {install_command(extra)}"
            raise MissingExtra(text) from None
