"""`bulkheads bench`. These check counts and shape, and never speed."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest
from support import note, notes, until

from bulkheads import Actor, Child, Reject, handler
from bulkheads.cli import main
from bulkheads.cli.bench import actors, sender, trial
from bulkheads.cli.bench.plan import BATCH_SIZES, BenchPlan
from bulkheads.cli.bench.tally import BenchTally, SequenceCheck


@pytest.fixture
def bench(capfd):
    """Run the command, and return its exit status, its output and its standard error."""

    def run(line, *words):
        with pytest.raises(SystemExit) as ending:
            main(["bench", *line.split(), *map(str, words)])
        return ending.value.code, *capfd.readouterr()

    return run


@pytest.fixture
def runs(bench):
    def run(line, *words):
        status, out, err = bench(f"--json {line}", *words)
        assert status == 0, err
        assert json.loads(out)["ok"]
        return json.loads(out)["runs"]

    return run


@pytest.mark.parametrize(
    ("line", "sent", "arrived", "dead_letters"),
    [
        ("one-way --senders 3 --actors 2", 301, 301, 0),
        ("one-way --no-durable --payload-bytes 200000", 20, 20, 0),
        ("round-trip", 20, 20, 0),
        ("pipelined --in-flight 7", 100, 100, 0),
        ("pipeline", 200, 200, 0),
        ("fan-out --actors 3", 50, 150, 0),
        ("pool", 300, 300, 0),
        ("spawn --senders 2", 4, 4, 0),
        ("recovery", 3, 3, 0),
        ("dead-letters", 6000, 5940, 60),
    ],
)
def test_a_scenario_accounts_for_every_message(runs, line, sent, arrived, dead_letters):
    before = set(psutil.Process().children(recursive=True))
    [run] = runs(line, "--messages", sent)
    assert (run["sent"], run["arrived"], run["dead_letters"]) == (sent, arrived, dead_letters)
    assert run["rate"] > 0
    assert list(run["latency_ms"]) == ["p50", "p90", "p99", "p99.9", "max"]
    assert list(run["latency_ms"].values()) == sorted(run["latency_ms"].values())
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.slow
def test_batch_runs_once_for_each_size(runs):
    found = [(run["batch_size"], run["arrived"]) for run in runs("batch --messages 30")]
    assert found == [(size, 30) for size in BATCH_SIZES]


@pytest.mark.slow
def test_rates_are_plotted_on_the_terminal_and_as_svg(bench, tmp_path):
    status, out, err = bench("round-trip --messages 10 --rate 200,400 --plot", tmp_path / "load.svg")
    assert status == 0
    assert [line.split()[:2] for line in out.splitlines()[1:3]] == [
        ["round-trip", "200"],
        ["round-trip", "400"],
    ]
    assert "o p50   x p99" in out
    assert "round-trip at 400/s" in err
    lines = ElementTree.parse(tmp_path / "load.svg").findall(".//{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [2, 2]


class Shop(Actor):
    def __init__(self, file: str) -> None:
        self.file = file

    @handler
    def order(self, order: dict[str, int]) -> None:
        note(self.file, order["size"])
        if order["size"] > 9:
            raise Reject("too large")


@pytest.fixture
def shop(run, tmp_path):
    return run(Child("shop", Shop, args={"file": str(tmp_path / "orders")}))


def test_a_users_handler_gets_just_what_was_asked_for(runs, shop, tmp_path):
    [run] = runs('shop order {"size":2} --messages 9 --senders 2 --state-dir', shop.state_dir)
    assert run["arrived"] == 9
    assert notes(tmp_path / "orders") == ["2"] * 9
    assert shop.alive


@pytest.mark.slow
def test_a_sweep_offers_shares_of_the_highest_rate(runs, shop):
    highest, *paced = runs('shop order {"size":2} --messages 2 --sweep --state-dir', shop.state_dir)
    assert highest["offered_rate"] is None
    shares = [run["offered_rate"] / highest["rate"] for run in paced]
    assert shares == pytest.approx([0.1, 0.25, 0.5, 0.75, 0.9, 1.1])


def test_messages_that_were_due_and_not_sent_are_reported(runs):
    [run] = runs("round-trip --rate 100000000 --seconds 0.01")
    assert run["unsent"] == 1_000_000 - run["sent"] > 0


def test_a_failing_handler_ends_the_run(bench, shop):
    status, out, err = bench('shop order {"size":10} --messages 9 --in-flight 9 --state-dir', shop.state_dir)
    assert status == 1
    assert "FAILED" in out
    assert "too large" in err
    assert len(shop.dead_letters()) == 1


def test_an_unknown_actor_is_sent_nothing(bench, shop):
    status, _, err = bench("shpo order --state-dir", shop.state_dir)
    assert (status, err) == (1, "Error: No actor is named 'shpo'. The node has: shop.\n")
    assert shop.dead_letters() == []


class Forgetful(actors.BenchSink):
    @handler
    def take(self, probe: actors.Sample) -> None:
        if probe.seq != 7:
            super().take(probe)


def test_one_lost_message_fails_the_command(bench, monkeypatch):
    monkeypatch.setattr(actors, "BenchSink", Forgetful)
    status, out, err = bench("one-way --messages 20 --json")
    assert status == 1
    assert not json.loads(out)["ok"]
    assert "20 sent, but 19 arrived" in err


def tally_of(*seqs):
    tally = BenchTally()
    for seq in seqs:
        tally.add(seq, due_at=0, now=1)
    return tally


@pytest.mark.parametrize(
    ("scenario", "sinks", "is_sound"),
    [
        ("pool", [(3, 0), (2, 1)], True),
        ("pool", [(0, 3), (0, 3)], False),  # the right count, and even the right sum
        ("fan-out", [(0, 1, 2, 3), (0, 1, 2, 3)], True),
        ("fan-out", [(0, 1, 2, 3, 3), (0, 1, 2)], False),
        ("fan-out", [(0, 1, 2, 3)], False),
    ],
)
def test_a_duplicate_does_not_hide_a_loss(scenario, sinks, is_sound):
    report = sender.SenderReport(sent=tally_of(0, 1, 2, 3).roll)
    outcome = trial.judge(
        BenchPlan(scenario=scenario, actors=2), 0, [report], [tally_of(*s) for s in sinks], SequenceCheck()
    )
    assert (not outcome.problems) == is_sound


class StallingNode:
    """A clock, and a node whose first reply takes a second while the rest take no time."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def ref(self, name):
        return self

    def call(self, kind, probe, timeout_s):
        self.sleep(1 if probe["seq"] == 0 else 0)
        return probe

    def flush(self, timeout_s):
        pass


@pytest.mark.parametrize(("rate", "median_s"), [(10, 0.5), (None, 0)])
def test_at_a_fixed_rate_latency_counts_from_the_intended_time(monkeypatch, rate, median_s):
    node = StallingNode()
    monkeypatch.setattr(sender, "time", node)
    caller = sender.LoadSender(node, BenchPlan(scenario="round-trip", messages=10, rate=rate), 0)
    caller.run(start_at=0)
    assert caller.report.replies.max_s == 1
    assert caller.report.replies.percentile_s(50) == pytest.approx(median_s, abs=0.006)


def test_senders_share_the_rate_and_stop_on_time(monkeypatch):
    clock = StallingNode()
    monkeypatch.setattr(sender, "time", clock)
    plan = BenchPlan(scenario="one-way", seconds=2, rate=4, senders=3)
    found = [(seq, due_at, clock.now) for seq, due_at in sender.schedule(plan, 1, start_at=0)]
    assert found == [(1, 0.25, 0.25), (4, 1, 1), (7, 1.75, 1.75)]


def test_percentiles_are_close_and_their_memory_is_bounded():
    tally = BenchTally()
    for seq in range(1, 100_001):
        tally.add(seq, due_at=0, now=seq / 1000)
    assert [tally.percentile_s(percent) for percent in (50, 99, 100)] == pytest.approx(
        [50, 99, 100], rel=0.011
    )
    assert len(tally.buckets) < 1200


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("oneway", "Did you mean 'one-way'?"),
        ("--seconds nan", "above zero"),
        ("--rate 10,fast", "messages a second"),
        ("--senders 0", "--senders"),
        ("--sweep --rate 5", "not both"),
        ("--plot load.svg --rate 5", "two rates"),
        ("--plot missing/load.svg", "does not exist"),
        ("one-way --in-flight 5", "--in-flight applies"),
        ("recovery --actors 5", "Set --senders"),
        ("one-way --state-dir here", "NAME KIND"),
        ("shop order --no-durable", "your own node"),
        ("shop order {", "not valid JSON"),
        ("shop order", "No node is running"),
    ],
)
def test_a_bad_command_line_gets_one_line(bench, monkeypatch, tmp_path, line, says):
    monkeypatch.chdir(tmp_path)
    status, out, err = bench(line)
    assert status in (1, 2)
    assert (out, err.count("\n")) == ("", 1)
    assert says in err
    assert os.listdir() == []


def test_sigterm_removes_the_temporary_node(tmp_path):
    command = [Path(sys.executable).parent / "bulkheads", "bench", "round-trip", "--seconds", "100"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        until(lambda: list(tmp_path.glob("*/state/node.json")))
        process.terminate()
        assert process.wait(60) == 143
    assert list(tmp_path.iterdir()) == []
