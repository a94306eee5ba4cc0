"""Contracts, named failures, tools and settings."""

import subprocess
import sys
import threading

import pytest
import support.agents
from support import notes
from support.actors.agents import (
    Analysis,
    Analyst,
    Clash,
    Hoarder,
    Idle,
    Overrider,
    Plain,
    Report,
    Shadow,
    Starry,
    Worker,
)
from support.agents import failure_of

from bulkheads import ChildError
from bulkheads.agents import SimpleAgent, limits
from bulkheads.agents.testing import (
    ModelServer,
    empty,
    model_context_window_exceeded,
    pause_turn,
    refuse,
    say,
    too_long,
    truncated,
    use,
)

pytestmark = pytest.mark.sdk

rig = support.agents.harness_rig

# Contracts


def test_a_typed_task_gives_a_validated_result(rig):
    rig.server.script = [use("read_file", path="q3.txt"), Analysis(score=7)]
    assert rig.node.ref("analyst").call(Analyst.analyze, Report(path="q3.txt")) == Analysis(score=7)
    first, second = rig.server.requests
    assert (first.model, first.system) == ("claude-sonnet-5-5", "You review quarterly reports.")
    assert first.prompt.startswith('{"path":"q3.txt"}')
    assert '"maximum":10' in first.prompt
    assert first.body["output_config"]["format"]["schema"]["required"] == ["score"]
    assert [(result.name, result.is_error) for result in second.tool_results] == [("read_file", False)]


def test_each_task_has_a_fresh_context(rig):
    agent = rig.add(Plain, ["a", "b", "c"])
    assert [agent.call("run", "One."), *agent.call("each", ["Two.", "Two."])] == ["a", "b", "c"]
    assert [len(request.messages) for request in rig.server.requests] == [1, 1, 1]
    assert not {"tools", "system", "output_config"} & rig.server.requests[0].body.keys()


def test_invalid_output_is_asked_for_again_with_the_error(rig):
    agent = rig.add(Plain, ["Sure!", {"score": 11}, '```json\n{"score": 3}\n```'])
    reply = agent.submit("shaped", "Analysis")
    assert reply.result() == {"score": 3}
    assert "Invalid JSON" in rig.server.requests[1].last_text
    assert "score: Input should be less than or equal to 10" in rig.server.requests[2].last_text
    assert rig.failures(reply) == []


def test_a_result_over_the_token_limit_is_asked_for_again(rig):
    assert rig.add(Plain, ["x" * 41, "y" * 40], max_result_tokens=10).call("run", "Go.") == "y" * 40
    assert "the limit is 10" in rig.server.requests[1].last_text


@pytest.mark.parametrize(
    ("output", "value", "is_enforced"),
    [
        ("Tally", {"counts": {"a": 1}}, False),
        ("Point", {"at": (1, "a")}, False),
        ("Outline", {"parts": [{"parts": []}]}, False),
        ("Loose", {"value": [1, {"a": None}]}, False),
        ("Any", {"a": [1]}, False),
        ("list", [{"score": 1}], False),
        ("int", 4, False),
        ("Home", {"pet": {"kind": "dog", "tricks": ["sit", "beg"]}, "name": None}, True),
    ],
)
def test_a_schema_is_enforced_only_if_the_api_keeps_its_meaning(rig, output, value, is_enforced):
    assert rig.add(Plain, [say(value)]).call("shaped", output) == value
    assert ("output_config" in rig.server.requests[0].body) == is_enforced
    assert "JSON Schema" in rig.server.requests[0].prompt


def test_a_paused_turn_is_sent_back_and_goes_on(rig):
    assert rig.add(Plain, [pause_turn(), "done"]).call("run", "Go.") == "done"
    assert rig.server.requests[1].messages[-1]["role"] == "assistant"


def test_an_empty_task_is_not_sent(rig):
    assert failure_of(rig.add(Plain, []).submit("run", " ")).reason == "invalid_payload"


# Failures

ADD = use("add", a=1)
FAILURES = [
    ("refusal", {}, [refuse("I will not.")]),
    ("empty_reply", {"max_repairs": 0}, [empty()]),
    ("empty_reply", {}, [" \n"] * 3),
    ("invalid_output", {}, [say("{", stop_reason="schema_enforcement_failed") + ADD] * 3),
    ("truncated", {}, [truncated()]),
    ("truncated", {}, [truncated(use("add", a=1, b=23456))]),
    ("truncated", {}, [say("a reply", stop_reason="a_new_reason")]),
    ("invalid_output", {"max_result_tokens": 2}, ["far too long"] * 3),
    ("turn_limit", {"max_turns": 3}, [use("add", a=a) for a in range(3)]),
    ("turn_limit", {"max_turns": 2}, [pause_turn()] * 2),
    ("tool_loop", {}, [ADD] * 4),
    ("tool_loop", {"max_repeats": 1}, [ADD, use("add", a=2), ADD, use("add", a=2)]),
    ("context_limit", {"max_context_tokens": 2000}, [use("repeat", text="x", times=9000)]),
    ("context_limit", {}, [ADD, too_long()]),
    ("context_limit", {}, [ADD, too_long("llama.cpp")]),
    ("context_limit", {}, [model_context_window_exceeded()]),
]


@pytest.mark.parametrize(("reason", "settings", "replies"), FAILURES, ids=[case[0] for case in FAILURES])
def test_a_failure_is_named_and_the_next_attempt_is_clean_and_told_why(rig, reason, settings, replies):
    reply = rig.add(Worker, [*replies, "fine"], **settings).submit("run", "Go.")
    assert reply.result() == "fine"
    assert rig.failures(reply) == [reason]
    last = rig.server.requests[-1]
    assert len(last.messages) == 1
    assert last.prompt.startswith("Go.")
    assert f"- {reason}: " in last.prompt
    assert rig.node.status()[rig.added[0]].restarts == 0


def test_a_tool_call_that_was_cut_short_is_not_run(rig, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    cut = truncated(use("hold", gate=str(gate)) + use("add", a=1, b=23456))
    assert rig.add(Worker, [cut, "fine"]).call("run", "Go.") == "fine"
    assert notes(f"{gate}.held") == []


def test_a_call_that_recurs_between_new_ones_is_no_loop(rig):
    script = [reply for a in range(2, 8) for reply in (use("add", a=a), ADD)]
    reply = rig.add(Worker, [*script, "fine"]).submit("run", "Go.")
    assert (reply.result(), rig.failures(reply)) == ("fine", [])


@pytest.mark.parametrize(
    ("check", "told"),
    [("false", "said no"), ("async", "said no"), ("complaint", "write more"), ("raises", "write more")],
)
def test_a_result_that_fails_the_check_ends_the_attempt(rig, check, told):
    reply = rig.add(Plain, ["no", "enough"]).submit("checked", check)
    assert (reply.result(), rig.failures(reply)) == ("enough", ["check_failed"])
    assert rig.server.requests[1].turn == 0
    assert told in rig.server.requests[1].prompt


def test_a_check_that_returns_a_list_passes_nothing(rig):
    assert "check must return" in str(failure_of(rig.add(Plain, ["no"]).submit("checked", "list")))


@pytest.mark.parametrize(("child", "attempts"), [({}, 3), ({"max_attempts": 1}, 1), ({"max_attempts": 5}, 5)])
def test_the_last_attempt_fails_the_caller_and_a_retried_letter_starts_anew(rig, child, attempts):
    agent = rig.add(Plain, refuse(), child=child)
    failure = failure_of(agent.submit("run", "Go."))
    assert (failure.reason, len(rig.server.requests)) == ("refusal", attempts)
    rig.server.script = ["fine"]
    rig.node.retry_dead_letter(failure.message_id)
    rig.wait_until_handled(agent)
    assert rig.node.history.message(failure.message_id).reply == "fine"
    assert (len(rig.server.requests), rig.server.requests[-1].turn) == (attempts + 1, 0)


def test_a_task_that_can_never_fit_is_sent_once_and_again_only_when_its_letter_is_retried(rig):
    agent = rig.add(Plain, [too_long(), "fine"])
    failure = failure_of(agent.submit("run", "Go."))
    assert (failure.reason, len(rig.server.requests)) == ("context_limit", 1)
    rig.node.retry_dead_letter(failure.message_id)
    rig.wait_until_handled(agent)
    assert rig.server.requests[1].body == rig.server.requests[0].body


def test_a_task_over_the_context_limit_is_not_sent(rig):
    failure = failure_of(rig.add(Plain, [], max_context_tokens=100).submit("run", "x" * 1000))
    assert (failure.reason, rig.server.requests) == ("context_limit", [])


def test_a_later_failure_does_not_repeat_an_earlier_ask(rig):
    assert rig.add(Plain, ["a", refuse(), "b"]).call("each", ["One.", "Two."]) == ["a", "b"]
    assert [request.prompt[:4] for request in rig.server.requests] == ["One.", "Two.", "Two."]


def test_a_handler_can_catch_a_failure(rig):
    reply = rig.add(Plain, [empty(), "sorry"], max_repairs=0).submit("or_else", "Go.")
    assert (reply.result(), rig.failures(reply)) == ("sorry", [])
    assert rig.server.requests[1].prompt.startswith("Explain empty_reply.")


@pytest.mark.parametrize(("kind", "payload"), [("run", "Go."), ("together", ["Go."])])
def test_a_named_failure_shows_only_the_users_frames(rig, kind, payload):
    shown = failure_of(rig.add(Worker, refuse()).submit(kind, payload)).remote_traceback
    assert ("actors/agents.py" in shown, "bulkheads/agents/" in shown) == (True, False)
    rig.server.script = [use("trip", how="reject")]
    assert "in trip" in failure_of(rig.add(Worker).submit(kind, payload)).remote_traceback


def test_a_conversation_ends_by_name_before_its_message_runs_out_of_steps(rig, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 21)
    agent = rig.add(Worker, lambda request: use("add", a=request.turn), max_turns=3)
    reply = agent.submit("run", "Go.")
    assert (failure_of(reply).reason, rig.failures(reply)[0]) == ("step_limit", "turn_limit")
    assert [request.turn for request in rig.server.requests] == [0, 1, 2, 0, 1]


# Tools


def results_of(rig, actor, calls, kind="run", payload="Go."):
    rig.add(actor, [calls, "fine"]).call(kind, payload)
    return [(result.text, result.is_error) for result in rig.server.requests[1].tool_results]


def test_a_tool_is_described_by_its_signature_and_gets_typed_arguments(rig):
    calls = use("add", a=2) + use("score", analysis={"score": 4}) + use("repeat", text="", times=1)
    assert results_of(rig, Worker, calls) == [
        ("3", False),
        ('{"path":"Analysis-4"}', False),
        ("(empty)", False),
    ]
    add = rig.server.requests[0].body["tools"][0]
    assert (add["name"], add["description"]) == ("add", "Add two numbers.")
    assert add["input_schema"]["properties"] == {
        "a": {"type": "integer"},
        "b": {"type": "integer", "default": 1},
    }
    assert add["input_schema"]["required"] == ["a"]


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (use("add", a="two"), "The arguments are not valid: a: Input should be a valid integer"),
        (use("add"), "The arguments are not valid: a: Field required"),
        (use("add", a=1, c=1), "The arguments are not valid: c: Extra inputs"),
        (use("trip", how="told"), "it broke"),
        (use("trip", how="bug"), "ZeroDivisionError: it broke"),
        (use("run", task="a handler"), "There is no such tool. The tools are: add, "),
        (use("write_todo", text="not offered"), "There is no such tool."),
    ],
)
def test_a_call_that_goes_wrong_is_told_to_the_model(rig, call, told):
    (text, is_error), after = results_of(rig, Worker, call + use("add", a=5))
    assert text.startswith(told)
    assert (is_error, after) == (True, ("6", False))


def test_a_tool_can_reject_the_message(rig):
    assert failure_of(rig.add(Worker, [use("trip", how="reject")]).submit("run", "Go.")).reason == "rejected"


def test_an_override_is_still_a_tool_and_none_removes_one(rig):
    assert results_of(rig, Overrider, use("add", a=3, b=4)) == [("12", False)]
    assert "repeat" not in rig.server.requests[0].tools


@pytest.mark.parametrize(
    ("kind", "payload", "told"), [("run", "Go.", "false"), ("together", ["Go."], "true")]
)
def test_an_async_tool_runs_on_the_handlers_loop_if_there_is_one(rig, kind, payload, told):
    assert results_of(rig, Worker, use("on_handler_loop"), kind, payload) == [(told, False)]


def test_async_asks_run_side_by_side(rig):
    tasks, all_here = list("abcdefgh"), threading.Barrier(8)

    def script(request):
        all_here.wait(30)
        return request.prompt[0].upper()

    assert rig.add(Plain, script).call("together", tasks) == list("ABCDEFGH")


def test_an_async_ask_that_fails_lets_the_others_store_their_replies(rig):
    retried = threading.Event()

    def script(request):
        if request.prompt.startswith("slow"):
            retried.wait(0.5)  # time for a retry that comes too early to show itself
            return "slow"
        if "refusal" not in request.prompt:
            return refuse()
        retried.set()
        return "good"

    assert rig.add(Worker, script).call("together", ["bad", "slow"]) == ["good", "slow"]
    assert sum(request.prompt.startswith("slow") for request in rig.server.requests) == 1


# Settings


def test_the_model_the_url_and_the_key_are_set_for_each_agent(rig):
    with ModelServer(["there"], key="sk-other-dummy-key") as other:
        settings = {"model": "m", "effort": "low", "max_tokens": 99}
        agent = rig.add(Plain, [], base_url=other.url, api_key_env="OTHER_KEY", **settings)
        assert agent.call("run", "Go.") == "there"
    body = other.requests[0].body
    assert (body["model"], body["output_config"], body["max_tokens"]) == ("m", {"effort": "low"}, 99)


@pytest.mark.parametrize(
    ("actor", "settings", "told"),
    [
        (Plain, {"max_turns": 0}, "max_turns = 0 is not valid"),
        (Plain, {"max_tokens": "9"}, "max_tokens = '9' is not valid"),
        (Plain, {"effort": "huge"}, "'low', 'medium'"),
        (Plain, {"price": {"input": 1}}, "output: Field required"),
        (Plain, {"modle": "m"}, "model"),
        (Plain, {"base_url": "localhost:1"}, "must begin with http://"),
        (Plain, {"base_url": "http://127.0.0.1:80a"}, "base_url has no valid host and port"),
        (Plain, {"base_url": "http://127.0.0.1:99999"}, "base_url has no valid host and port"),
        (Plain, {"base_url": "http://127.0.0.1:9"}, "ANTHROPIC_API_KEY is not sent there unasked"),
        (Plain, {"api_key_env": "sk-pasted-key"}, "the name of a variable, and not the key"),
        (Plain, {"api_key_env": "UNSET_KEY"}, "UNSET_KEY is not set"),
        (SimpleAgent, {"output": {"total": "money"}}, "total = 'money' is not a type"),
        (SimpleAgent, {"output": "support.actors.agents:Missing"}, "output cannot be used"),
        (Idle, {}, "has no @handler"),
        (Clash, {}, "price is a setting of every agent"),
        (Starry, {}, "Starry.search cannot be offered"),
        (Shadow, {}, "name of a built-in tool"),
        (Hoarder, {}, "Chat keeps state"),
    ],
)
def test_a_wrong_agent_does_not_start(rig, actor, settings, told):
    with pytest.raises(ChildError) as caught:
        rig.add(actor, **settings)
    assert told in str(caught.value)
    assert "sk-pasted-key" not in str(caught.value)


def test_the_sdk_is_not_imported_with_the_packages():
    code = (
        "import sys; from bulkheads import *; from bulkheads.agents import *;"
        "import bulkheads.agents.testing;"
        "print(sorted({'anthropic', 'httpx2', 'bulkheads.agents'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "['bulkheads.agents']\n"
