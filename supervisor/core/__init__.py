"""All that a node decides. It has no socket, process or clock: only the journal that it is given.

`Core.run_tick` is the way in. A message goes through `ingress` (stored), `messages` (routed), a `mailbox` and
`dispatch` (delivered, and its result taken); `attempts` has it if that result is no success. Processes belong
to `process_table`, listed children to `children`, and requests to `control`. All that they say gathers in the `Turn`.
"""

from .core import Core

__all__ = ["Core"]
