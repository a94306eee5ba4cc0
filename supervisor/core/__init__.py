"""All that a node decides. It has no socket, process or clock: only the journal that it is given.

`Core.run_turn` is the way in. A message goes through `intake` (stored), `office` (routed), a `mailbox` and
`dispatch` (delivered, and its result taken); `attempts` has it if that result is no success. Processes belong
to `crew`, listed children to `roster`, and requests to `control`. All that they say gathers in the `Turn`.
"""

from .core import Core

__all__ = ["Core"]
