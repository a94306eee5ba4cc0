"""A skipped step makes its edits to the state again: alone, beside other tasks, and after other messages."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import random
import threading
import time
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np
import pytest
import support.values
from pydantic import BaseModel, Field
from support import sized

from bulkheads import Actor, CallFailed, Child, Park, Reject, Retry, Supervisor, handler, upgrades
from bulkheads.protocols import codec, frames
from bulkheads.runtime.worker.edits.format import Edits
from bulkheads.runtime.worker.edits.recorder import Recorder
from bulkheads.runtime.worker.edits.replay import EditReplay, field_of
from bulkheads.runtime.worker.edits.source import WriteIntent


class Job(BaseModel):
    name: str
    tries: int = 0
    is_done: bool = False


@dataclasses.dataclass(slots=True)
class Totals:
    cents: int = 0


class Limits(BaseModel, frozen=True):
    used: int = 0
    most: int = 0


class Books(BaseModel, arbitrary_types_allowed=True):
    n: int = 0
    last: int = 0
    cost: float = 0
    money: Decimal = Decimal(0)
    text: str = ""
    status: str = "new"
    lines: list[str] = []
    recent: deque[str] = deque(["old"], maxlen=2)
    tags: set[str] = set()
    counts: dict[str, int] = {}
    words: Counter[str] = Counter()
    by_user: dict[str, list[str]] = Field(default_factory=lambda: defaultdict(list))
    jobs: list[Job] = []
    done: list[Job] = []
    by_id: dict[str, Job] = {}
    totals: Totals = Field(default_factory=Totals)
    limits: Limits = Limits()
    slots: list[int] = [5, 6]
    current: Job | None = None
    weights: Any = None

    def count(self):
        self.n += 1


def bump(books):
    books.n += 1


class Clerk(Actor):
    state: Books

    @handler
    def wait(self, call: tuple[str, str]):
        change, who = call
        self.ctx.step("change", lambda: getattr(self, change)(who))
        if not self.ctx.approval("Go on?"):
            raise Reject("refused")

    @handler
    def now(self, call: tuple[str, str]):
        getattr(self, call[0])(call[1])

    def add(self, who):
        self.state.n += 1

    def add_long(self, who):
        self.state.n = self.state.n + 1

    def add_by_method(self, who):
        self.state.count()

    def add_by_function(self, who):
        bump(self.state)

    def add_from_afar(self, who):
        support.values.add_one(self.state)

    def add_by_alias(self, who):
        n = self.state.n
        self.state.n = n + 1

    def spend(self, who):
        state = self.state
        state.cost = round(state.cost + 0.25, 2)
        state.money -= Decimal("0.1")
        state.totals.cents += 5
        state.limits = state.limits.model_copy(update={"used": state.limits.used + 1})

    def note(self, who):
        self.state.text += who
        self.state.lines.append(who)
        self.state.recent.append(who)
        self.state.tags.add(who)

    def note_anew(self, who):
        self.state.lines = [*self.state.lines, who]
        self.state.tags = self.state.tags | {who}

    def tally(self, who):
        self.state.counts["all"] = self.state.counts.get("all", 0) + 1
        self.state.counts[who] = 7
        self.state.words.update(["all"])
        self.state.by_user["all"].append(who)

    def draw(self, who):
        counts = self.state.counts
        counts["stock"] = counts.get("stock", 100) - 3
        if "sold" not in counts:
            counts["sold"] = 0
        counts["sold"] += 3
        self.state.slots[1] += 1

    def choose(self, who):
        self.state.lines = [who]

    def choose_for_all(self, who):
        self.state.by_id["all"] = Job(name=who)

    def move(self, who):
        self.state.limits = Limits(used=1) if who == "a" else Limits(most=1)

    def merge_in(self, who):
        counts = Counter()
        counts["all"] += ord(who)
        self.state.counts.update(counts)

    def shift(self, who):
        if who == "a":
            self.state.slots.insert(0, 9)
        else:
            self.state.slots[1] += 100

    def flag(self, who):
        self.state.status = "busy"

    def hire(self, who):
        self.state.jobs.append(Job(name=who))

    def fire(self, who):
        self.state.jobs.pop(0)

    def try_last(self, who):
        self.state.jobs[-1].tries += 1

    def assign(self, who):
        self.state.n += 1
        self.state.last = ord(who)

    def assign_the_same(self, who):
        self.state.last = 1

    def assign_a_sum(self, who):
        self.state.counts["last"] = len(self.state.lines) + ord(who)

    def raise_the_mark(self, who):
        self.state.last = max(self.state.last, ord(who))

    def double(self, who):
        self.state.n = 2 * (self.state.n + 1)

    def rename(self, who):
        self.state.status = who


def two_wait(harness, change, *, approves=True):
    node = harness(Clerk)
    replies = [node.ref("clerk").submit("wait", (change, who)) for who in "ab"]
    first, second = node.approvals()
    node.restart("clerk")
    (node.approve if approves else node.reject)(first.id)
    node.approve(second.id)
    return node, replies


@pytest.mark.parametrize(
    ("change", "fields"),
    [
        *(
            (name, {"n": 2})
            for name in (
                "add",
                "add_long",
                "add_by_method",
                "add_by_function",
                "add_from_afar",
                "add_by_alias",
            )
        ),
        ("spend", {"cost": 0.5, "money": Decimal("-0.2"), "totals": Totals(10), "limits": Limits(used=2)}),
        ("note", {"text": "ab", "lines": ["a", "b"], "recent": deque("ab"), "tags": {"a", "b"}}),
        ("note_anew", {"lines": ["a", "b"], "tags": {"a", "b"}}),
        (
            "tally",
            {"counts": {"all": 2, "a": 7, "b": 7}, "words": {"all": 2}, "by_user": {"all": ["a", "b"]}},
        ),
        ("draw", {"counts": {"stock": 94, "sold": 6}, "slots": [5, 8]}),
        ("flag", {"status": "busy"}),
    ],
)
def test_two_parked_steps_both_count(harness, change, fields):
    node, replies = two_wait(harness, change)
    assert [reply.result() for reply in replies] == [None, None]
    assert node.state("clerk") == Books(**fields)


def test_a_message_that_fails_leaves_nothing_of_its_step(harness):
    node, (first, second) = two_wait(harness, "add", approves=False)
    assert (first.exception().reason, second.result(), node.state("clerk").n) == ("rejected", None, 1)


@pytest.mark.parametrize(
    ("change", "path", "fields"),
    [
        ("assign", "last", {"n": 1, "last": 97}),
        ("assign_the_same", "last", {"last": 1}),
        ("assign_a_sum", "counts.last", {"counts": {"last": 97}}),
        ("raise_the_mark", "last", {"last": 97}),
        ("double", "n", {"n": 2}),
        ("choose", "lines", {"lines": ["a"]}),
        ("choose_for_all", "by_id.all", {"by_id": {"all": Job(name="a")}}),
        ("move", "limits", {"limits": Limits(used=1)}),
        ("merge_in", "counts.all", {"counts": {"all": 97}}),
        ("shift", r"slots\[1\]", {"slots": [9, 5, 6]}),
        ("rename", "status", {"status": "a"}),
    ],
)
def test_what_both_assigned_is_neither_summed_nor_overwritten(harness, change, path, fields):
    node, (first, second) = two_wait(harness, change)
    first.result()
    with pytest.raises(CallFailed, match=rf"state_conflict.* state\.{path}, which another message"):
        second.result()
    assert node.state("clerk") == Books(**fields)


def test_an_item_is_found_again_in_a_list_that_has_changed(harness):
    node = harness(Clerk)
    clerk = node.ref("clerk")
    for who in "ab":
        clerk.call("now", ("hire", who))
    reply = clerk.submit("wait", ("try_last", ""))
    for change in ("fire", "hire", "hire"):
        clerk.call("now", (change, "c"))
    node.approve(node.approvals()[0].id)
    reply.result()
    assert [(job.name, job.tries) for job in node.state("clerk").jobs] == [("b", 1), ("c", 0), ("c", 0)]


def test_two_steps_do_not_take_one_item_and_remove_two(harness):
    node = harness(Clerk)
    for who in "ab":
        node.ref("clerk").call("now", ("hire", who))
    first, second = (node.ref("clerk").submit("wait", ("fire", "")) for _ in range(2))
    for approval in node.approvals():
        node.approve(approval.id)
    assert (first.result(), second.exception().reason) == (None, "state_conflict")
    assert node.state("clerk").jobs == [Job(name="b")]


class Lone(Actor):
    """Each handler is run to its end, and then once more."""

    state: Books

    def again(self):
        if self.ctx.message.attempt == 1:
            raise Retry(after_s=0)

    @handler
    def stamps(self):
        self.state.cost = time.time()
        self.state.lines.append(uuid.uuid4().hex)
        self.ctx.step("stamp", lambda: (setattr(self.state, "cost", 1.5), self.state.lines.append("step")))
        del self.state.lines[0]
        self.again()

    @handler
    def fresh_keys(self):
        job = self.state.by_id[key := uuid.uuid4().hex] = Job(name="a")
        self.ctx.step("do", lambda: setattr(job, "is_done", True))
        self.state.done.append(self.state.by_id.pop(key))
        self.again()

    @handler
    def raises_first(self):
        def flaky():
            self.state.lines.append("tried")
            assert len(self.state.lines) > 1

        def insist():
            with pytest.raises(AssertionError):
                self.ctx.step("flaky", flaky)
            self.ctx.step("flaky", flaky)

        self.ctx.step("insist", insist)
        self.again()

    @handler
    def takes_the_batch(self):
        self.state.lines += ["a", "b"]
        batch = self.state.lines
        self.ctx.step("take", lambda: setattr(self.state, "lines", []))
        self.state.text = "".join(batch)
        self.again()

    @handler
    def moves(self):
        def finish():
            job.is_done = True
            self.state.done.append(self.state.jobs.pop())

        self.state.jobs.append(job := Job(name="a"))
        self.ctx.step("finish", finish)
        job.tries += 1
        self.again()

    @handler
    def held_twice(self):
        def hire():
            self.state.jobs.append(job := Job(name="a"))
            self.state.by_id["a"] = job

        def try_it(job):
            job.tries += 1

        self.ctx.step("hire", hire)
        self.ctx.step("try a", lambda: try_it(self.state.by_id["a"]))
        self.state.done.append(self.state.by_id.setdefault("b", Job(name="b")))
        self.ctx.step("try b", lambda: try_it(self.state.by_id["b"]))
        self.again()

    @handler
    def made_outside(self):
        first, others = Job(name="a"), [Job(name="b")]
        self.state.current = Job(name="none")
        self.ctx.step("first", lambda: setattr(self.state, "current", first))
        self.ctx.step("others", functools.partial(self.state.jobs.extend, others))
        self.ctx.step("link", lambda: self.state.done.append(self.state.jobs[0]))
        first.tries += 1
        others[0].tries += 1
        self.again()

    @handler
    def called_again(self):
        def flaky():
            self.state.n += 1
            assert self.state.n == 3

        for _ in range(3):
            with contextlib.suppress(AssertionError):
                self.ctx.step("flaky", flaky)
        self.again()

    @handler
    def cache(self):
        counts = self.state.counts
        counts.update({"a": 1, "b": 2, (key := uuid.uuid4().hex): 3})
        self.ctx.step("pop", lambda: counts.pop(key))
        self.ctx.step("touch", lambda: counts.update(a=counts.pop("a")))
        del counts[next(iter(counts))]
        self.again()

    @handler
    def array(self):
        self.state.weights = np.zeros(2)
        self.ctx.step("fill", lambda: self.state.weights.fill(2))
        self.ctx.step("replace", lambda: setattr(self.state, "weights", self.state.weights + 1))
        self.state.cost, self.state.weights = float(self.state.weights.sum()), None
        self.again()

    @handler
    async def side_by_side(self):
        async def fetch(name, turns):
            for _ in range(turns):
                await asyncio.sleep(0)
            return name

        async def in_step(name, turns):
            self.state.by_user.setdefault("all", []).append(await fetch(name, turns))
            self.state.n += 1

        async def outside():
            lines = self.state.lines
            for turn in range(4):
                lines.append(await fetch(str(turn), 1))

        def step(name, turns):
            return self.ctx.astep(name, lambda: asyncio.wait_for(in_step(name, turns), 60))

        steps = [step("a", 1), step("b", 3)]
        await asyncio.gather(*(steps if self.ctx.message.attempt == 1 else steps[::-1]), outside())
        self.state.by_user["all"].sort()
        self.again()

    @handler
    async def one_unfinished(self):
        counted = asyncio.Event()

        async def slow():
            self.state.n += 1
            counted.set()
            if self.ctx.message.attempt == 1:
                await asyncio.Event().wait()

        async def quick():
            await counted.wait()
            self.state.n += 10

        unfinished = asyncio.create_task(self.ctx.astep("slow", slow))
        await self.ctx.astep("quick", quick)
        if self.ctx.message.attempt == 1:
            unfinished.cancel()
        await asyncio.wait([unfinished])
        self.again()

    @handler
    def in_threads(self):
        lock = threading.Lock()

        def count():
            with lock:
                self.state.n += 1

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda number: self.ctx.step(str(number), count), range(20)))
        self.again()


A_TRIED, B_TRIED = Job(name="a", tries=1), Job(name="b", tries=1)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("stamps", {"cost": 1.5, "lines": ["step"]}),
        ("fresh_keys", {"done": [Job(name="a", is_done=True)]}),
        ("raises_first", {"lines": ["tried", "tried"]}),
        ("takes_the_batch", {"text": "ab"}),
        ("moves", {"done": [Job(name="a", is_done=True, tries=1)]}),
        ("held_twice", {"jobs": [A_TRIED], "done": [B_TRIED], "by_id": {"a": A_TRIED, "b": B_TRIED}}),
        ("made_outside", {"current": A_TRIED, "jobs": [B_TRIED], "done": [B_TRIED]}),
        ("called_again", {"n": 3}),
        ("cache", {"counts": {"a": 1}}),
        ("array", {"cost": 6}),
        ("side_by_side", {"n": 2, "by_user": {"all": ["a", "b"]}, "lines": ["0", "1", "2", "3"]}),
        ("one_unfinished", {"n": 11}),
        ("in_threads", {"n": 20}),
    ],
)
def test_a_lone_message_counts_each_change_once(harness, kind, fields):
    node = harness(Lone)
    node.ref("lone").call(kind)
    assert node.state("lone") == Books(**fields)


@upgrades(lambda old: old | {"cost": old["cost"] / 100})
class BooksInEuros(Books):
    pass


class ClerkInEuros(Clerk):
    state: BooksInEuros


def test_an_edit_is_not_made_to_a_field_that_an_upgrade_has_changed(harness):
    node = harness(Clerk)
    node.ref("clerk").call("now", ("spend", ""))
    spent, added = (node.ref("clerk").submit("wait", (change, "")) for change in ("spend", "add"))
    node.reload(Supervisor("root", [Child("clerk", ClerkInEuros)]))
    for approval in node.approvals():
        node.approve(approval.id)
    assert "state.cost, which has another schema version now" in str(spent.exception())
    assert (added.result(), node.state("clerk").n) == (None, 1)


class Crawler(Actor):
    state: Books

    @handler
    def crawl(self, pages: int):
        def visit():
            self.state.jobs.append(Job(name="page"))
            self.state.text += "page"
            self.state.counts[str(number)] = 1

        for number in range(pages):
            self.ctx.step(f"{number:04}", visit)
        raise Park(until="never")


def test_a_step_stores_what_it_changed_and_no_more(harness):
    node = harness(Crawler)
    message_id = node.ref("crawler").send("crawl", 200)
    node.drain()
    sizes = [len(data) for name, data in sorted(node._node.journal.steps(message_id).items()) if "\t" in name]
    assert len(sizes) == 200 and max(sizes) < sizes[0] + 20


NEW_YEAR = datetime(2024, 1, 1, tzinfo=UTC)
EQUALS = [0, False, 0.0, -0.0, 1, True, Decimal("1.0"), Decimal("1.00"), 2]
EQUALS += [NEW_YEAR, NEW_YEAR.astimezone(timezone(timedelta(hours=9)))]


def random_value(chance, depth=0):
    makers = [
        lambda: chance.choice(EQUALS),
        lambda: chance.choice("abc"),
        lambda: None,
        lambda: {chance.randrange(3)},
        lambda: [random_value(chance, depth + 1) for _ in range(chance.randrange(4))],
        lambda: (random_value(chance, depth + 1),),
        lambda: deque([random_value(chance, depth + 1)], chance.choice([None, 2])),
        lambda: {key: random_value(chance, depth + 1) for key in chance.sample("abcd", 2)},
        lambda: OrderedDict(a=random_value(chance, depth + 1), b=0),
        lambda: Box(random_value(chance, depth + 1)),
        lambda: chance.choice([Slip, CheckedSlip])(**chance.choice([{}, {"held": None}, {"held": [0]}])),
    ]
    return chance.choice(makers[: 4 if depth > 2 else None])()


@dataclasses.dataclass
class Box:
    held: Any


class Slip(BaseModel):
    held: Any = None


class CheckedSlip(Slip, validate_assignment=True):
    pass


def exactly(value):
    """It tells apart what `==` does not."""
    if isinstance(value, Box | Slip):
        return type(value), exactly(value.held), getattr(value, "model_fields_set", None)
    if isinstance(value, dict | list | tuple | deque):
        return type(value), list(map(exactly, value.items() if isinstance(value, dict) else value))
    return sorted(map(repr, value)) if isinstance(value, set) else repr(value)


def containers_in(value):
    is_record = isinstance(value, Box | Slip)
    parts = [value.held] if is_record else value.values() if isinstance(value, dict) else value
    if is_record or isinstance(value, dict | list | deque | tuple):
        yield from [] if isinstance(value, tuple) else [value]
        for part in parts:
            yield from containers_in(part)
    elif isinstance(value, set):
        yield value


def change_at_random(chance, state):
    target, new = chance.choice(list(containers_in(state))), random_value(chance, 1)
    shared = chance.choice(list(containers_in(state)))
    if chance.random() < 0.1 and target is state and shared is not state and shared is not state["moved"]:
        state.setdefault(f"twin {len(state)}", [shared])
    elif isinstance(target, Box | Slip):
        target.held = chance.choice([new, copy.copy(target.held), Slip()])
    elif isinstance(target, set):
        target ^= {chance.choice(EQUALS)}
    elif isinstance(target, dict):
        key = chance.choice([*"abcde", 1, True, 1.0])
        old = target.pop(key, None) if chance.random() < 0.5 else target.get(key)
        turned = dict(reversed(old.items())) if type(old) is dict else new
        target[key] = chance.choice([new, copy.copy(old), turned])
    elif not target or chance.random() < 0.4:
        target.append(new)
    elif chance.random() < 0.3:
        target.reverse()
    elif chance.random() < 0.3:
        target[-1] = chance.choice(EQUALS)
    else:
        taken = target[place := chance.randrange(len(target))]
        del target[place]
        moved = state["moved"]
        may_move = not any(each is moved for each in containers_in(taken)) and taken not in moved
        if chance.random() < 0.5 and may_move:
            moved.append(taken)


@pytest.mark.parametrize("seed", range(sized(4, 40)))
def test_any_changes_are_made_again_exactly(seed):
    chance = random.Random(seed)
    for _ in range(100):
        state = {"moved": [], "x": random_value(chance), "y": [random_value(chance) for _ in range(3)]}
        replayed = {"state": copy.deepcopy(state)}
        recorder = Recorder({"state": state})
        replay = EditReplay(
            replayed, lambda data: codec.decode_classes(data, globals().get), 1, lambda _: (0, 0)
        )
        for step in range(6):
            for _ in range(chance.randrange(4)):
                change_at_random(chance, state)
            replay_look(chance, recorder, replay, step)
            assert (exactly(replayed["state"]), replay.waiting) == (exactly(state), [])


def replay_look(chance, recorder, replay, step):
    if look := recorder.look(lambda *_: WriteIntent(*chance.choices([True, False], k=3)), [[]]):
        found = dict.fromkeys(map(field_of, look.edits), (0, 0))
        stored = frames.pack(Edits(bytes([step]), look.edits, look.origins[0], 1, found))
        replay.apply(msgspec.msgpack.decode(stored, type=Edits), [])
