"""A large state is written as what has changed, and reads back whole."""

import contextlib
import random
import sqlite3

import pytest
from support import kill

import bulkheads
from bulkheads import Actor, Child, History, StartFailed, handler
from bulkheads.supervisor.journal import deltas, states


def edited(data, chance):
    for _ in range(chance.randint(0, 4)):
        at = chance.choice([0, len(data), chance.randint(0, len(data))])
        gone, added = (chance.choice([0, 0, 1, 9, 300, 9000]) for _ in range(2))
        data = data[:at] + chance.choice([chance.randbytes(added), data[:added]]) + data[at + gone :]
    return data


@pytest.mark.parametrize("seed", range(30))
def test_a_chain_of_deltas_gives_each_version(seed):
    chance = random.Random(seed)
    first = data = chance.choice([chance.randbytes(40_000), b"ab" * 20_000, b"", b"short"])
    chain = []
    for _ in range(30):
        old, data = data, edited(data, chance)
        chain.append(deltas.between(old, data, most_bytes=len(data)))
        assert deltas.apply(first, chain) == data


def test_a_long_chain_of_scattered_edits_gives_the_last_version():
    chance = random.Random(0)
    first = data = chance.randbytes(300_000)
    chain = []
    for _ in range(1500):
        old, at = data, chance.randrange(len(data))
        data = data[:at] + b"x" + data[at:]
        chain.append(deltas.between(old, data, most_bytes=1000))
    assert deltas.apply(first, chain) == data


@pytest.mark.parametrize(
    "change",
    [
        lambda data: b"xy" + data[2:] + b"more",
        lambda data: data[:1000] + data[400_000:],
        lambda data: data[500_000:] + data[:500_000],
    ],
    ids=["appended", "deleted", "moved"],
)
def test_a_delta_holds_little_but_what_is_new(change):
    old = random.Random(0).randbytes(10**6)
    delta = deltas.between(old, change(old), most_bytes=10_000)
    assert deltas.apply(old, [delta]) == change(old)


def test_there_is_no_delta_between_strangers():
    chance = random.Random(0)
    assert deltas.between(chance.randbytes(10**5), chance.randbytes(10**5), most_bytes=50_000) is None


def test_a_state_is_written_whole_unless_it_follows_the_last_one_written():
    writer, first = states.StateWriter(), random.Random(0).randbytes(10**5)
    writes = [
        writer.write("a", first, None),
        writer.write("a", first + b"1", first),
        writer.write("a", first + b"3", first + b"2"),
        writer.write("a", None, first + b"3"),
        writer.write("a", first + b"4", first + b"3"),
    ]
    assert [
        statement.split()[0] for statement, _ in writes
    ] == "REPLACE INSERT REPLACE DELETE REPLACE".split()


class Notes(Actor):
    state: dict[str, str]

    @handler
    def put(self, notes: dict[str, str]) -> None:
        self.state.update(notes)

    @handler
    def read(self) -> dict[str, str]:
        return self.state


def notes(count, seed=0):
    chance = random.Random(seed)
    return {f"note {n}": chance.randbytes(50).hex() for n in range(count)}


def delta_sizes(state_dir):
    with contextlib.closing(sqlite3.connect(f"file:{state_dir}/journal.db?mode=ro", uri=True)) as db:
        return [size for (size,) in db.execute("SELECT length(body) FROM state_deltas")]


def test_small_changes_are_small_writes_and_survive_a_kill(run):
    node, expected = run(Child("a", Notes)), notes(2000)
    node.ref("a").call("put", expected)
    for number in range(20):
        change = {f"note {number * 150}": "changed"}
        node.ref("a").call("put", change)
        expected |= change
    sizes = delta_sizes(node.state_dir)
    assert len(sizes) == 20
    assert max(sizes) < 1500
    kill(node.pid)
    assert node.ref("a").call("read") == expected
    node.stop()
    assert History(node.state_dir).state("a") == expected


def test_deltas_never_outgrow_their_state(run):
    node = run(Child("a", Notes))
    node.ref("a").call("put", whole := notes(1000))
    for seed in range(1, 30):
        node.ref("a").call("put", notes(100, seed))
        assert sum(delta_sizes(node.state_dir)) < 120_000
    assert History(node.state_dir).state("a") == whole | notes(100, 29)


def test_an_erased_key_leaves_no_delta_and_begins_afresh(run):
    node = run(Child("a", Notes, keyed=True))
    ref = node.ref("a", "x")
    for change in (notes(1000), {"secret": "zebra"}):
        ref.call("put", change)
    assert len(delta_sizes(node.state_dir)) == 1
    node.erase("a", "x")
    assert delta_sizes(node.state_dir) == []
    ref.call("put", notes(1000))
    assert History(node.state_dir).state("a", "x") == notes(1000)


def test_a_damaged_delta_is_told_as_a_damaged_state(run):
    node = run(Child("a", Notes))
    for change in (notes(1000), {"last": "zebra"}):
        node.ref("a").call("put", change)
    node.stop()
    with contextlib.closing(sqlite3.connect(node.state_dir / "journal.db")) as db, db:
        (body,) = db.execute("SELECT body FROM state_deltas").fetchone()
        db.execute("UPDATE state_deltas SET body = ?", (body.replace(b"zebra", b"cobra"),))
    with pytest.raises(StartFailed, match="damaged"):
        bulkheads.start(bulkheads.Supervisor("root", [Child("a", Notes)]), state_dir=node.state_dir)
