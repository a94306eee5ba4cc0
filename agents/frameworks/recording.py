"""Another framework's model calls, for the transcript. The history that each repeats is sent once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bulkheads import Context

from ...protocols.transcripts import Entry
from ..conversation.messages import Block, ModelReply
from ..text import digest, render
from ..transcript import Recorder, message_entries, reply_entries, setting_entries
from . import history


@dataclass
class AskedCall:
    block: Block
    task: str
    said: str


class RunRecording:
    """Of one run of a handler."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.calls: list[AskedCall] = []
        self.sent: set[int] = set()

    def reason_for(self, tool: str, arguments: dict[str, Any]) -> dict[str, str]:
        """The task, and what the model said as it asked for this call. Agents may run side by side."""

        def is_same(call: AskedCall) -> bool:
            return all(
                render(arguments.get(key)) == render(value) for key, value in call.block["input"].items()
            )

        named = [call for call in self.calls if call.block["name"] == tool] or list(
            filter(is_same, self.calls)
        )
        found = list(filter(is_same, named)) or named
        if len({call.task for call in found}) != 1:
            return {}
        return {"Task": found[-1].task, "Model": found[-1].said}


class CallRecording:
    def __init__(
        self, run: RunRecording, step: str, body: dict[str, Any], scrub: Callable[[str], str]
    ) -> None:
        """It records the request."""
        system, messages = history.read(body)
        entries = message_entries(messages)
        said = [entry.text for entry in entries if entry.kind == "user"]
        self._run, self._step, self._model, self._scrub = run, step, str(body.get("model", "")), scrub
        self._task = "".join(said[-1:])
        self._recorder = Recorder(run.ctx, f"run:{digest(said[:1])}", scrub)
        fresh = []
        for entry in (*setting_entries(system, body.get("tools")), *entries):
            same = hash((self._recorder.thread, entry.kind, entry.text, entry.data, entry.earlier))
            if same not in run.sent or not (entry.earlier or entry.place):
                fresh.append(entry)
            run.sent.add(same)
        for number, entry in enumerate(
            reversed(fresh)
        ):  # from the end, as a later attempt sends more history
            entry.place = entry.place or f"{step}/asked/{number}"
        self._recorder.record(step, fresh)

    def reply(self, reply: ModelReply) -> None:
        task, said = self._scrub(self._task), self._scrub(reply.said)
        self._run.calls += [AskedCall(block, task, said) for block in reply.calls]
        entries = reply_entries(reply.content, self._model)
        self._recorder.record(f"{self._step}/reply", entries, is_answering=bool(reply.calls))

    def fail(self, said: str, why: str) -> None:
        entries = [Entry("assistant", said, self._model)] * bool(said)
        self._recorder.record(f"{self._step}/failed", [*entries, Entry("note", why, failed=True)])
