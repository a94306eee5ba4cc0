"""The web service. Each of its workers connects to the one daemon, and needs none of the agent's code."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

from bulkheads import BulkheadsError, CallFailed, InvalidMessage, Node, Retried, Stream, aconnect

STATE_DIR = os.environ.get("CHAT_STATE_DIR") or Path(__file__).with_name(".bulkheads")
ACCEPT_S = 30
REPLY_S = 600


class Turn(BaseModel):
    id: Annotated[str, Field(min_length=1, max_length=200)]
    """Chosen by the client. Posting it again gives the same reply, and adds nothing."""
    text: Annotated[str, Field(max_length=100_000, pattern=r"\S")]


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Node]]:
    async with await aconnect(STATE_DIR, wait_s=ACCEPT_S, patient=True) as node:
        yield {"node": node}


app = FastAPI(lifespan=lifespan)


@app.exception_handler(BulkheadsError)
async def refuse(request: Request, error: BulkheadsError) -> JSONResponse:
    if isinstance(error, InvalidMessage):
        return JSONResponse({"detail": str(error)}, 422)
    return JSONResponse({"detail": "The service is busy or down. Try again."}, 503, {"Retry-After": "1"})


@app.post("/chats/{conversation}")
async def post_turn(conversation: str, turn: Turn, request: Request) -> StreamingResponse:
    node: Node = request.state.node
    # Detached, so the turn goes on if the browser or this worker goes away.
    stream = await node.ref("chat", conversation).astream(
        "say", turn.text, detach=True, idempotency_key=turn.id, timeout_s=REPLY_S
    )
    await node.aflush(ACCEPT_S)  # so status 200 means that the turn is in the journal
    return StreamingResponse(
        events(stream), media_type="text/event-stream", headers={"Cache-Control": "no-store"}
    )


@app.get("/chats/{conversation}")
async def get_transcript(conversation: str, request: Request) -> Any:
    return await request.state.node.ref("chat", conversation).acall("transcript", timeout_s=REPLY_S)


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
