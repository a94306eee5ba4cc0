"""A whole node in one thread, on a fake clock. A seed fixes its tree, its load and its faults.

The core, the journal and the handles' client are the real ones. Sockets, actor processes, the fork server
and the supervisor's loop are stand-ins, so a change to how those behave must be made here too.
"""

from .scenario import simulate
from .world import Violation

__all__ = ["Violation", "simulate"]
