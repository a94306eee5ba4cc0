"""Time, chance and sockets."""

import hashlib
import heapq
import itertools
import random
from collections import Counter, deque


class Violation(AssertionError):
    def __init__(self, promise, text):
        super().__init__(f"{promise}: {text}")
        self.promise = promise


def require(condition, promise, text):
    if not condition:
        raise Violation(promise, text)


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.wall_offset = 1.8e9
        self.seen = Counter()
        """The faults and rare paths that really occurred."""
        self.digest = hashlib.blake2b()
        """Of when each frame arrived."""
        self._events = []
        self._tickets = itertools.count()

    @property
    def wall(self):
        return self.now + self.wall_offset

    def after(self, seconds, action, *args):
        heapq.heappush(self._events, (self.now + seconds, next(self._tickets), action, args))

    def run(self, seconds, until=lambda: False):
        """True if `until` came true in time."""
        end = self.now + seconds
        while not until():
            if not self._events or self._events[0][0] > end:
                self.now = end
                return False
            self.now, _, action, args = heapq.heappop(self._events)
            action(*args)
        return True

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def new_origin(self):
        return f"{self.random.getrandbits(48):012x}"


class Wire:
    """One direction of one socket. It keeps its own order, and none with any other."""

    def __init__(self, world, receive):
        self._world = world
        self._receive = receive
        self._flying = deque()
        self._busy_until = 0.0
        self.open = True

    def send(self, item):
        if self.open:
            world = self._world
            delay_s = world.random.uniform(0, 0.02 if world.chance(0.05) else 0.0003)
            self._busy_until = max(self._busy_until, world.now + delay_s)
            self._flying.append(item)
            world.after(self._busy_until - world.now, self._arrive)

    def _arrive(self):
        if self._flying:
            self._world.digest.update(repr(self._world.now).encode())
            self._receive(self._flying.popleft())

    def cut(self):
        """The sender has died, and some of its last frames die with it."""
        self.open = False
        for _ in range(self._world.random.randint(0, len(self._flying))):
            self._flying.pop()
            self._world.seen["lost_frame"] += 1
