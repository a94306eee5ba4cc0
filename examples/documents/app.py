"""The web service. Each of its workers connects to the one daemon, and imports no native library."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Request, UploadFile
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from shared import DATA, STATE_DIR, Upload

from bulkheads import BulkheadsError, MessageInfo, Node, UnknownMessage, aconnect

MAX_BYTES = 50 * 2**20


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Node]]:
    for folder in (DATA, Path(STATE_DIR)):
        folder.mkdir(mode=0o700, exist_ok=True)
    # Offline, so uploads are taken while the daemon is down, or has yet to start.
    async with await aconnect(STATE_DIR, offline=True) as node:
        yield {"node": node}


app = FastAPI(lifespan=lifespan)
app.mount("/files", StaticFiles(directory=DATA, check_dir=False))


@app.exception_handler(BulkheadsError)
def refuse(request: Request, error: BulkheadsError) -> JSONResponse:
    if isinstance(error, UnknownMessage):
        return JSONResponse({"detail": "There is no such upload."}, 404)
    return JSONResponse({"detail": "The service is busy or down. Try again."}, 503, {"Retry-After": "1"})


@app.get("/")
def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@app.post("/uploads", status_code=202)
def upload(file: UploadFile, request: Request) -> dict[str, str]:
    """The file's digest is its idempotency key, so a browser may post it again."""
    if (file.size or 0) > MAX_BYTES:
        raise HTTPException(413, f"A file may have {MAX_BYTES >> 20} MB.")
    digest = hashlib.file_digest(file.file, "sha256").hexdigest()  # type: ignore[arg-type]
    (folder := DATA / digest).mkdir(exist_ok=True)
    file.file.seek(0)
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
        shutil.copyfileobj(file.file, draft)
        draft.flush()
        os.fsync(draft.fileno())
    os.replace(draft.name, folder / "original")
    node: Node = request.state.node
    job = node.ref("reports").send(
        "build", Upload(folder=digest, name=file.filename or ""), idempotency_key=digest
    )
    node.flush(30)
    return {"id": job}


def find(job: str, node: Node) -> MessageInfo:
    if (info := node.info(job)).kind != "build":
        raise UnknownMessage(job)
    return info


@app.get("/uploads/{job}")
def progress(job: str, request: Request) -> Any:
    info = find(job, request.state.node)
    return {"state": info.state, "progress": info.progress, "reason": info.reason}


@app.get("/uploads/{job}/report")
def report(job: str, request: Request) -> Any:
    if find(job, request.state.node).state != "handled":
        raise HTTPException(409, "This upload has no report.")
    return request.state.node.history.message(job).reply
