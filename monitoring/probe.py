"""Ask a node how it is, and give up in time if it does not say."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import bulkheads
from bulkheads import Node, NodeDown, Stats, Status

T = TypeVar("T")

Target = Node | str | os.PathLike[str]
"""A handle, or a state directory in which a node may or may not be running."""


def state_dir_of(target: Target) -> Path:
    if not isinstance(target, Node | str | os.PathLike):
        raise TypeError(f"{target!r:.80} must be a Node, or the path of a state directory.")
    return target.state_dir if isinstance(target, Node) else Path(target).absolute()


def check_seconds(value: float, key: str) -> float:
    if isinstance(value, bool) or not (isinstance(value, int | float) and 0 < value < 1e9):
        raise ValueError(f"{key}={value!r:.80} must be a number of seconds, over 0.")
    return value


async def look(target: Target, timeout_s: float) -> tuple[Stats, dict[str, Status]]:
    """Raises `NodeDown` if there is no node, or if it takes longer than `timeout_s` to answer."""
    async with contextlib.AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(timeout_s):
                if not isinstance(target, Node):
                    joined = await bulkheads.aconnect(state_dir_of(target), wait_s=0)
                    target = await stack.enter_async_context(joined)
                return await target.astats(), await target.astatus()
        except TimeoutError:
            raise NodeDown(f"The supervisor process did not answer within {timeout_s:.3g} s.") from None


def run(work: Coroutine[Any, Any, T]) -> T:
    """In a thread of its own, since the caller's may have an event loop."""
    with ThreadPoolExecutor(1, "bulkheads-probe") as pool:
        return pool.submit(asyncio.run, work).result()
