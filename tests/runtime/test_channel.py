from __future__ import annotations

import socket
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest

from bulkheads.protocols.control_frames import Log, ToHost, Up
from bulkheads.runtime.system.channel import Channel

Pair = tuple[Channel[ToHost], Channel[ToHost]]
LARGE = Log(20, "x" * 5_000_000, "large")


@pytest.fixture
def pair() -> Iterator[Pair]:
    left, right = socket.socketpair()
    with left, right:
        yield Channel(left, ToHost), Channel(right, ToHost)


def test_notes_arrive_in_order(pair: Pair) -> None:
    left, right = pair
    notes = [Up(), Log(20, "hello", "a"), Up()]
    for note in notes:
        left.send(note)
    assert left.pending == 0
    assert right.receive() == notes
    assert right.receive() == []
    assert not right.closed


def test_a_note_is_received_only_once_it_is_whole() -> None:
    left, right = socket.socketpair()
    with left, right:
        channel: Channel[ToHost] = Channel(right, ToHost)
        channel.send(Log(20, "hello", "a"))
        wire = left.recv(1000)
        for byte in wire[:-1]:
            left.send(bytes([byte]))
            assert channel.receive() == []
        left.send(wire[-1:] + wire[:-1])
        left.close()
        assert channel.receive() == [Log(20, "hello", "a")]
        assert channel.closed


def test_waiting_flushes_so_two_large_senders_do_not_deadlock(pair: Pair) -> None:
    def exchange(channel: Channel[ToHost]) -> list[ToHost]:
        notes = channel.wait(None)
        channel.finish(None)
        return notes

    for channel in pair:
        channel.send(LARGE)
        assert channel.pending > 0
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(exchange, pair)) == [[LARGE], [LARGE]]


def test_waits_give_up_at_their_timeout(pair: Pair) -> None:
    left, _ = pair
    left.send(LARGE)
    assert left.wait(0) == left.wait(0.01) == []
    left.finish(0.01)
    assert left.pending > 0
    assert not left.closed


def test_the_last_words_of_a_dead_peer_are_still_received(pair: Pair) -> None:
    left, right = pair
    left.send(LARGE)
    right.send(Up())
    right.close()
    left.send(Up())
    left.finish(None)
    assert (left.pending, left.closed) == (0, False)
    assert left.wait(None) == [Up()]
    assert left.wait(None) == []
    assert left.closed


def test_a_closed_channel_is_inert(pair: Pair) -> None:
    left, _ = pair
    left.close()
    left.send(Up())
    left.finish(None)
    assert left.wait(None) == []


def test_a_dead_peer_raises_no_sigpipe() -> None:
    program = """if True:
        import signal, socket
        from bulkheads.protocols.control_frames import ToHost, Up
        from bulkheads.runtime.system.channel import Channel
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        left, right = socket.socketpair()
        channel = Channel(left, ToHost)
        right.close()
        channel.send(Up())
    """
    subprocess.run([sys.executable, "-c", program], check=True)
