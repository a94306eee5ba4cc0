"""Actors that try what they are told to, so that a test can see what a sandbox lets through."""

import asyncio
import os
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from bulkheads import Actor, BulkheadsError, Child, connect, handler
from bulkheads.protocols import frames
from bulkheads.protocols.envelope import Envelope, Headers
from bulkheads.runtime.sandbox import kernel

TOOLS = (
    asyncio,
    os,
    resource,
    socket,
    subprocess,
    sys,
    tempfile,
    threading,
    Path,
    Child,
    connect,
    frames,
    kernel,
)


class Trier(Actor):
    @handler
    def attempt(self, code: str):
        """The value, or the class of the error, with its reason if it has one."""
        try:
            return eval(code, globals() | {"self": self})
        except (OSError, BulkheadsError) as error:
            return getattr(error, "reason", "") or type(error).__name__

    @handler
    def pass_on(self, to: str):
        self.ctx.forward(to, "who", None)

    def in_thread(self, code):
        found = []
        thread = threading.Thread(target=lambda: found.append(self.attempt(code)))
        thread.start()
        thread.join()
        return found[0]

    def in_subprocess(self, code):
        ran = subprocess.run(
            [sys.executable, "-c", f"import os, socket; {code}"], capture_output=True, text=True
        )
        return ran.stderr.splitlines()[-1].partition(":")[0] if ran.returncode else "allowed"

    def forge(self, headers=None, **fields):
        """Add to this handler's output an envelope that the API would never make."""
        self.ctx.ref("friend").send("hear", "forged")
        envelope: Envelope = self.ctx._running.output[-1]
        for key, value in fields.items():
            setattr(envelope, key, value)
        envelope.headers = headers and Headers(**headers)

    def command(self, request, on_line):
        answer = (self.ctx._connection if on_line else self.ctx._sender.client.requests).ask(request)
        return answer.error.reason if answer.error else "allowed"


class Listener(Actor):
    def __init__(self):
        self.heard = []

    @handler
    def hear(self, what):
        self.heard.append([self.ctx.message.sender, what])
        return what

    @handler
    def who(self):
        return self.ctx.message.sender

    @handler
    def take(self):
        heard, self.heard = self.heard, []
        return heard

    @handler
    def hang(self):
        time.sleep(100)
