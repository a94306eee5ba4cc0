"""A scripted model on the loopback interface, for testing agents with the real SDK and no key.

For example:

    with ModelServer([use("read_file", path="a.txt"), say({"score": 3})]) as server, server.sealed():
        ...
    assert not server.violations
"""

from .replies import (
    Response,
    broken,
    empty,
    fail,
    model_context_window_exceeded,
    pause_turn,
    refuse,
    say,
    spend_limit,
    think,
    too_long,
    truncated,
    use,
)
from .request import Request, ToolResult
from .server import ModelServer, Script

__all__ = [
    "ModelServer",
    "Request",
    "Response",
    "Script",
    "ToolResult",
    "broken",
    "empty",
    "fail",
    "model_context_window_exceeded",
    "pause_turn",
    "refuse",
    "say",
    "spend_limit",
    "think",
    "too_long",
    "truncated",
    "use",
]
