"""The calls of a kept conversation's earlier turns that still wait, as a later turn sees them."""

from __future__ import annotations

import functools

from bulkheads import Context

from ..tools.definition import ToolError
from .messages import WaitingCall


class WaitingCalls:
    """The docstring of `withdraw_waiting_call` is for the model."""

    def __init__(self, ctx: Context, step: str, known: list[WaitingCall]) -> None:
        self._ctx = ctx
        self.calls: list[WaitingCall] = []
        self.ended: list[WaitingCall] = []
        """Those that have been cancelled since the conversation last heard of them."""
        for call in known:
            if call.message_id != ctx.message.id:
                still_waits = functools.partial(ctx._own_mail, call.message_id)
                waits = ctx.step(f"{step}/waits/{call.message_id}", still_waits, keep_state=False)
                (self.calls if waits else self.ended).append(call)

    def same_as(self, key: str) -> WaitingCall | None:
        same = (call for call in self.calls if call.key == key and self._ctx._own_mail(call.message_id))
        return next(same, None)

    def withdraw_waiting_call(self, id: str) -> str:
        """Only for when the user no longer wants a call that is waiting. Its result names the `id`."""
        if not (calls := [call for call in self.calls if call.id == id.strip()]):
            raise ToolError("No waiting call has that id.")
        # It may be cancelled already, by this very call before a kill.
        self._ctx._own_mail(calls[0].message_id, cancel=True)
        return f"Withdrawn, and will go no further: {', '.join(call.shown for call in calls)}"
