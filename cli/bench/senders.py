"""Senders as processes of their own, since threads would share one interpreter lock."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from bulkheads import BulkheadsError, connect

from .plan import BenchPlan
from .sender import LoadSender, SenderReport

_PROGRESS_S = 0.2


def run_senders(
    plan: BenchPlan, state_dir: Path, progress: Callable[[int], None]
) -> tuple[float, list[SenderReport]]:
    """Start the senders, let them all go at once, and return that time and their reports."""
    with contextlib.ExitStack() as stack:
        lines = [_launch(stack) for _ in range(plan.senders)]
        for number, line in enumerate(lines):
            line.send((plan, state_dir, number))
        for line in lines:
            _receive(line)
        start_at = time.monotonic() + 0.02
        for line in lines:
            line.send(start_at)
        counts = dict.fromkeys(lines, 0)
        reports = []
        while lines:
            ready = wait(lines)
            for line in [line for line in lines if line in ready]:
                if isinstance(news := _receive(line), SenderReport):
                    reports.append(news)
                    lines.remove(line)
                else:
                    counts[line] = news
            progress(sum(counts.values()))
        return start_at, reports


def _launch(stack: contextlib.ExitStack) -> Connection[Any, Any]:
    ours, theirs = Pipe()
    stack.enter_context(ours)
    with theirs:
        code = f"import {__name__} as senders; senders.serve({theirs.fileno()})"
        # In a session of its own, so that Ctrl-C reaches only the command, which then ends it.
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", code], pass_fds=[theirs.fileno()], start_new_session=True
        )
    stack.enter_context(process)
    stack.callback(process.kill)
    return ours


def _receive(line: Connection[Any, Any]) -> Any:
    try:
        news = line.recv()
    except (EOFError, ConnectionError):
        raise BulkheadsError("A sender's process ended before it had reported.") from None
    if isinstance(news, str):
        raise BulkheadsError(f"A sender could not begin: {news}")
    return news


def serve(descriptor: int) -> None:
    """A sender's process. It sends None once ready, then counts, then its report; or else why it cannot."""
    line: Connection[Any, Any] = Connection(descriptor)
    try:
        plan, state_dir, number = line.recv()
        try:
            sender = LoadSender(connect(state_dir, wait_s=0), plan, number)
            sender.warm_up()
        except BulkheadsError as error:
            line.send(str(error))
            return
        line.send(None)
        start_at = line.recv()
        time.sleep(max(0, start_at - time.monotonic()))
        sending = threading.Thread(target=sender.run, args=[start_at], daemon=True)
        sending.start()
        while sending.is_alive():
            line.send(sender.report.sent.count)
            sending.join(_PROGRESS_S)
        line.send(sender.report)
    except (EOFError, ConnectionError):
        os._exit(1)  # the command has gone, so the load must end at once
