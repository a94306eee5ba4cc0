"""The core's dealings with other nodes. It decides, and the bridge does the talking."""

from .exchange import Exchange

__all__ = ["Exchange"]
