"""Both providers' batch APIs. A batch's requests are answered when it is first seen to have ended."""

from __future__ import annotations

import email
import json
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from .request import Json

Answer = tuple[int, Json | bytes]

_ANTHROPIC = "/v1/messages/batches"
_CUSTOM_ID = r"[a-zA-Z0-9_-]{1,64}"


class Refused(Exception):
    """With a 400."""


@dataclass
class Batch:
    id: str
    path: str
    """Of the API that its requests are for."""
    bodies: dict[str, Json]
    metadata: Json | None = None
    results: dict[str, tuple[int, Json]] | None = field(default=None, repr=False)


class BatchApi:
    def __init__(self, url: str, generate: Callable[[str, Json], tuple[int, Json]]) -> None:
        self.batches: list[Batch] = []
        self.is_held = False
        self._url, self._generate = url, generate
        self._files: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def answer(self, method: str, path: str, content_type: str, data: bytes) -> Answer | None:
        """None if the path is none of its own."""
        is_anthropic = path.startswith(_ANTHROPIC)
        with self._lock:
            own = {each.id: each for each in self.batches if is_anthropic == (each.path == "/v1/messages")}
            match method, *path.replace(_ANTHROPIC, "/v1/batches").split("/")[2:]:
                case "POST", "files":
                    return 200, self._upload(content_type, data)
                case "POST", "batches":
                    create = self._create_for_anthropic if is_anthropic else self._create_for_openai
                    self.batches.append(batch := create(f"batch_{len(self.batches) + 1}", json.loads(data)))
                    return 200, self._describe(batch)
                case "GET", "batches":
                    listed = [self._describe(self._advanced(each)) for each in reversed(own.values())]
                    return 200, {"object": "list", "data": listed, "has_more": False}
                case "GET", "batches", name if name in own:
                    return 200, self._describe(self._advanced(own[name]))
                case ("GET", "batches", name, "results") | ("GET", "files", name, "content") if name in own:
                    return 200, _lines(own[name])
        return None

    def _upload(self, content_type: str, data: bytes) -> Json:
        form = email.message_from_bytes(f"Content-Type: {content_type}\r\n\r\n".encode() + data)
        content = next(part for part in form.walk() if part.get_filename()).get_payload(decode=True)
        assert isinstance(content, bytes)
        self._files[name := f"file_{len(self._files) + 1}"] = content
        return {"id": name, "object": "file", "purpose": "batch", "bytes": len(content)}

    def _create_for_anthropic(self, name: str, body: Json) -> Batch:
        return Batch(name, "/v1/messages", _by_id(body["requests"], "params"))

    def _create_for_openai(self, name: str, body: Json) -> Batch:
        lines = list(map(json.loads, self._files[body["input_file_id"]].splitlines()))
        if body["completion_window"] != "24h" or any(line["url"] != body["endpoint"] for line in lines):
            raise Refused("completion_window must be '24h', and each request's url the batch's endpoint.")
        if len({line["body"].get("model") for line in lines}) > 1:
            raise Refused("Each batch must contain requests for a single model.")
        return Batch(name, body["endpoint"], _by_id(lines, "body"), body.get("metadata"))

    def _advanced(self, batch: Batch) -> Batch:
        if batch.results is None and not self.is_held:
            batch.results = {name: self._generate(batch.path, body) for name, body in batch.bodies.items()}
        return batch

    def _describe(self, batch: Batch) -> Json:
        size, has_ended = len(batch.bodies), batch.results is not None
        good = sum(status == 200 for status, _ in (batch.results or {}).values())
        bad = size - good if has_ended else 0
        if batch.path == "/v1/messages":
            counts = {
                "processing": size - good - bad,
                "succeeded": good,
                "errored": bad,
                "canceled": 0,
                "expired": 0,
            }
            return {
                "id": batch.id,
                "type": "message_batch",
                "processing_status": "ended" if has_ended else "in_progress",
                "request_counts": counts,
                "results_url": f"{self._url}{_ANTHROPIC}/{batch.id}/results" if has_ended else None,
            }
        return {
            "id": batch.id,
            "object": "batch",
            "status": "completed" if has_ended else "in_progress",
            "request_counts": {"total": size, "completed": good, "failed": bad},
            "output_file_id": batch.id if has_ended else None,
            "metadata": batch.metadata,
        }


def _by_id(requests: list[Json], part: str) -> dict[str, Json]:
    bodies = {request["custom_id"]: request[part] for request in requests}
    if (
        not requests
        or len(bodies) < len(requests)
        or not all(re.fullmatch(_CUSTOM_ID, key) for key in bodies)
    ):
        raise Refused(f"A batch needs requests, each with a custom_id of its own that matches {_CUSTOM_ID}.")
    if any(body.get("stream") for body in bodies.values()):
        raise Refused("A request in a batch cannot be streamed.")
    return bodies


def _lines(batch: Batch) -> bytes:
    """In reverse, since no order is promised."""
    lines = []
    for name, (status, body) in reversed((batch.results or {}).items()):
        if batch.path != "/v1/messages":
            line: Json = {"response": {"status_code": status, "body": body}, "error": None}
        elif status == 200:
            line = {"result": {"type": "succeeded", "message": body}}
        else:
            line = {"result": {"type": "errored", "error": body}}
        lines.append(json.dumps({"custom_id": name, **line}))
    return "\n".join(lines).encode()
