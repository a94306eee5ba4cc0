"""All that a node decides. It has no socket, process or clock: only the journal that it is given.

`Core.run_tick` is the way in. `mail/` has the messages, `processes/` the children and their processes, and
`requests` the answers to clients and actors. All their output gathers in the `Tick`.
"""

from .core import Core

__all__ = ["Core"]
