import json
import math
import os
import random
import signal
import subprocess
import sys

import psutil
import pytest

from bulkheads import Actor, Child, Status, Supervisor, handler
from bulkheads.cli.chaos import pacing, processes
from bulkheads.cli.chaos.plan import plan
from bulkheads.cli.chaos.tally import ChaosTally

VIOLATIONS = ("lost", "duplicated", "reordered", "hung", "orphans", "bad_replies", "unaccounted")
SEED_THAT_KILLS_THE_WORKER = 1


def command(line, env=None):
    argv = [sys.executable, "-m", "bulkheads.cli", "chaos", *line.split()]
    return subprocess.run(argv, env=env, capture_output=True, text=True, timeout=110)


def chaos(line, env=None):
    done = command(f"{line} --json", env)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def test_nothing_is_lost_whichever_process_is_killed():
    code, report = chaos("--messages 10000 --faults 14 --supervisor-kills 3 --fork-server-kills 1 --seed 1")
    assert {name: report[name] for name in VIOLATIONS} == dict.fromkeys(VIOLATIONS, 0), report
    assert (code, report["messages"], report["problems"]) == (0, 10_000, [])
    kinds = {"kill": 4, "segfault": 4, "freeze": 2, "kill_supervisor": 3, "kill_fork_server": 1}
    assert report["faults_by_kind"] == kinds
    assert report["recovery_ms"].keys() == kinds.keys()
    assert report["bystander_ms"].keys() == {"no_faults", "actor_faults", "node_faults"}


def test_more_kills_than_faults_is_refused():
    done = command("--faults 2 --supervisor-kills 3")
    assert done.returncode == 2
    assert "--faults 2" in done.stderr


# A broken runtime is caught


@pytest.fixture
def sabotage(tmp_path):
    """An environment in which every interpreter runs this code first."""

    def environment(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        return os.environ | {"PYTHONPATH": str(tmp_path)}

    return environment


MISHANDLE_MAIL = """
from bulkheads.supervisor.core.mail.mailbox import Mailbox
put_back = Mailbox.put_back

def put_back_badly(self, mail):
    if len(mail) > 2 and not mail[1].reply_to:
        mail = [mail[0], *mail[2:]]
    put_back(self, mail[::-1])

Mailbox.put_back = put_back_badly
"""

REPEAT_OUTPUT_AND_SPARE_STRAYS = """
import copy
from bulkheads.runtime.forkserver.orphans import OrphanReaper
from bulkheads.supervisor.core.mail.dispatch import Dispatch
take_results = Dispatch.take_results

def post_twice(self, process, results):
    if results.output:
        results.output.append(again := copy.copy(results.output[0]))
        again.id += "again"
    return take_results(self, process, results)

Dispatch.take_results = post_twice
OrphanReaper._kill = lambda *_: False
"""

SWALLOW_A_REPLY = """
from bulkheads.protocols import codec
from bulkheads.supervisor.core.tick import Tick
reply = Tick.reply
Tick.reply = lambda self, to, outcome: outcome.reply == codec.encode(25) or reply(self, to, outcome)
"""


@pytest.mark.slow
def test_chaos_fails_if_requeued_mail_is_dropped_or_reversed(sabotage):
    code, report = chaos("--messages 4000 --faults 5 --seed 1", sabotage(MISHANDLE_MAIL))
    assert (code, report["ok"]) == (1, False)
    assert report["lost"] and report["reordered"] and report["unaccounted"], report
    assert not report["duplicated"]


@pytest.mark.slow
def test_chaos_fails_if_output_repeats_or_a_subprocess_outlives_its_actor(sabotage):
    assert plan(SEED_THAT_KILLS_THE_WORKER, 100, 1, 0, 0)[0].victim == "worker"
    line = f"--messages 100 --faults 1 --seed {SEED_THAT_KILLS_THE_WORKER}"
    code, report = chaos(line, sabotage(REPEAT_OUTPUT_AND_SPARE_STRAYS))
    assert code == 1
    assert report["duplicated"] and report["orphans"], report
    assert not report["lost"]


@pytest.mark.slow
def test_chaos_fails_if_a_call_is_never_answered(sabotage):
    done = command("--messages 100 --faults 0 --patience 2", sabotage(SWALLOW_A_REPLY))
    assert done.returncode == 1
    assert "FAILED: hung" in done.stdout


# On the user's own node


class Echo(Actor):
    @handler
    def echo(self, number: int) -> int:
        return number


@pytest.mark.slow
def test_a_users_node_is_struck_only_where_it_can_recover(run):
    tight = [
        Child("pool", Echo, replicas=2, heartbeat_timeout_s=3600),
        Child("once", Echo, restart="temporary"),
    ]
    node = run(
        Supervisor(
            "root",
            [
                Supervisor("tight", tight, max_restarts=1, period_s=0.3),
                Supervisor(
                    "group", [Child("a", Echo), Child("b", Echo, restart="temporary")], strategy="one_for_all"
                ),
                Child("fragile", Echo),
            ],
            max_restarts=0,
        )
    )
    spared = {name: node.status()[name].pids for name in ("once", "a", "b", "fragile")}
    for number in range(50):
        node.ref("pool").send("echo", number, delay_s=3600 * (number % 2))
    node.drain()

    code, report = chaos(f"--state-dir {node.state_dir} --faults 4 --seed 1")

    assert (code, report["faults_by_kind"]) == (0, {"kill": 3, "segfault": 1}), report
    assert report["accounts"] == {"accepted": 50, "handled": 25, "dead": 0, "cancelled": 0, "queued": 25}
    status = node.status()
    assert {name: status[name].pids for name in spared} == spared
    assert (status["pool"].restarts, status["tight"].restarts) == (4, 0)


@pytest.mark.slow
def test_a_users_node_is_never_pushed_past_its_limits(run):
    tree = Supervisor("root", [Child("echo", Echo, heartbeat_timeout_s=1.5)], max_restarts=1, period_s=3600)
    node = run(tree, max_supervisor_restarts=1)
    line = f"--state-dir {node.state_dir} --seed 1"

    code, report = chaos(f"{line} --faults 3 --supervisor-kills 2 --fork-server-kills 1")
    assert (code, report["faults_by_kind"]) == (0, {"kill_fork_server": 1, "kill_supervisor": 1}), report
    code, report = chaos(f"{line} --faults 3")
    assert (code, report["faults"]) == (0, 1)
    code, report = chaos(f"{line} --faults 3")  # the run before has spent the budget
    assert (code, report["faults"]) == (2, 0)
    assert node.ref("echo").call("echo", 7) == 7


def test_a_child_waits_while_its_sibling_starts():
    tree = {
        "root": Status("root", "supervisor", None, "running", "permanent", 0, strategy="one_for_one"),
        "up": Status("up", "actor", "root", "running", "permanent", 0),
        "slow": Status("slow", "actor", "root", "starting", "permanent", 0),
    }
    assert pacing.objection(tree, "up") == "'slow' is starting"
    assert pacing.objection(tree, "slow") == "it is starting"


def test_one_restart_is_kept_back_for_a_real_crash():
    assert pacing.wait_s(3, 5, [99], now=100) == 0
    assert pacing.wait_s(3, 5, [98, 99], now=100) > 3
    assert pacing.wait_s(3, 5, [90, 99], now=100) == 0
    assert pacing.wait_s(None, 5, [99] * 50, now=100) == 0
    assert pacing.wait_s(0, 5, [], now=100) == math.inf


# The parts


@pytest.mark.parametrize("seed", range(20))
def test_the_tally_agrees_with_a_list_of_every_number(seed):
    rng, tally, seen, duplicated, reordered = random.Random(seed), ChaosTally(), set(), 0, 0
    for number in rng.choices(range(40), k=40):
        tally.see(number)
        duplicated += number in seen
        reordered += number not in seen and number < max(seen, default=0)
        seen.add(number)
    assert (tally.lost(45), tally.duplicated, tally.reordered) == (45 - len(seen), duplicated, reordered)


def test_a_seed_fixes_the_plan_and_the_faults_span_the_load():
    rounds = plan(7, 1_000_000, 1000, 20, 20)
    assert rounds == plan(7, 1_000_000, 1000, 20, 20) != plan(8, 1_000_000, 1000, 20, 20)
    blows = sum(round.second_blow is not None for round in rounds)
    assert blows and len(rounds) + blows == 1000
    assert blows + sum(round.kind == "kill_supervisor" for round in rounds) == 20
    assert {round.strike_at // 10_000 for round in rounds} == set(range(100))
    assert rounds[-1].end_at == 1_000_000


def test_only_a_living_descendant_is_signalled():
    assert not processes.strike(psutil.Process(), signal.SIGCONT)
    with subprocess.Popen(["sleep", "100"]) as child:
        process = psutil.Process(child.pid)
        assert processes.strike(process, signal.SIGKILL)
    assert not processes.strike(process, signal.SIGKILL)
