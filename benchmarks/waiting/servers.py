"""The servers that `in_flight.py` waits on: pages that take 200 ms, and a model that streams for 3 s.

It prints its port, and serves on loopback until its standard input closes.
"""

from __future__ import annotations

import asyncio
import json
import sys
from typing import Any

import uvloop

FETCH_S = 0.2
STREAM_S = 3.0
PIECES = 30


def _chunk(**event: Any) -> bytes:
    data = f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


_USAGE = {"input_tokens": 20, "output_tokens": PIECES}
_MESSAGE = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": _USAGE}
_OPENING = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    + _chunk(type="message_start", message=_MESSAGE)
    + _chunk(type="content_block_start", index=0, content_block={"type": "text", "text": ""})
)
_PIECE = _chunk(type="content_block_delta", index=0, delta={"type": "text_delta", "text": "word "})
_ENDING = (
    _chunk(type="content_block_stop", index=0)
    + _chunk(type="message_delta", delta={"stop_reason": "end_turn"}, usage=_USAGE)
    + _chunk(type="message_stop")
    + b"0\r\n\r\n"
)
_refused: set[bytes] = set()


async def _serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            if head.startswith(b"post"):
                await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
                writer.write(_OPENING)
                for _ in range(PIECES):
                    await asyncio.sleep(STREAM_S / PIECES)
                    writer.write(_PIECE)
                writer.write(_ENDING)
                continue
            path = head.split()[1]
            await asyncio.sleep(FETCH_S)
            if path.endswith(b"7") and path not in _refused:
                _refused.add(path)
                writer.write(b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n")
            else:
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\n" + b"x" * 1000)
    except (asyncio.IncompleteReadError, ConnectionError, RuntimeError):
        writer.close()


async def main() -> None:
    server = await asyncio.start_server(_serve, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(main())
