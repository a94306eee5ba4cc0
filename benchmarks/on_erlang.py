"""Erlang/OTP between two VMs, which find each other on a port of loopback and need no epmd."""

from __future__ import annotations

import secrets
import socket
import subprocess
from pathlib import Path

from work import SMALL, Item, System


class Erlang(System):
    def __init__(self, scratch: Path, stages: int) -> None:
        subprocess.run(["erlc", "-o", scratch, Path(__file__).with_name("peer_bench.erl")], check=True)
        (scratch / "inetrc").write_text("{lookup, [file]}.\n")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = str(probe.getsockname()[1])
        common = ["erl", "-noshell", "-pa", str(scratch), "-setcookie", secrets.token_hex(16)]
        common += ["-start_epmd", "false", "-erl_epmd_port", port, "-kernel", "inetrc", '"inetrc"']
        common += ["-kernel", "inet_dist_use_interface", "{127,0,0,1}"]

        def start(*words: str) -> subprocess.Popen[str]:
            pipe = subprocess.PIPE
            return subprocess.Popen([*common, *words], stdin=pipe, stdout=pipe, text=True, cwd=scratch)

        self._server = start("-name", "sink@127.0.0.1", "-s", "peer_bench", "server")
        assert self._server.stdout and self._server.stdout.readline() == "up\n"
        self._client = start(
            *("-name", "client@127.0.0.1", "-dist_listen", "false"),
            *("-s", "peer_bench", "client", "sink@127.0.0.1"),
        )
        self.send_all(1)

    def _run(self, command: str, count: int, text: str = SMALL) -> list[int]:
        assert self._client.stdout
        print(command, count, len(text), file=self._client.stdin, flush=True)
        return list(map(int, self._client.stdout.readline().split()))

    def send_all(self, count: int) -> tuple[int, int]:
        seen, total = self._run("send", count)
        return seen, total

    def call_all(self, count: int) -> tuple[int, int]:
        seen, total = self._run("call", count)
        return seen, total

    def time_calls(self, count: int, text: str) -> list[float]:
        return [took / 1e9 for took in self._run("time", count, text)]

    def call(self, payload: Item) -> Item:
        raise NotImplementedError("its calls are made and timed inside its VM")

    def pid(self) -> int:
        return self._server.pid

    def close(self) -> None:
        for process in (self._client, self._server):
            process.communicate(timeout=10)
