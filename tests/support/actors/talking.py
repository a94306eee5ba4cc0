"""An actor that runs the code that it is sent, for the tests of logging."""

import ctypes
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading

from bulkheads import Actor, handler

log = logging.getLogger("shop.till")
SCOPE = {each.__name__: each for each in (ctypes, logging, multiprocessing, os, signal, subprocess, sys)}


def in_pool(number):
    log.warning("pool %d", number)


class Talker(Actor):
    def __init__(self) -> None:
        log.info("born")

    @handler
    def run(self, code: str) -> list:
        exec(textwrap.dedent(code), SCOPE | {"log": log, "in_pool": in_pool, "threading": threading})
        return [os.getpid(), self.ctx.message.trace_id, self.ctx.message.id]
