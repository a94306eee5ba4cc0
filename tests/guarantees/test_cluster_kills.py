"""Three nodes exchange numbered messages while they and the NATS server are killed.

`make test-full` makes the run longer, and pytest's -s shows its report.
"""

import contextlib
import itertools
import os
import random
import subprocess
import sys
import time

import psutil
import pytest
from support import TESTS, kill, sized, until
from support.cluster import toml

import bulkheads

MESSAGES, KILLS = sized((6000, 4), (100_000, 40))
ACTORS = {
    "sink": "support.actors.cluster:Sink",
    "source": "support.actors.cluster:Source",
    "worker": "support.actors.cluster:Echo",
}


class Machine:
    """A node as a daemon, which can lose all its processes at once."""

    def __init__(self, folder, name, url):
        self.name, self._folder = name, folder / name
        self._folder.mkdir()
        text = toml(name, url, ACTORS, expose=["sink"], pools=["worker"], timeout_s=2)
        (self._folder / "bulkheads.toml").write_text(text)
        self.start()
        self.node = bulkheads.connect(self._folder / ".bulkheads", wait_s=60, patient=True)

    def start(self):
        env = os.environ | {"PYTHONPATH": str(TESTS)}
        with (self._folder / "log").open("a") as log:
            command = [sys.executable, "-m", "bulkheads.cli", "run"]
            self._host = subprocess.Popen(command, cwd=self._folder, env=env, stdout=log, stderr=log)

    def kill(self):
        doomed = [psutil.Process(self._host.pid), *psutil.Process(self._host.pid).children(recursive=True)]
        for process in doomed:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._host.wait()

    def close(self):
        self.node.close()
        self._host.terminate()
        self._host.wait()


def strike(what, machine, server):
    if what in ("node", "server"):
        victim = machine if what == "node" else server
        victim.kill()
        victim.start()
    else:
        kill(until(lambda: getattr(machine.node.stats(), f"{what}_pid")))


@pytest.mark.timeout(120 + 10 * KILLS)
@pytest.mark.slow
def test_none_is_lost_duplicated_or_reordered(site, tmp_path):
    server, chance = site.serve(), random.Random(os.environ.get("BULKHEADS_CLUSTER_SEED", "1"))
    each = -(-MESSAGES // (6 * KILLS))
    with contextlib.ExitStack() as stack:
        machines = [stack.enter_context(contextlib.closing(Machine(tmp_path, n, server.url))) for n in "abc"]

        def received():
            return sum(machine.node.status()["sink"].handled for machine in machines)

        faults = list(itertools.islice(itertools.cycle(["node", "server", "supervisor", "bridge"]), KILLS))
        began, unfinished = time.monotonic(), 0
        for turn, what in enumerate(faults):
            until(lambda: not any(machine.node.stats().cluster_error for machine in machines), 60)
            before = received()
            for machine in machines:
                others = [other.name for other in machines if other is not machine]
                machine.node.ref("source").send("burst", [others, turn * each, each])
                machine.node.flush()
            until(lambda: received() > before, 60)  # noqa: B023
            unfinished += any(status.waiting for status in machines[0].node.nodes())
            strike(what, chance.choice(machines), server)

        sent, pooled = each * KILLS, range(0, each * KILLS, 20)
        for machine in machines:
            until(lambda: not any(status.waiting for status in machine.node.nodes()), 120)  # noqa: B023
            machine.node.drain(60)
        for machine in machines:
            tally = machine.node.ref("sink").call("tally")
            senders = [f"source@{other.name}" for other in machines if other is not machine]
            assert (tally["next"], tally["wrong"]) == (dict.fromkeys(senders, sent), [])
            assert (tally["results"], tally["total"]) == (len(pooled), 2 * sum(pooled))
            assert machine.node.dead_letters() == []
            stats = machine.node.stats()
            assert stats.accepted == stats.handled + stats.cancelled
        repeats = sum(machine.node.status()["worker"].handled for machine in machines) - 3 * len(pooled)
    assert unfinished, "no kill met mail that was on its way"
    print(f"\n{KILLS} kills in {time.monotonic() - began:.0f} s, {unfinished} with mail on its way.")
    print(f"{6 * sent:,} named messages: none lost, duplicated or reordered.")
    print(f"{3 * len(pooled):,} pooled messages: each answered once, and {repeats} run twice.")
