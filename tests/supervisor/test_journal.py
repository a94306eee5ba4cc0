"""The journal gives back what it was given, and prunes only what is finished."""

import random
import sqlite3

import pytest

from bulkheads.protocols.envelope import Envelope, Failure, Outcome
from bulkheads.protocols.errors import UnknownMessage
from bulkheads.protocols.frames import pack
from bulkheads.protocols.specs import Settings
from bulkheads.supervisor.journal.history import History
from bulkheads.supervisor.journal.schema import FILE_NAME, Completion, RetryState
from bulkheads.supervisor.journal.writer import Journal

ORIGIN = "0123456789ab"
REJECTED = Failure("rejected", "no")


class Desk:
    """Uses a journal as the core does, on a clock of its own."""

    def __init__(self, folder, **settings):
        self._path, self._settings = folder / FILE_NAME, Settings(**settings)
        self.history = History(folder)
        self.journal, _ = Journal.open(self._path, self._settings)
        self.now = 1.8e9
        self.sent = self.posts = 0

    def reopen(self):
        self.journal.close()
        self.journal, saved = Journal.open(self._path, self._settings)
        return saved

    def draft(self, recipient="a", payload=None):
        self.sent += 1
        new_id = f"{ORIGIN}{self.sent:08x}"
        return Envelope(new_id, ORIGIN, recipient, "work", pack(payload), new_id, "", self.now)

    def send(self, count=1, recipient="a", payload=None):
        mail = [self.draft(recipient, payload) for _ in range(count)]
        self.posts += 1
        assert self.journal.accept(mail, {ORIGIN: self.posts}, self.now)
        return mail

    def handle(self, mail):
        serials, replies = [e.serial for e in mail], {place: pack(e.id) for place, e in enumerate(mail)}
        self.journal.end(
            Completion(mail[0].recipient, "handled", serials, self.now, [0.0] * len(mail), replies)
        )
        assert self.journal.commit(self.now)
        return mail

    def end(self, envelope, state):
        if state == "dead":
            self.journal.add_dead_letter(envelope, REJECTED, 1, self.now)
        self.journal.end(Completion(envelope.recipient, state, [envelope.serial], self.now, [], {}, REJECTED))
        assert self.journal.commit(self.now)

    def tidy(self, after_s=0):
        self.now += after_s
        self.journal.tidy(self.now, force=True)
        assert self.journal.error is None

    def outcome(self, envelope):
        return self.journal.lookup().outcome(envelope.id)


@pytest.fixture
def open_desk(tmp_path):
    desks = []
    yield lambda **settings: desks.append(Desk(tmp_path, **settings)) or desks[-1]
    for desk in desks:
        desk.journal.close()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("checkpoint_rate", "retention_s"),
    [(0, 1e6), (0.2, 1e6), (1, 1e6), (0.5, 3)],
    ids=["no_checkpoints", "some_checkpoints", "every_checkpoint", "pruning"],
)
def test_reopening_gives_the_same_pending_mail_and_counts(open_desk, seed, checkpoint_rate, retention_s):
    desk, dice = open_desk(retention_s=retention_s), random.Random(seed)
    pending, ended = [], []
    for _ in range(40):
        # Sizes on both sides of a page of serials.
        pending += desk.send(dice.choice([1, 2, 255, 257]), dice.choice("ab"))
        name, share = dice.choice("ab"), dice.choice([0.5, 1])
        if done := [e for e in pending if e.recipient == name and dice.random() < share]:
            dice.shuffle(done)
            state = dice.choice(["dead", "cancelled"])
            desk.end(done[0], state)
            ended += [(name, state)] + [(name, "handled")] * len(done[1:] and desk.handle(done[1:]))
            serials = {e.serial for e in done}
            pending = [e for e in pending if e.serial not in serials]
        if dice.random() < checkpoint_rate:
            desk.tidy(after_s=1)
        if dice.random() < 0.2:
            assert desk.reopen().mail == pending

    saved, index = desk.reopen(), desk.journal.index
    states = [state for _, state in ended]
    assert saved.mail == pending
    assert saved.dead_letters == states.count("dead")
    assert index.next_serial == desk.sent + 1
    assert index.totals == {state: states.count(state) for state in ("handled", "dead", "cancelled")}
    assert index.counts == {n: [ended.count((n, "handled")), ended.count((n, "dead"))] for n in "ab"}
    assert desk.journal.last_batch(ORIGIN) == desk.posts


def test_what_was_not_committed_is_gone_as_a_whole(open_desk):
    desk = open_desk()
    (cause,) = desk.send()
    desk.journal.append([desk.draft("b")])
    desk.journal.save_state("a", b"\x01")
    desk.journal.end(Completion("a", "handled", [cause.serial], desk.now, [0.0], {}))
    assert desk.reopen().mail == [cause]
    assert desk.journal.state("a") is None


def test_a_full_disk_refuses_outside_mail_and_keeps_output_for_later(open_desk):
    desk = open_desk()
    desk.journal._db.execute("PRAGMA max_page_count = 1")  # SQLite raises this to the present size
    desk.journal.append([output := desk.draft("b", bytes(100_000))])
    assert not desk.journal.accept([desk.draft()], {ORIGIN: 1}, desk.now)
    assert "full" in desk.journal.error
    assert desk.journal.last_batch(ORIGIN) == 0

    desk.journal._db.execute("PRAGMA max_page_count = 100000")
    later = desk.send()
    assert desk.journal.error is None
    assert desk.reopen().mail == [output, *later]


def test_age_prunes_finished_history_and_keeps_its_counts(open_desk):
    desk = open_desk(retention_s=100)
    (old,) = desk.handle(desk.send())
    desk.tidy()
    desk.tidy(after_s=60)
    (young,) = desk.handle(desk.send())
    desk.tidy()
    assert desk.outcome(old) == Outcome(old.id, pack(old.id))

    desk.tidy(after_s=60)
    desk.reopen()
    assert desk.outcome(old) is None
    for look_up in (desk.history.message, desk.history.trace):
        with pytest.raises(UnknownMessage, match="pruned"):
            look_up(old.id)
    assert desk.outcome(young) == Outcome(young.id, pack(young.id))
    assert desk.history.message(young.id).reply == young.id
    assert desk.journal.index.totals["handled"] == 2
    assert desk.journal.last_batch(ORIGIN) == 2


def test_size_prunes_the_oldest_first(open_desk):
    desk, mail = open_desk(retention_mb=1), []
    for _ in range(40):
        mail += desk.handle(desk.send(payload=bytes(100_000)))
        desk.tidy(after_s=1)
        assert desk.journal.size_bytes() <= 2**20
    kept = [envelope for envelope in mail if desk.outcome(envelope)]
    assert 5 <= len(kept) <= 10
    assert kept == mail[-len(kept) :]


@pytest.mark.parametrize("limit", [{"retention_s": 1}, {"retention_mb": 0.001}], ids=["age", "size"])
def test_unfinished_work_and_dead_letters_are_never_pruned(open_desk, limit):
    desk = open_desk(**limit)
    waiting, neighbour = desk.send(2)
    (dead,), (finished,) = desk.send(payload="poison"), desk.send()
    desk.journal.save_progress(waiting.serial, RetryState(attempt=2))
    desk.journal.record_attempt(waiting, REJECTED, desk.now)
    desk.journal.save_state("a", b"\x01")
    for envelope in (waiting, dead):
        desk.journal.save_step(envelope.id, "paid", b"\x02")
    desk.handle([neighbour, finished])
    desk.end(dead, "dead")
    desk.tidy()
    desk.tidy(after_s=1e6)

    saved = desk.reopen()
    assert desk.journal.lookup().message(finished.id) is None
    assert saved.mail == [waiting]
    assert saved.progress == {waiting.serial: RetryState(attempt=2)}
    assert saved.steps == {waiting.id: {"paid": b"\x02"}}
    assert desk.journal.state("a") == b"\x01"
    assert desk.journal.dead_letter(dead.id) == dead
    assert desk.journal.steps(dead.id) == {"paid": b"\x02"}
    assert [letter.payload for letter in desk.history.dead_letters()] == ["poison"]
    assert [span.state for span in desk.history.trace(dead.id)] == ["dead"]
    assert desk.journal.lookup().message(neighbour.id) is None
    span = desk.history.message(waiting.id)
    assert (span.state, len(span.failures)) == ("pending", 1)


def test_mail_that_was_passed_over_is_pruned_once_it_ends(open_desk, tmp_path):
    desk = open_desk(retention_s=100)
    slow = desk.send()
    desk.tidy()
    desk.tidy(after_s=200)
    desk.handle(slow)
    desk.tidy()
    desk.tidy(after_s=200)
    db = sqlite3.connect(tmp_path / FILE_NAME)
    tables = ("mail", "endings", "segments", "lookup", "unfinished")
    left = {table: rows for table in tables if (rows := db.execute(f"SELECT * FROM {table}").fetchall())}
    db.close()
    assert left == {}
    assert desk.reopen().mail == []
    assert desk.send()[0].serial == 2


def test_a_key_outlives_its_history_and_ends_at_its_own_age(open_desk):
    desk = open_desk(retention_s=10, idempotency_s=100)
    (keyed,) = desk.send()
    desk.journal.keep_outcome(keyed.id, outcome := Outcome(keyed.id, b"\x07"), keyed, desk.now)
    desk.handle([keyed])
    desk.tidy()
    desk.tidy(after_s=50)
    assert desk.journal.lookup().message(keyed.id) is None
    assert desk.journal.kept_outcome(keyed.id, desk.now) == desk.outcome(keyed) == outcome

    desk.tidy(after_s=60)
    assert desk.journal.kept_outcome(keyed.id, desk.now) is None
    assert desk.outcome(keyed) is None
