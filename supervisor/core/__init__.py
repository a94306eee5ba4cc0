"""All that a node decides. It has no socket, process or clock: only the journal that it is given."""

from .core import Core

__all__ = ["Core"]
