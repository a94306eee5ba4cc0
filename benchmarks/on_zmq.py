"""Bare pyzmq and msgpack over ipc, one message a frame: direct, or relayed by one Python ROUTER.

A frame is [recipient, kind, payload]. The recipient is a small integer, so it is the frame's second byte and
the relay decodes nothing. Nothing is stored, acknowledged or validated.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgpack
import zmq
from work import WINDOW, Item, System, Tally, expect, item

FORK = multiprocessing.get_context("fork")
CALLER = 100
MORE = int(zmq.SNDMORE)  # pyzmq is slower with the enum


def _socket(context: zmq.Context[Any], kind: int) -> zmq.Socket[bytes]:
    socket = context.socket(kind)
    socket.hwm = socket.linger = 0  # no high-water mark, at which a ROUTER would drop
    socket.reconnect_ivl = 1
    return socket


def _relay(scratch: Path) -> None:
    router = _socket(zmq.Context(), zmq.ROUTER)
    router.router_handover = 1
    router.bind(f"ipc://{scratch}/relay")
    recv, send = router.recv, router.send
    while True:
        recv()
        frame = recv()
        send(frame[1:2], MORE)
        send(frame)


def _plug(
    scratch: Path, relayed: bool, name: int, onward: int
) -> tuple[Callable[[], bytes], Callable[[bytes], Any]]:
    """How `name` receives, and how it sends to `onward`."""
    context = zmq.Context()
    if relayed:
        dealer = _socket(context, zmq.DEALER)
        dealer.identity = bytes([name])
        dealer.connect(f"ipc://{scratch}/relay")
        return dealer.recv, dealer.send
    inbox, outbox = _socket(context, zmq.PULL), _socket(context, zmq.PUSH)
    inbox.bind(f"ipc://{scratch}/{name}")
    outbox.connect(f"ipc://{scratch}/{onward}")
    return inbox.recv, outbox.send


def _serve(scratch: Path, relayed: bool, name: int, onward: int) -> None:
    recv, send = _plug(scratch, relayed, name, onward)
    pack, unpack, seen = msgpack.Packer().pack, msgpack.unpackb, Tally()
    send(pack((onward, "up", None)))
    while True:
        _, kind, payload = unpack(recv())
        if onward != CALLER or kind in ("echo", "up"):
            send(pack((onward, kind, payload)))
        elif kind == "take":
            seen.add(payload["seq"])
        else:
            send(pack((onward, kind, seen.take() if kind == "tally" else os.getpid())))


def _keep(scratch: Path, relayed: bool, name: int, onward: int) -> None:
    """Fork an actor, and another the moment it dies."""
    gc.freeze()
    while True:
        if (pid := os.fork()) == 0:
            try:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                _serve(scratch, relayed, name, onward)
            finally:
                os._exit(1)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            os.waitpid(pid, 0)
        except KeyboardInterrupt:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            return


class Zmq(System):
    def __init__(self, scratch: Path, stages: int, relayed: bool) -> None:
        self.processes: list[Any] = []
        self.pack = msgpack.Packer().pack
        if relayed:
            self._fork(_relay, scratch)
        self.recv, self.send = _plug(scratch, relayed, CALLER, 1)
        # A ROUTER drops frames for a peer that has not joined, so each joins before the one that sends to it.
        if relayed:
            self.send(self.pack((CALLER, "up", None)))
            self._await_up()
        for name in range(stages, 0, -1):
            self._fork(_keep, scratch, relayed, name, CALLER if name == stages else name + 1)
            self._await_up()

    def _fork(self, target: Callable[..., None], *args: Any) -> None:
        self.processes.append(FORK.Process(target=target, args=args))
        self.processes[-1].start()

    def _await_up(self) -> None:
        expect("greeting", msgpack.unpackb(self.recv())[1], "up")

    def _ask(self, kind: str, payload: Item | None = None) -> Any:
        self.send(self.pack((1, kind, payload)))
        return msgpack.unpackb(self.recv())[2]

    def send_all(self, count: int) -> tuple[int, int]:
        send, pack = self.send, self.pack
        for seq in range(count):
            send(pack((1, "take", item(seq))))
        return tuple(self._ask("tally"))

    def call(self, payload: Item) -> Item:
        return self._ask("echo", payload)

    def call_all(self, count: int) -> tuple[int, int]:
        send, recv, pack, unpack, seen = self.send, self.recv, self.pack, msgpack.unpackb, Tally()
        for seq in range(count):
            if seq >= WINDOW:
                seen.add(unpack(recv())[2]["seq"])
            send(pack((1, "echo", item(seq))))
        while seen.count < count:
            seen.add(unpack(recv())[2]["seq"])
        return seen.take()

    def pid(self) -> int:
        return self._ask("pid")

    def pid_after_kill(self) -> int:
        self._await_up()
        return self.pid()

    def close(self) -> None:
        for process in self.processes:
            process.terminate()
            process.join()
