"""Test actors in milliseconds, in the test's own process and under a node's own rules.

For example:

    with Harness(Counter) as h:
        assert h.ref("counter").call(Counter.add, 2) == 2
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .crashes import Crash, CrashNotReached
    from .harness import Harness
    from .scheduler import Stuck
    from .stubs import Sent, Stub

__all__ = ["Crash", "CrashNotReached", "Harness", "Sent", "Stub", "Stuck"]

_HOMES = ("crashes", "scheduler", "stubs", "harness")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import on first use, since every run of pytest loads this package for its plugin."""
        for home in _HOMES if name in __all__ else ():
            if hasattr(module := importlib.import_module(f".{home}", __name__), name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
