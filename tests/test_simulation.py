"""The real core keeps its promises through seeded storms, and the simulation notices when it does not.

BULKHEADS_SIMULATION_SEEDS=N runs N seeds. BULKHEADS_SIMULATION_SEED=S runs that one alone.
"""

import dataclasses
import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
from simulation import Violation, simulate
from support import sized

from bulkheads.protocols import control_frames
from bulkheads.supervisor.core import core as core_module
from bulkheads.supervisor.core.core import Core
from bulkheads.supervisor.core.mail import callers
from bulkheads.supervisor.core.mail.ingress import Ingress
from bulkheads.supervisor.core.mail.mailbox import Mailbox
from bulkheads.supervisor.core.processes import exits, process_table
from bulkheads.supervisor.core.processes.reloader import Reloader
from bulkheads.supervisor.journal.writer import Journal

QUICK_SEEDS = range(sized(24, 200))
RARE_SEEDS = [904]  # a cancel in a shared process, while the disk is full
SEEDS = sorted({*range(int(os.environ.get("BULKHEADS_SIMULATION_SEEDS", len(QUICK_SEEDS)))), *RARE_SEEDS})
if "BULKHEADS_SIMULATION_SEED" in os.environ:
    SEEDS = [int(os.environ["BULKHEADS_SIMULATION_SEED"])]

MUST_OCCUR = """
    raise segfault death_in_mid_batch kill_actor gil slow reject retry retry_free stop failed_start
    killed_overdue killed_frozen killed_silent killed_shutdown killed_cancel lost_frame stale_delivery
    kill_fork_server node_restart root_gave_up full_disk refused_post clock_jump full_mailbox
    death_at_rest death_before_commit death_between_commits death_after_commit death_before_sending
    child_start child_terminate child_restart child_delete child_recycle child_pause
    key_woke reloaded killed_dismissed side_by_side shared_key_woke interrupted loop_blocked killed_stuck
    ended_handled batch_crash run_delivered shelved revived repeated_key step_replayed
    direct_call nested_call forwarded_reply published_copy call_cancelled call_deadlock call_actor_stopped
    dead_crashed dead_timeout dead_expired dead_interrupted dead_actor_gone dead_unknown_actor
""".split()


@functools.cache
def tally(seed):
    return simulate(seed).seen


@pytest.mark.parametrize("seed", SEEDS)
def test_the_promises_hold(seed):
    # A violation raises. In a rare run the only child stops at once, so that nothing is handled.
    assert tally(seed)["ended_handled"] + tally(seed)["ended_dead"]


def test_every_kind_of_trouble_occurs():
    missing, seeds = MUST_OCCUR, iter(range(100))
    while missing and (seed := next(seeds, None)) is not None:
        missing = [name for name in missing if not tally(seed)[name]]
    assert missing == []


@pytest.mark.slow
def test_a_seed_gives_the_same_run_in_any_process():
    script = "from simulation import simulate; print(*(simulate(s).digest.hexdigest() for s in range(3)))"
    elsewhere = subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, env=os.environ | {"PYTHONHASHSEED": "1"}
    )
    here = [simulate(seed).digest.hexdigest() for seed in range(3)]
    assert elsewhere.decode().split() == here
    assert len(set(here)) == 3


# Each of these breaks one rule in the real core.


def requeue_at_the_tail(patch):
    patch(Mailbox, "put_back", lambda box, mail: [box.put(envelope) for envelope in mail])


def charge_a_bystander(patch):
    def judge(process, exited, fair=core_module.classify_exit):
        cause, shares = fair(process, exited)
        return cause, {c: dataclasses.replace(s, culprit=0) if s.culprit else s for c, s in shares.items()}

    patch(core_module, "classify_exit", judge)


def charge_all_who_share_a_process(patch):
    patch(exits, "_share_of", lambda consumer, running, cause, spared: exits._blamed(consumer, cause.failure))


def speak_before_the_commit(patch):
    def commit_nothing(core, commit=Core._commit):
        core.journal.commit = lambda now, waits: True
        is_stored = commit(core)
        del core.journal.commit
        if core.journal.dirty:  # every 20 ms, and not in this turn
            at = (core.tick.now // 0.02 + 1) * 0.02
            core.tick.steady_timers.set("commit", at, lambda: core.journal.commit(core.tick.wall))
        return is_stored

    patch(Core, "_commit", commit_nothing)


def forget_which_posts_were_taken(patch):
    patch(Journal, "last_batch", lambda journal, origin: 0)


def confirm_what_the_disk_refused(patch):
    def store(ingress, fair=Ingress.store):
        if ingress._messages.journal.error:
            ingress._mail.clear()
        fair(ingress)

    patch(Ingress, "store", store)


def forget_that_a_message_was_started(patch):
    patch(Journal, "save_progress", lambda *args: None)


def take_silence_for_death(patch):
    def diagnose(process, now, fair=process_table.diagnose):
        is_silent = process.holds_mail and now - process.heard_at > process.box.spec.heartbeat_timeout_s
        return "silent" if is_silent else fair(process, now)

    patch(process_table, "diagnose", diagnose)


def redeliver_without_waiting_for_the_death(patch):
    def run_tick(core, *args, fair=Core.run_tick):
        def kill(process, order):
            exited = control_frames.Exited(process.id, -9)
            core.tick.steady_timers.set(process.id, 0, lambda: core._hear_fork_server(exited))

        core.process_table.kill = kill
        fair(core, *args)

    patch(Core, "run_tick", run_tick)


def ignore_callers_after_a_restart(patch):
    patch(callers, "tell_outcomes", lambda *args, **limits: None)


def leave_steps_behind(patch):
    patch(Journal, "drop_steps", lambda *args: None)


def write_no_dead_letter(patch):
    patch(Journal, "add_dead_letter", lambda *args: None)


def answer_a_reload_before_the_old_code_has_gone(patch):
    def change_over(reloader, reload, fair=Reloader._change_over):
        fair(reloader, reload)
        reload.respond(None)

    patch(Reloader, "_change_over", change_over)


def lose_count_of_delayed_mail(patch):
    patch(
        Mailbox,
        "__iter__",
        lambda box, every=Mailbox.__iter__: (e for e in every(box) if e.id not in box.aside),
    )


# Where to look first for the rarest. If the simulation changes, the search is only longer.
LIKELY_SEEDS = {
    speak_before_the_commit: 29,
    forget_that_a_message_was_started: 29,
    lose_count_of_delayed_mail: 59,
}


@pytest.mark.parametrize(
    ("sabotage", "promise"),
    [
        (requeue_at_the_tail, "order"),
        (charge_a_bystander, "culprit"),
        (charge_all_who_share_a_process, "culprit"),
        (speak_before_the_commit, "once"),
        (forget_which_posts_were_taken, "once"),
        (confirm_what_the_disk_refused, "nothing_vanishes"),
        (write_no_dead_letter, "nothing_vanishes"),
        (forget_that_a_message_was_started, "at_most_once"),
        (take_silence_for_death, "healthy_killed"),
        (redeliver_without_waiting_for_the_death, "old_incarnation"),
        (ignore_callers_after_a_restart, "calls_end"),
        (leave_steps_behind, "nothing_left"),
        (answer_a_reload_before_the_old_code_has_gone, "reloaded"),
        (lose_count_of_delayed_mail, "accounts"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_broken_rule_is_noticed(sabotage, promise, monkeypatch):
    sabotage(monkeypatch.setattr)
    for seed in dict.fromkeys([LIKELY_SEEDS.get(sabotage, 0), *range(200)]):
        try:
            simulate(seed)
        except Violation as violation:
            if violation.promise == promise:
                assert f"SEED={seed}" in violation.__notes__[0]
                return
    pytest.fail(f"no seed broke {promise}")
