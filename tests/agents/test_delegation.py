"""Sub-agents, delegated groups, and kills in the middle of it all."""

import contextlib
import json
import sqlite3
import threading

import pytest
import support.agents
from support import is_alive, kill, notes, pid_of, until
from support.actors.agents import Chat, Chief, Clerk, Coordinator, Flaky, Fractal, Lead, Study, Teller, Worker
from support.agents import blocks, failure_of, is_append_only, tasks_in

from bulkheads import Child, InvalidSpec, UnknownActor
from bulkheads.agents import Task, usage
from bulkheads.agents.testing import ModelServer, broken, fail, refuse, say, use
from bulkheads.protocols.specs import DEFAULT_SHUTDOWN_S

pytestmark = pytest.mark.sdk

rig, shared_rig = support.agents.rig, support.agents.shared_rig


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
        lead = rig.add(
            Lead, ["here", "here too"], base_url=other.url, api_key_env="OTHER_KEY", model="parents"
        )
        assert lead.call("by_path", {}) == lead.call("by_path", {"model": "own"}) == ["hi"]
        assert lead.call("by_path", {"base_url": rig.server.url}) == ["here"]
        assert lead.call("by_path", {"api_key_env": "ANTHROPIC_API_KEY"}) == ["here too"]
    assert [request.model for request in other.requests] == ["parents", "own"]


def test_a_sub_agent_that_picks_its_provider_in_init_gets_neither_its_parents_key_nor_its_price(rig):
    with ModelServer(["there"]) as local:
        chief = rig.add(Chief, api_key_env="OTHER_KEY", price={"input": 1, "output": 1})
        assert chief.call("locally", local.url) == ["there"]
    assert "sk-other" not in str(local.requests[0].headers)
    rig.node.drain()
    assert usage(rig.node.history)[f"{chief.name}/local"].cost_usd is None


def test_sub_agents_nest_only_so_deep(rig):
    agent = rig.add(Fractal, lambda r: r.last_text if r.turn else use("deeper", task="Go."), max_depth=2)
    assert agent.call("run", "Go.").startswith("It failed (too_deep)")
    assert len(rig.server.requests) == 6
    until(lambda: not rig.helpers())


def test_a_task_needs_an_actor():
    with pytest.raises(InvalidSpec, match="an actor class, a Child or a name"):
        Task(dict)


# Groups


def plan(tmp_path, *jobs, **headers):
    log = str(tmp_path / "log")
    return {
        "jobs": [{"name": name, "log": log} | job for name, job in zip("abc", jobs, strict=False)],
        **headers,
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


def test_a_group_too_large_for_a_message_is_refused_before_any_task_is_sent(rig):
    failure = failure_of(rig.add(Lead, []).submit("survey", ["a"] * 5000))
    assert (failure.reason, rig.server.requests) == ("step_limit", [])
    assert "bulkheads/agents/" not in failure.remote_traceback


def test_any_actor_can_delegate_and_needs_no_key(rig, tmp_path):
    clerk = rig.add(Clerk, child={"env": {"ANTHROPIC_API_KEY": ""}})
    assert clerk.call("run", plan(tmp_path, {}, {"failures": 1})["jobs"]) == ["a1", "b2"]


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


# Halts


def halting(rig, error):
    """The topic "broke" meets the error in its second turn, once."""
    errors = [error]

    def researcher(request):
        if (topic_of(request), request.turn) == ("broke", 1) and errors:
            return errors.pop()
        return {"score": 1} if request.turn else use("pid")

    calls = use("researcher", topic="good"), use("researcher", topic="broke")
    rig.server.script = leading(*calls, researcher=researcher)


def turns_on_retry(rig, parent, failure):
    until(lambda: not rig.helpers())
    rig.server.requests.clear()
    rig.node.retry_dead_letter(failure.message_id)
    rig.wait_until_handled(parent)
    return [(topic_of(request), request.turn) for request in rig.server.requests]


@pytest.mark.parametrize(
    ("actor", "kind", "error"), [(Coordinator, "run", 403), (Chief, "through_coordinator", 402)]
)
def test_a_halted_task_resumes_at_its_turn_and_no_sibling_is_redone(rig, actor, kind, error):
    halting(rig, fail(error))
    parent = rig.add(actor)
    failure = failure_of(parent.submit(kind, ["good", "broke"]))
    assert (failure.reason, len(rig.server.requests)) == ("delegation_failed", 4)
    assert turns_on_retry(rig, parent, failure) == [("broke", 1)]
    assert rig.node.history.message(failure.message_id).reply == [1, 1]
    assert [letter for letter in rig.node.dead_letters() if letter.trace_id == failure.message_id] == []


def test_a_halted_stage_of_a_workflow_resumes_at_its_turn(rig):
    halting(rig, fail(402))
    study = rig.add(Study)
    failure = failure_of(study.submit("run", "broke"))
    assert (failure.reason, turns_on_retry(rig, study, failure)) == ("workflow_failed", [("broke", 1)])


def test_a_halted_tool_halts_its_parent_and_resumes_with_the_parents_new_settings(rig):
    halting(rig, fail(402))
    lead = rig.add(Lead)
    failure = failure_of(lead.submit("run", "Go."))
    assert (failure.reason, len(rig.server.requests)) == ("provider_spend_limit", 5)
    rig.remove(lead.name)
    rig.add(Lead, name=lead.name, model="cheaper")
    assert turns_on_retry(rig, lead, failure) == [("broke", 1), ("Go.", 1)]
    assert (told(rig), rig.server.requests[0].model) == ([('{"score":1}', False)] * 2, "cheaper")


def test_a_halted_task_still_resumes_if_its_own_letter_was_retried_first(rig):
    halting(rig, fail(402))
    lead = rig.add(Lead)
    failure = failure_of(lead.submit("survey", ["broke"]))
    until(lambda: not rig.helpers())
    (own,) = (d for d in rig.node.dead_letters() if d.trace_id == failure.message_id != d.id)
    with contextlib.suppress(UnknownActor):
        rig.node.retry_dead_letter(own.id)
    assert turns_on_retry(rig, lead, failure) == [("broke", 1)]


def test_a_halted_task_whose_own_letter_was_purged_starts_anew(rig):
    halting(rig, fail(402))
    lead = rig.add(Lead)
    failure = failure_of(lead.submit("survey", ["broke"]))
    rig.node.purge_dead_letters(d.id for d in rig.node.dead_letters() if d.id != failure.message_id)
    assert turns_on_retry(rig, lead, failure) == [("broke", 0), ("broke", 1)]


def test_a_provider_error_in_a_tool_is_told_to_the_model(rig):
    halting(rig, fail(400))
    assert rig.add(Lead).call("run", "Go.") == "done"
    assert told(rig)[1][0].startswith("It failed (provider_error)")


# Kills


def test_a_kill_inside_a_tool_runs_it_again(rig, tmp_path):
    gate = tmp_path / "gate"
    reply = rig.add(Worker, [use("hold", gate=str(gate)), "fine"]).submit("run", "Go.")
    kill(int(until(lambda: notes(f"{gate}.held"))[0]))
    gate.touch()
    assert (reply.result(), len(notes(f"{gate}.held"))) == ("fine", 2)


def test_a_kill_inside_a_tool_that_must_not_repeat_is_a_dead_letter(rig, tmp_path):
    gate = tmp_path / "gate"
    reply = rig.add(Worker, [use("pay", gate=str(gate))]).submit("run", "Go.")
    kill(int(until(lambda: notes(f"{gate}.held"))[0]))
    assert (failure_of(reply).reason, len(notes(f"{gate}.held"))) == ("interrupted", 1)
    assert "tool:pay" in str(failure_of(reply))


def test_a_kept_conversation_goes_on_with_its_thinking_across_a_kill(rig):
    chat = rig.add(Chat, [use("add", a=1), "two", "three"])
    assert chat.call("run", "Task 1") == "two"
    kill(pid_of(rig.node, chat.name))
    assert chat.call("run", "Task 2") == "three"
    assert is_append_only(rig.server.requests)
    assert tasks_in(rig.server.requests[-1]) == ["Task 1", "Task 2"]
    assert len(blocks(rig.server.requests[-1], "thinking")) == 2


def test_a_task_cancelled_inside_a_tool_leaves_no_unanswered_call(rig, tmp_path):
    chat = rig.add(Chat, ["one", use("hold", gate=str(tmp_path / "gate")), "three"])
    chat.call("run", "Task 1")
    held = chat.send("run", "Task 2")
    until(lambda: notes(tmp_path / "gate.held"))
    rig.node.cancel(held)
    assert chat.call("run", "Task 3") == "three"
    assert tasks_in(rig.server.requests[-1]) == ["Task 1", "Task 2", "Task 3"]


def test_the_todo_is_recited_last_and_earlier_recitations_stay_even_across_a_kill(rig):
    def kill_agent(_):
        kill(pid := pid_of(rig.node, agent.name))
        until(lambda: not is_alive(pid))
        return say("unheard")

    script = [use("write_todo", text="- [ ] a"), use("add", a=1), use("write_todo", text="- [x] a")]
    agent = rig.add(Chat, [*script, kill_agent, use("write_todo", text=5), "one", "two"], todo=True)
    assert [agent.call("run", "Task 1"), agent.call("run", "Task 2")] == ["one", "two"]
    recited = ["todo.md" + request.last_text.rpartition("\ntodo.md")[2] for request in rig.server.requests]
    assert all(
        request.messages[-1]["content"][-1]["type"] == "tool_result" for request in rig.server.requests[1:6]
    )
    assert recited[0].startswith("todo.md is empty")
    assert recited[1:] == ["todo.md:\n- [ ] a"] * 2 + ["todo.md:\n- [x] a"] * 4
    assert is_append_only(rig.server.requests)
    assert [path.read_text() for path in (rig.state_dir / "workspaces" / agent.name).rglob("todo.md")] == [
        "- [x] a"
    ]


def test_what_a_tool_sent_and_changed_survives_a_kill(rig, tmp_path):
    def kill_agent(_):
        kill(pid := pid_of(rig.node, teller.name))
        until(lambda: not is_alive(pid))
        return broken("no_response")

    job, listed = plan(tmp_path, {})["jobs"][0], rig.add(Flaky)
    teller = rig.add(Teller, [use("book", to=listed.name, job=job), kill_agent, "booked"])
    assert teller.call("run", "Go.") == "booked"
    rig.node.drain()
    assert (teller.call("counts"), notes(tmp_path / "log")) == ({"booked": 1}, ["a"])
    assert rig.node.status()[teller.name].restarts == 1


def test_a_stop_waits_only_for_the_reply_in_flight_and_that_is_kept(rig):
    def stop_agent(_):
        stopper.start()
        until(lambda: rig.node.status()[agent.name].state != "running")
        return use("add", a=1)

    agent = rig.add(Worker, [stop_agent, "fine"])
    stopper = threading.Thread(target=rig.node.terminate_child, args=[agent.name])
    agent.send("run", "Go.")
    until(lambda: rig.server.finished)
    stopper.join()
    assert len(rig.server.requests) == 1
    rig.node.restart_child(agent.name)
    rig.wait_until_handled(agent)
    assert [request.turn for request in rig.server.requests] == [0, 1]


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
@pytest.mark.slow
def test_a_kill_after_each_turn_repeats_no_finished_request_and_no_tool(rig, tmp_path, victim):
    log, gate = str(tmp_path / "log"), tmp_path / "gate"
    replies, struck = story(log), []

    def strike():
        pids = [pid_of(rig.node, lead.name)]
        if victim != "lead":  # a helper has a process only while it works
            pids += [
                pid for name, status in rig.node.status().items() if status.helper for pid in status.pids
            ]
        for pid in [rig.node.pid] if victim == "supervisor" else pids:
            with contextlib.suppress(ProcessLookupError):  # an idle helper may have just left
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


@pytest.mark.slow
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


def test_only_a_sub_agents_result_has_a_limit_by_default(rig):
    long = "word " * 4_000
    assert rig.add(Lead, [long, "short"]).call("by_path", {}) == ["short"]
    assert "the limit is 4,000" in rig.server.requests[1].last_text


@pytest.mark.slow
def test_a_stop_waits_past_the_default_limit_for_a_reply_in_flight(rig):
    def outlast_the_limit(_):
        stopping.start()
        stopping.join(DEFAULT_SHUTDOWN_S + 1.5)
        return "paid for once"

    agent = rig.add(Worker, [outlast_the_limit, "paid for twice"])
    stopping = threading.Thread(target=rig.node.terminate_child, args=[agent.name])
    assert agent.call("run", "Go.") == "paid for once"
    stopping.join()
