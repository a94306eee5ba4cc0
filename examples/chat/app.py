"""The web service. Each of its workers connects to the one daemon, and needs none of the agent's code."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Request
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

from bulkheads import (
    Approval,
    BulkheadsError,
    CallFailed,
    InvalidMessage,
    Node,
    Retried,
    Stream,
    UnknownMessage,
    aconnect,
)

STATE_DIR = os.environ.get("CHAT_STATE_DIR") or Path(__file__).with_name(".bulkheads")
ACCEPT_S = 30
REPLY_S = 600


class Turn(BaseModel):
    id: Annotated[str, Field(min_length=1, max_length=200)]
    """Chosen by the client. Posting it again gives the same reply, and adds nothing."""
    text: Annotated[str, Field(max_length=100_000, pattern=r"\S")]
    interrupt: bool = False
    """Stop the reply to an earlier turn, instead of waiting for it."""


class Answer(BaseModel):
    approved: bool


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Node]]:
    async with await aconnect(STATE_DIR, wait_s=ACCEPT_S, patient=True) as node:
        yield {"node": node}


app = FastAPI(lifespan=lifespan)


@app.exception_handler(BulkheadsError)
async def refuse(request: Request, error: BulkheadsError) -> JSONResponse:
    if isinstance(error, UnknownMessage):
        return JSONResponse({"detail": str(error)}, 404)
    if isinstance(error, InvalidMessage):
        return JSONResponse({"detail": str(error)}, 422)
    return JSONResponse({"detail": "The service is busy or down. Try again."}, 503, {"Retry-After": "1"})


@app.get("/")
def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@app.post("/chats/{conversation}")
async def post_turn(conversation: str, turn: Turn, request: Request) -> StreamingResponse:
    node: Node = request.state.node
    # Detached, so the turn goes on if the browser or this worker goes away.
    stream = await node.ref("chat", conversation).astream(
        "say", turn.text, detach=True, idempotency_key=turn.id, interrupt=turn.interrupt, timeout_s=REPLY_S
    )
    await node.aflush(ACCEPT_S)  # so status 200 means that the turn is in the journal
    return StreamingResponse(
        events(stream),
        media_type="text/event-stream",
        headers={"Cache-Control": "no-store", "X-Turn": stream.message_id},
    )


@app.get("/chats/{conversation}")
def get_transcript(conversation: str, request: Request) -> Any:
    entries = request.state.node.history.transcript("chat", conversation)
    return [
        {"role": entry.kind, "text": entry.text} for entry in entries if entry.kind in ("user", "assistant")
    ]


@app.delete("/chats/{conversation}")
def erase(conversation: str, request: Request) -> Any:
    return request.state.node.erase("chat", conversation)


@app.post("/chats/{conversation}/turns/{turn}/stop")
def stop(conversation: str, turn: str, request: Request) -> bool:
    node: Node = request.state.node
    return node.history.message(turn).recipient == node.ref("chat", conversation).name and node.cancel(turn)


@app.get("/chats/{conversation}/approvals")
def get_approvals(conversation: str, request: Request) -> list[Approval]:
    node: Node = request.state.node
    return node.approvals(actor=node.ref("chat", conversation).name)


@app.post("/chats/{conversation}/approvals/{approval}")
def answer(conversation: str, approval: str, given: Answer, request: Request) -> None:
    node: Node = request.state.node
    if approval not in [each.id for each in get_approvals(conversation, request)]:
        raise UnknownMessage("This conversation has no such approval open.")
    (node.approve if given.approved else node.reject)(approval, by="its user")


async def events(stream: Stream[str]) -> AsyncIterator[str]:
    try:
        async with stream:
            async for item in stream:
                yield event("retry", item.attempt) if isinstance(item, Retried) else event("text", item)
        yield event("done", stream.result)
    except CallFailed as failure:
        yield event("failed", failure.reason)  # its text and traceback are for the operator
    except BulkheadsError:
        yield event("interrupted", "Post the turn again to get its reply.")


def event(name: str, data: object) -> str:
    return f"event: {name}\ndata: {json.dumps(data)}\n\n"  # as JSON, no line break in it can end the event
