"""One piece of waiting work on one system, in this process. It prints its figures as JSON.

Memory is the highest total PSS of this process and all that it has started.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import statistics
import sys
import time
from collections.abc import Awaitable, Callable

import psutil

FETCHES, IN_FLIGHT, CHATS, SLEEPERS = 5000, 200, 1000, 10_000
MODEL = "claude-sonnet-5-5"

Figures = dict[str, float]


def memory_mb() -> float:
    total = 0
    for process in (me := psutil.Process(), *me.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 2**20


async def measured(work: Awaitable[Figures]) -> Figures:
    began, task, most = time.monotonic(), asyncio.ensure_future(work), 0.0
    while not (await asyncio.wait([task], timeout=1))[0]:
        most = max(most, await asyncio.to_thread(memory_mb))
    return {"total_s": time.monotonic() - began, "memory_mb": max(most, memory_mb())} | task.result()


async def fetches(fetch: Callable[[int], Awaitable[int]]) -> Figures:
    assert await asyncio.gather(*map(fetch, range(FETCHES))) == [1000] * FETCHES
    return {}


async def chats(first_token_s: Callable[[int], Awaitable[float]]) -> Figures:
    waits_s = await asyncio.gather(*map(first_token_s, range(CHATS)))
    return {"p95_first_token_s": statistics.quantiles(waits_s, n=20)[-1]}


async def fetches_on_asyncio(url: str, _: str) -> Figures:
    import aiohttp

    places = asyncio.Semaphore(IN_FLIGHT)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def fetch(number: int) -> int:
            while True:
                async with places, session.get(f"{url}/asyncio/{number}") as response:
                    if response.status != 503:
                        return len(await response.read())
                await asyncio.sleep(0.1)

        return await measured(fetches(fetch))


async def fetches_on_bulkheads(url: str, state_dir: str) -> Figures:
    from bulkheads import Child, Supervisor, astart

    tree = Supervisor("root", [Child("a", "fetcher:Fetcher", concurrency=IN_FLIGHT)])
    async with await astart(tree, state_dir=state_dir) as node:
        ref = node.ref("a")
        return await measured(fetches(lambda number: ref.acall("fetch", f"{url}/bulkheads/{number}")))


async def chats_on_asyncio(url: str, _: str) -> Figures:
    import anthropic

    client, histories = anthropic.AsyncAnthropic(), {}

    async def chat(number: int) -> float:
        first_at, history = 0.0, histories.setdefault(number, [])
        history.append({"role": "user", "content": "Hello"})
        async with client.messages.stream(model=MODEL, max_tokens=1000, messages=history) as stream:
            async for _ in stream.text_stream:
                first_at = first_at or time.monotonic()
            history.append({"role": "assistant", "content": await stream.get_final_text()})
        return first_at - began

    began = time.monotonic()
    await chat(-1)
    began = time.monotonic()
    return await measured(chats(chat))


async def chats_on_bulkheads(url: str, state_dir: str) -> Figures:
    from bulkheads import Child, Supervisor, astart

    child = Child("a", "bulkheads.agents:ChatAgent", keyed=True, concurrency=CHATS + 1)
    async with await astart(Supervisor("root", [child]), state_dir=state_dir) as node:

        async def chat(number: int) -> float:
            first_at = 0.0
            async for _ in (stream := node.ref("a", str(number)).astream("run", "Hello")):
                first_at = first_at or time.monotonic()
            assert stream.result.count("word") == 30
            return first_at - began

        began = time.monotonic()
        await chat(-1)
        began = time.monotonic()
        return await measured(chats(chat))


async def sleepers_on_asyncio(url: str, _: str) -> Figures:
    before = memory_mb()
    tasks = [asyncio.create_task(asyncio.sleep(100)) for _ in range(SLEEPERS)]
    await asyncio.sleep(0)
    return {"in_flight": len(tasks), "kb_each": (memory_mb() - before) * 1024 / SLEEPERS}


async def sleepers_on_bulkheads(url: str, state_dir: str) -> Figures:
    from bulkheads import Child, Supervisor, astart

    child = Child("a", "sleeper:Sleeper", concurrency=SLEEPERS + 1)
    async with await astart(Supervisor("root", [child]), state_dir=state_dir) as node:
        ref = node.ref("a")
        await ref.acall("count")
        before, began = memory_mb(), time.monotonic()
        for _ in range(SLEEPERS):
            ref.send("sleep", 100)
        while (count := await ref.acall("count")) < SLEEPERS and time.monotonic() - began < 30:
            await asyncio.sleep(0.1)
        return {"in_flight": count, "kb_each": (memory_mb() - before) * 1024 / SLEEPERS}


if __name__ == "__main__":
    name, url, state_dir = sys.argv[1:]
    for variable in [key for key in os.environ if key.startswith("ANTHROPIC_") or "proxy" in key.lower()]:
        del os.environ[variable]
    os.environ.update(ANTHROPIC_API_KEY="dummy-key", ANTHROPIC_BASE_URL=url)
    print(json.dumps(asyncio.run(globals()[name](url, state_dir))))
