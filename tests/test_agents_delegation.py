"""Sub-agents, delegated groups, and kills in the middle of it all."""

import contextlib
import json
import sqlite3
import threading

import agents_rig
import pytest
from agents_cast import Flaky, Fractal, Lead
from agents_rig import failure_of
from support import is_alive, kill, notes, pid_of, until

from bulkheads import Child, InvalidSpec
from bulkheads.agents import Task, usage
from bulkheads.agents.testing import ModelServer, broken, fail, refuse, say, use

rig, shared_rig = agents_rig.rig, agents_rig.shared_rig


def topic_of(request):
    return request.prompt.partition("\n")[0]


def leading(*calls, researcher):
    """The lead makes these calls at once, and then ends."""

    def script(request):
        if request.system == "researcher":
            return researcher(request)
        return sum(calls[1:], calls[0]) if request.turn == 0 else "done"

    return script


def told(rig):
    return [(result.text, result.is_error) for result in rig.server.requests[-1].tool_results]


def test_sub_agents_run_at_once_in_processes_of_their_own_and_the_parent_sees_only_results(rig):
    all_here, pids = threading.Barrier(3), []

    def researcher(request):
        if request.turn == 0:
            all_here.wait(30)
            return say("A private thought.") + use("pid")
        pids.append(int(request.last_text))
        return {"score": int(topic_of(request))}

    lead = rig.add(Lead, leading(*(use("researcher", topic=n) for n in "123"), researcher=researcher))
    assert lead.call("run", "The plan.") == "done"
    assert told(rig) == [(f'{{"score":{n}}}', False) for n in "123"]
    assert len({*pids, pid_of(rig.node, lead.name)}) == 4
    for request in rig.server.requests:
        assert ("The plan." if request.system == "researcher" else "private") not in json.dumps(request.body)
    offered = rig.server.requests[0].body["tools"][1]
    assert (offered["description"], offered["input_schema"]["required"]) == ("Looks one thing up.", ["topic"])
    until(lambda: not rig.helpers() and not any(map(is_alive, pids)))
    assert usage(rig.node.history)[f"{lead.name}/Researcher"].requests == 6


def test_max_parallel_bounds_the_processes(rig):
    pids = set()

    def researcher(request):
        if request.turn == 0:
            return use("pid")
        pids.add(request.last_text)
        return {"score": int(topic_of(request))}

    assert rig.add(Lead, researcher, max_parallel=2).call("survey", list("12345")) == [1, 2, 3, 4, 5]
    assert len(pids) == 2


def test_the_parent_sees_a_short_failure_once_the_attempts_are_spent(rig):
    calls = use("researcher", topic="bad"), use("researcher", subject="x"), use("researcher", topic="good")
    script = leading(*calls, researcher=lambda r: {"score": 1} if topic_of(r) == "good" else refuse("Never!"))
    reply = rig.add(Lead, script).submit("run", "Go.")
    assert (reply.result(), rig.failures(reply)) == ("done", [])
    bad, wrong, good = told(rig)
    assert bad[0].startswith("It failed (refusal): the model refused")
    assert "Traceback" not in bad[0]
    assert wrong[0].startswith("The arguments are not valid")
    assert (bad[1], wrong[1], good) == (True, True, ('{"score":1}', False))
    assert sum(topic_of(request) == "bad" for request in rig.server.requests) == 3


def test_a_sub_agent_uses_its_parents_provider_unless_it_sets_its_own(rig):
    with ModelServer(say("hi"), key="sk-other-dummy-key") as other:
        lead = rig.add(Lead, ["here"], base_url=other.url, api_key_env="OTHER_KEY", model="parents")
        assert lead.call("by_path", {}) == lead.call("by_path", {"model": "own"}) == ["hi"]
        assert lead.call("by_path", {"base_url": rig.server.url}) == ["here"]
    assert [request.model for request in other.requests] == ["parents", "own"]


def test_sub_agents_nest_only_so_deep(rig):
    agent = rig.add(Fractal, lambda r: r.last_text if r.turn else use("deeper", task="Go."), max_depth=2)
    assert agent.call("run", "Go.").startswith("It failed (too_deep)")
    assert len(rig.server.requests) == 6
    until(lambda: not rig.helpers())


def test_a_task_needs_an_actor():
    with pytest.raises(InvalidSpec, match="an actor class, a Child or a name"):
        Task(dict)


# Groups


def plan(tmp_path, *jobs, **terms):
    log = str(tmp_path / "log")
    return {
        "jobs": [{"name": name, "log": log} | job for name, job in zip("abc", jobs, strict=False)],
        **terms,
    }


@pytest.mark.parametrize(
    ("strategy", "results"),
    [("one_for_one", "a1 b2 c1"), ("one_for_all", "a2 b2 c2"), ("rest_for_one", "a1 b2 c2")],
)
def test_the_strategy_says_what_is_done_again(rig, tmp_path, strategy, results):
    group = plan(tmp_path, {}, {"failures": 1}, {}, strategy=strategy)
    assert rig.add(Lead).call("group", group) == results.split()
    until(lambda: not rig.helpers())


def test_a_dependent_task_waits_for_those_before_it_and_hears_what_failed(rig, tmp_path):
    group = plan(tmp_path, {"failures": 1}, {"dependent": True}, strategy="rest_for_one")
    assert rig.add(Lead).call("group", group) == ["a2", "b1 ['a2'] Flaky failed (flaked): not yet. "]
    assert notes(tmp_path / "log") == ["a", "a", "b"]


def test_a_group_gives_up_and_a_retry_of_its_letter_keeps_what_was_done(rig, tmp_path):
    lead = rig.add(Lead)
    failure = failure_of(lead.submit("group", plan(tmp_path, {}, {"failures": 4, "words": 1000})))
    assert (failure.reason, sorted(notes(tmp_path / "log"))) == ("delegation_failed", list("abbb"))
    assert len(failure.remote_text) < 400
    rig.node.retry_dead_letter(failure.message_id)
    rig.wait_until_handled(lead)
    assert rig.node.history.message(failure.message_id).reply == ["a1", "b5"]


def test_a_handler_can_catch_the_failure_of_a_group(rig, tmp_path):
    lead = rig.add(Lead)
    assert lead.call("blame", plan(tmp_path, {}, {"failures": 1}, max_restarts=0)) == (1, "flaked")
    assert lead.call("blame", plan(tmp_path, {"to": "nobody"})) == (0, "unknown_actor")


def test_a_task_can_go_to_a_listed_child(rig, tmp_path):
    listed = rig.add(Flaky)
    assert rig.add(Lead).call("group", plan(tmp_path, {"to": listed.name})) == ["a1"]
    assert rig.node.status()[listed.name].handled == 1


def test_a_group_does_not_redo_what_the_provider_will_never_take(rig):
    failure = failure_of(rig.add(Lead, fail(403)).submit("survey", ["a"]))
    assert (failure.reason, len(rig.server.requests)) == ("delegation_failed", 1)
    assert "provider_error" in failure.remote_text


def test_a_sub_agent_that_cannot_start_is_a_failed_task(rig):
    failure = failure_of(rig.add(Lead).submit("by_path", {"api_key_env": "UNSET_KEY"}))
    assert "UNSET_KEY is not set" in failure.remote_text


def test_a_parent_outwaits_its_own_deadline(rig, tmp_path):
    lead = rig.add(Lead, child={"handler_timeout_s": 0.5, "max_attempts": 2})
    reply = lead.submit("group", plan(tmp_path, {"gate": str(tmp_path / "gate")}))
    rig.node.flush()
    until(lambda: len(rig.node.trace(reply.message_id)[0].failures) >= 2)
    (tmp_path / "gate").touch()
    assert (reply.result(), rig.failures(reply), notes(tmp_path / "log")) == (["a1"], [], ["a"])


# Kills


def story(log):
    """Each request of one task, by its system prompt and turn."""
    return {
        ("lead", 0): use("jot", path=log, text="a") + use("jot", path=log, text="b"),
        ("lead", 1): use("researcher", topic="it") + use("jot", path=log, text="c"),
        ("researcher", 0): use("jot", path=log, text="d"),
        ("researcher", 1): say({"score": 7}),
        ("lead", 2): use("jot", path=log, text="e"),
        ("lead", 3): None,
    }


def tell(replies, request):
    if reply := replies[request.system, request.turn]:
        return reply
    results = (block for message in request.messages for block in message["content"])
    return " ".join(block["content"] for block in results if block["type"] == "tool_result")


def assert_told_once(server, log, result):
    assert result == 'jotted a jotted b {"score":7} jotted c jotted e'
    assert [(request.system, request.turn) for request in server.finished] == list(story(log))
    assert sorted(notes(log)) == list("abcde")


def has_step(rig, text):
    with contextlib.closing(sqlite3.connect(f"file:{rig.state_dir}/journal.db?mode=ro", uri=True)) as db:
        return db.execute("SELECT 1 FROM steps WHERE instr(value, ?)", [text]).fetchone()


@pytest.mark.timeout(300)  # each new supervisor process waits for the SDK to be imported
@pytest.mark.parametrize("victim", ["lead", "every agent", "supervisor"])
def test_a_kill_after_each_turn_repeats_no_finished_request_and_no_tool(rig, tmp_path, victim):
    log, gate = str(tmp_path / "log"), tmp_path / "gate"
    replies, struck = story(log), []

    def strike():
        pids = [pid_of(rig.node, name) for name in (lead.name, *(rig.helpers() if victim != "lead" else ()))]
        for pid in [rig.node.pid] if victim == "supervisor" else pids:
            kill(pid)
        until(lambda: not any(map(is_alive, pids)))

    def script(request):
        """A request shows that the turn before it is over."""
        if (place := (request.system, request.turn)) in (("lead", 0), *struck):
            return tell(replies, request)
        struck.append(place)
        if place == ("researcher", 0):  # the lead's tool runs meanwhile, and a kill inside it may repeat it
            until(lambda: has_step(rig, b"jotted c"))
        strike()
        return (
            tell(replies, request) if (victim, place[0]) == ("lead", "researcher") else broken("no_response")
        )

    lead = rig.add(Lead, script)
    reply = lead.submit("run_and_hold", ("Go.", str(gate)))
    until(lambda: notes(f"{gate}.held") or reply.done(), 250)
    strike()
    gate.touch()
    assert_told_once(rig.server, log, reply.result())
    assert (len(struck), len(notes(f"{gate}.held"))) == (5, 2)
    until(lambda: not rig.helpers())


def test_a_node_that_stops_in_a_delegation_resumes_it(rig, run, tmp_path):
    log = str(tmp_path / "log")
    replies, asked, stopped = story(log), threading.Event(), threading.Event()

    def script(request):
        if (request.system, request.turn) == ("researcher", 1) and not stopped.is_set():
            asked.set()
            stopped.wait(60)
            return broken("no_response")
        return tell(replies, request)

    rig.server.script = script
    lead = Child("lead", Lead, shutdown_s=1)
    node = run(lead)
    message_id = node.ref("lead").send("run", "Go.")
    assert asked.wait(30)
    node.stop()
    stopped.set()
    node = run(lead)
    until(lambda: node.status()["lead"].handled)
    assert_told_once(rig.server, log, node.history.message(message_id).reply)
