"""One-way throughput between two nodes, beside bare nats-py on the same NATS server."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import msgpack
import nats
from nats.js.api import DiscardPolicy, RetentionPolicy
from on_bulkheads import Sink, chain, send_all, tree
from work import Figures, Setup, Tally, expect, item, rate

from bulkheads import Child, Cluster, Node, start

_PAIRS = 3
_CALLS = 200


@contextlib.contextmanager
def _server(program: str, folder: Path) -> Iterator[str]:
    places = ["--store_dir", str(folder / "nats"), "--ports_file_dir", str(folder)]
    with subprocess.Popen([program, "--jetstream", "-a", "127.0.0.1", "-p", "-1", *places]) as process:
        try:
            while not (found := "".join(path.read_text() for path in folder.glob("*.ports"))):
                expect("the server's exit status", process.poll(), None)
                time.sleep(0.01)
            yield json.loads(found)["nats"][0]
        finally:
            process.kill()


def _fetch(url: str, name: str, batch: int, pipe: Connection) -> None:
    async def fetch() -> None:
        client = await nats.connect(url)
        messages, seen = await client.jetstream().pull_subscribe(name, "sink"), Tally()
        pipe.send("ready")
        while True:
            with contextlib.suppress(TimeoutError):
                for message in await messages.fetch(batch, timeout=200 if batch == 1 else 0.05):
                    if message.data:
                        seen.add(msgpack.unpackb(message.data)["seq"])
                    else:
                        pipe.send(seen.take())
                    await message.ack()

    asyncio.run(fetch())


@contextlib.contextmanager
def _bare(url: str, batch: int) -> Iterator[Callable[[int], tuple[int, int]]]:
    """One process publishes while another fetches and acknowledges: one by one, or many at a time."""
    name = f"bare-{batch}"
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()

    async def publish(count: int) -> tuple[int, int]:
        for seq in range(count):
            await (js.publish if batch == 1 else js.publish_async)(name, msgpack.packb(item(seq)))
        await js.publish_async_completed()
        await js.publish(name, b"")
        return pipe.recv()

    with asyncio.Runner() as runner:
        client = runner.run(nats.connect(url))
        js = client.jetstream()
        runner.run(js.add_stream(name=name, retention=RetentionPolicy.WORK_QUEUE, discard=DiscardPolicy.NEW))
        (sink := context.Process(target=_fetch, args=(url, name, batch, theirs))).start()
        try:
            pipe.recv()
            yield lambda count: runner.run(publish(count))
        finally:
            sink.kill()
            runner.run(client.close())


def _pool_all(node: Node, worker: Node, count: int) -> tuple[int, int]:
    pool = node.ref("worker")
    for seq in range(count):
        pool.send("take", item(seq))
    node.drain()
    return tuple(worker.ref("worker@b").call("tally"))


def one_way(setup: Setup) -> Figures:
    """They take turns. Without nats-server there are no figures."""
    if (program := shutil.which("nats-server", path=f"{os.environ['PATH']}:/usr/sbin")) is None:
        return {}
    with _server(program, setup.scratch) as url, _bare(url, 1) as bare, _bare(url, 250) as batched:
        here = Cluster(node="a", servers=url, pools=["worker"])
        there = Cluster(node="b", servers=url, pools=["worker"], expose=["actor-0"])
        with (
            start(
                tree([*chain(1), Child("worker", Sink)]), state_dir=setup.scratch / "b", cluster=there
            ) as b,
            start(tree([]), state_dir=setup.scratch / "a", cluster=here) as a,
        ):
            ref, latencies = a.ref("actor-0@b"), []
            runs = {
                "rate": functools.partial(send_all, ref),
                "bare_rate": bare,
                "batched_rate": batched,
                "pool_rate": functools.partial(_pool_all, a, b),
            }
            turns = range(1 if setup.quick else _PAIRS)
            rates = [{key: rate(run, 2 * setup.seconds) for key, run in runs.items()} for _ in turns]
            for seq in range(_CALLS):
                began = time.perf_counter()
                expect("reply", ref.call("echo", item(seq)), item(seq))
                latencies.append(time.perf_counter() - began)
    medians = {key: statistics.median(turn[key] for turn in rates) for key in runs}
    return medians | {"p50_us": statistics.median(latencies) * 1e6}
