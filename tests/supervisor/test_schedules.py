"""Cron schedules, those of the tree, and sends at a given time."""

import sqlite3
import time
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from support import until

import bulkheads
from bulkheads import Actor, Child, InvalidMessage, InvalidSpec, Schedule, StartFailed, Supervisor, handler
from bulkheads.protocols import cron
from bulkheads.protocols.config import parse_config
from bulkheads.testing import Harness

PARIS = ZoneInfo("Europe/Paris")
DAY = 86_400


class Clock(Actor):
    state: list[tuple[str, float]]

    @handler
    def tick(self, text: str = "") -> None:
        self.state.append((text, self.ctx.now()))

    @handler
    def slow(self, duration_s: float) -> None:
        self.state.append(("slow", self.ctx.now()))
        self.ctx.sleep(duration_s)


def times(expression, start, count, zone=PARIS):
    at, found = datetime.fromisoformat(start).timestamp(), []
    for _ in range(count):
        at = cron.next_time(cron.expression(expression), zone.key, at)
        found.append(datetime.fromtimestamp(at, zone).isoformat(timespec="minutes")[5:])
    return found


@pytest.mark.parametrize(
    ("expression", "start", "expected"),
    [
        ("30 2 * * *", "2027-03-27T12:00+01:00", "03-28T03:00+02:00 03-29T02:30+02:00"),
        ("15,45 2 * * *", "2027-03-27T12:00+01:00", "03-28T03:00+02:00 03-29T02:15+02:00"),
        ("30 2 * * *", "2027-10-30T12:00+02:00", "10-31T02:30+02:00 11-01T02:30+01:00"),
        ("30 2 * * *", "2027-10-31T02:10+01:00", "11-01T02:30+01:00"),
        ("30 * * * *", "2027-03-28T01:00+01:00", "03-28T01:30+01:00 03-28T03:30+02:00"),
        ("30 * * * *", "2027-10-31T02:00+02:00", "10-31T02:30+02:00 10-31T02:30+01:00 10-31T03:30+01:00"),
        (" @Weekly ", "2027-01-01T00:00+01:00", "01-03T00:00+01:00"),
        ("0\t9  * * mon-fri", "2027-01-01T09:00+01:00", "01-04T09:00+01:00"),
    ],
)
def test_a_fixed_time_fires_once_through_daylight_saving_and_a_wildcard_by_the_hour(
    expression, start, expected
):
    assert times(expression, start, len(expected.split())) == expected.split()


def test_it_fires_at_its_times_in_its_zone_and_setting_it_again_doubles_nothing():
    with Harness(Clock) as h:
        for _ in range(2):
            timer = h.ref("clock").cron("0 3 * * *", Clock.tick, "night", tz=PARIS)
        h.advance(3 * DAY)
        assert [datetime.fromtimestamp(at, PARIS).strftime("%H:%M") for _, at in h.state("clock")] == [
            "03:00"
        ] * 3
        assert [(t.id, t.cron, t.tz, t.every_s) for t in h.history.timers()] == [
            (timer, "0 3 * * *", "Europe/Paris", None)
        ]
        assert (h.info(timer).state, h.info(timer).next_try_at) == ("delayed", h.history.timers()[0].next_at)
        assert h.cancel(timer)
        h.advance(2 * DAY)
        assert len(h.state("clock")) == 3


def test_a_tick_is_skipped_while_the_last_is_unfinished():
    with Harness(Clock) as h:
        timer = h.ref("clock").cron("* * * * *", "slow", 90)
        h.advance(600)
        h.cancel(timer)
        h.drain()
        starts = [at for _, at in h.state("clock")]
        assert {round(b - a) for a, b in zip(starts, starts[1:], strict=False)} == {120}  # noqa: RUF007


@pytest.mark.parametrize(
    ("expression", "tz", "complaint"),
    [
        ("0 3 * *", "UTC", "five fields, and has 4"),
        ("0 0 3 * * *", "UTC", "five fields, and has 6"),
        ("61 3 * * *", "UTC", "bad minute"),
        ("0 0 30 2 *", "UTC", "bad day-of-month"),
        (3, "UTC", "must be text"),
        ("@daily", "europe/pariss", "such as 'Europe/Paris'"),
        ("@daily", "../etc/passwd", "not a time zone"),
        ("@daily", timezone(timedelta(hours=1)), "zone's name"),
    ],
)
def test_a_wrong_schedule_is_refused_in_its_sender(expression, tz, complaint):
    with Harness(Clock) as h, pytest.raises(InvalidMessage, match=complaint):
        h.ref("clock").cron(expression, "tick", tz=tz)


def tree(*schedules):
    return Supervisor("root", [Child("clock", Clock, schedules=schedules)])


def test_the_trees_schedules_follow_a_reload_and_leave_other_timers_alone():
    hourly = Schedule("tick", "hourly", cron="@hourly")
    with Harness(tree(hourly, Schedule("slow", 0, every_s=1000))) as h:
        h.ref("clock").every(10 * DAY, "tick", "own", name="own")
        h.advance(3600)
        assert sorted(text for text, _ in h.state("clock")) == ["hourly", "slow", "slow", "slow"]
        h.reload(tree(Schedule(Clock.tick, "changed", cron="@hourly")))
        h.advance(7200)
        assert [text for text, _ in h.state("clock")[4:]] == ["changed"] * 2
        h.reload(tree())
        assert [timer.every_s for timer in h.history.timers()] == [10 * DAY]


@pytest.mark.parametrize("is_declared", [True, False])
def test_ticks_that_were_missed_fire_once_and_no_restart_repeats_that(run, is_declared):
    def start(text):
        node = run(tree(*[Schedule("tick", text, cron="@yearly")] * is_declared))
        if not is_declared:
            node.ref("clock").cron("@yearly", "tick", text)
        return node

    (node := start("old")).stop()
    with sqlite3.connect(node.state_dir / "journal.db") as db:
        db.execute("UPDATE timers SET next_at = ?", (time.time() - 1000 * DAY,))
    db.close()
    node = start("new")
    until(lambda: node.history.state("clock"))
    node.inject_fault("kill_supervisor")
    until(lambda: node.events(kind="recovered"))
    node.stop()
    node = start("new")
    node.drain()
    # The year may turn while this runs.
    new_year = datetime(datetime.now(UTC).year, 1, 1, tzinfo=UTC).timestamp()
    assert len(node.history.state("clock")) == 1 or time.time() - new_year < 120
    assert node.history.timers()[0].next_at > time.time() - 120


def test_one_that_is_taken_out_of_the_tree_ends_at_the_next_start(run):
    run(tree(Schedule("tick", cron="@yearly"))).stop()
    assert run(tree()).history.timers() == []


TOML = b"""
name = "app"
[[children]]
name = "clock"
actor = "clocks:Clock"
[[children.schedules]]
kind = "tick"
%s
"""


def test_in_toml():
    root, _ = parse_config(TOML % b'cron = "30 3 * * *"\ntz = "Europe/Paris"\npayload = { days = 7 }')
    assert root.children[0].schedules == (Schedule("tick", {"days": 7}, cron="30 3 * * *", tz=PARIS),)


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        (b"", "give either cron"),
        (b'cron = "@daily"\nevery_s = 1', "give either cron"),
        (b'cron = "@daily"\ntimezone = "UTC"', "'timezone' is not a setting"),
        (b'cron = "3 * * *"', "five fields"),
        (b'cron = "@daily"\nkey = "a"', "has a key"),
        (b'every_s = 1\n[[children.schedules]]\nkind = "tick"\nevery_s = 2', "a name of its own"),
    ],
)
def test_a_wrong_one_in_toml_names_its_child_and_the_mend(lines, complaint):
    with pytest.raises(InvalidSpec, match=f"'clock'.*{complaint}"):
        parse_config(TOML % lines)


@pytest.mark.parametrize(
    ("kind", "payload", "complaint"), [("tik", None, "Did you mean 'tick'"), ("slow", "x", "does not fit")]
)
def test_one_that_does_not_fit_its_handler_fails_the_start(run, kind, payload, complaint):
    for attempt in (bulkheads.check, run):
        with pytest.raises(StartFailed, match=complaint):
            attempt(tree(Schedule(kind, payload, cron="@daily")))


def test_a_key_can_have_one():
    with Harness(Child("clock", Clock, keyed=True, schedules=[Schedule("tick", every_s=60, key="a/b")])) as h:
        h.advance(130)
        assert len(h.state("clock", "a/b")) == 2


def test_a_send_at_a_given_time():
    with Harness(Clock) as h:
        clock, began = h.ref("clock"), h.now()
        clock.send("tick", "aware", at=datetime.fromtimestamp(began + 200, PARIS))
        clock.send("tick", "epoch", at=began + 100)
        clock.send("tick", "past", at=datetime(2001, 1, 1, tzinfo=UTC))
        h.advance(300)
        assert [(text, round(at - began)) for text, at in h.state("clock")] == [
            ("past", 0),
            ("epoch", 100),
            ("aware", 200),
        ]
        for at, complaint in (
            (datetime(2030, 1, 1), "no time zone"),
            (60, "give delay_s"),
            ("2030", "datetime"),
        ):
            with pytest.raises(InvalidMessage, match=complaint):
                clock.send("tick", at=at)
        with pytest.raises(TypeError, match="Did you mean 'at'"):
            clock.send("tick", eta=1)
        with pytest.raises(TypeError, match="Did you mean 'timeout_s'"):
            clock.call("tick", timeout=3)
