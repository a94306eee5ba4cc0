"""The built-in agent on OpenAI's two APIs, with the real SDK, and what any provider can be given."""

import pytest
import support.agents
from support.actors.providers import Helper, Sum, Worker, own_client
from support.agents import failure_of

from bulkheads import Child, ChildError
from bulkheads.agents import Budget, SimpleAgent, usage
from bulkheads.agents.providers.chat_format import ChatReader
from bulkheads.agents.providers.choice import provider_for
from bulkheads.agents.settings import AgentSettings
from bulkheads.agents.testing import (
    Response,
    broken,
    fail,
    refuse,
    say,
    spend_limit,
    think,
    too_long,
    truncated,
    use,
)
from bulkheads.agents.testing.replies import Part

pytestmark = pytest.mark.sdk

rig = support.agents.harness_rig
PATHS = {"openai": "/v1/chat/completions", "openai-responses": "/v1/responses"}
BOTH = pytest.mark.parametrize("provider", PATHS)
GPT = "gpt-4.1"


@BOTH
@pytest.mark.parametrize("kind", ["run", "arun"])
def test_tools_reasoning_streaming_usage_and_resuming(rig, provider, kind):
    script = [
        think("Hmm.") + use("add", a=1, b=2) + use("add", a=5),
        use("wipe"),
        say("All done.").with_usage(input_tokens=100, cache_read_input_tokens=900),
    ]
    rig.add(Budget, name="budget")
    agent = rig.add(Worker, script, provider=provider, model=GPT, effort="low")
    reply = agent.submit(kind, "Add.")
    rig.node.approve(rig.node.approvals()[0].id)
    assert reply.result() == "All done."
    first, second, third = rig.server.requests
    assert {first.path, third.path} == {PATHS[provider]} and first.system == "You work."
    assert [result.text for result in second.tool_results] == ["3", "6"]
    assert "Hmm." in str(third.body) and "'low'" in str(first.body)
    used = usage(rig.node.history)[agent.name]
    assert (used.requests, used.cache_read_tokens) == (3, 900)
    assert used.input_tokens == sum(each.usage["input_tokens"] for each in rig.server.requests)
    assert (
        rig.node.ref("budget").call("report")["spent_usd"] == pytest.approx(used.cost_usd) and used.cost_usd
    )
    rig.server.script = ["In some pieces."]
    assert "".join(agent.stream(kind, "Speak.")) == "In some pieces."


@BOTH
def test_structured_output(rig, provider):
    plain = rig.add(SimpleAgent, [{"total": 3}], provider=provider, model=GPT, output={"total": "int"})
    assert plain.call("run", "Add.") == {"total": 3}
    assert "'strict': True" in str(rig.server.requests[-1].body)
    with_tools = rig.add(Worker, ["three", {"total": 3}], provider=provider, model=GPT)
    assert with_tools.call(Worker.total, "Add.") == Sum(total=3)
    assert "json_schema" not in str(rig.server.requests[-1].body)


@BOTH
def test_an_outage_uses_no_attempt(rig, provider):
    hows = ("dropped", "early_end", "error_event", "empty_body", "no_response")
    script = [fail(500), fail(429, retry_after_s=1), *map(broken, hows), "fine"]
    agent = rig.add(Worker, script, child={"max_attempts": 1}, provider=provider, model=GPT)
    assert agent.call("run", "Go.") == "fine"


@BOTH
@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (fail(401), "provider_error"),
        (spend_limit(), "provider_spend_limit"),
        (too_long(), "context_limit"),
        (too_long("llama.cpp"), "context_limit"),
        (refuse("No."), "refusal"),
        (truncated(use("add", a=1, b=2)), "truncated"),
    ],
)
def test_failures_are_named(rig, provider, response, reason):
    agent = rig.add(Worker, response, child={"max_attempts": 1}, provider=provider, model=GPT)
    assert (failure_of(agent.submit("run", "Go.")).reason, len(rig.server.requests)) == (reason, 1)


@BOTH
def test_arguments_that_are_no_json_are_an_error_for_the_model(rig, provider):
    garbled = Response((Part("tool_use", '{"a": 1,', "add"),), "tool_use")
    agent = rig.add(Worker, [garbled, lambda request: request.last_text], provider=provider, model=GPT)
    assert agent.call("run", "Go.") == "Error: The arguments are not a JSON object."


def test_fragments_of_calls_are_joined_by_their_index():
    reader = ChatReader()
    for index, function in [
        (0, {"name": "f"}),
        (1, {"name": "g"}),
        (1, {"arguments": "{}"}),
        (0, {"arguments": '{"a":1}'}),
    ]:
        reader.take({"choices": [{"delta": {"tool_calls": [{"index": index, "function": function}]}}]})
    reader.take({"choices": [{"delta": {"reasoning": "why"}, "finish_reason": "stop"}]})
    reply = reader.reply()
    assert [(call["name"], call["input"]) for call in reply.calls] == [("f", {"a": 1}), ("g", {})]
    assert (reply.stop_reason, reply.said) == ("tool_use", "why")


def test_openais_own_address_gets_responses_and_a_schema_beside_tools(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy")
    request = {"model": GPT, "messages": [], "max_tokens": 5}
    bodies = [
        provider_for(type("Own", (AgentSettings,), {"provider": name})()).body_of(request)
        for name in ("openai", "openai-chat")
    ]
    assert (bodies[0]["max_output_tokens"], bodies[0]["store"], bodies[1]["max_completion_tokens"]) == (
        5,
        False,
        5,
    )


def test_one_node_mixes_providers_and_a_sub_agent_keeps_its_parents(rig):
    def script(request):
        return use("helper", task="Sub.") if request.prompt == "Lead." and not request.turn else request.path

    leader = rig.add(Worker, script, provider="openai", model=GPT, request_options={"temperature": 0.5})
    assert (leader.call("run", "Lead."), rig.add(Helper).call("run", "Own.")) == (
        PATHS["openai"],
        "/v1/messages",
    )
    assert [(r.model, r.body["temperature"]) for r in rig.server.requests[:3]] == [(GPT, 0.5)] * 3


@pytest.mark.parametrize("provider", ["anthropic", *PATHS])
def test_request_options_reach_the_request(rig, provider):
    options = {"metadata": {"user_id": "u"}, "extra_headers": {"x-team": "a"}}
    assert (
        rig.add(Worker, ["ok"], provider=provider, model=GPT, request_options=options).call("run", "Go.")
        == "ok"
    )
    (request,) = rig.server.requests
    assert (request.body["metadata"], request.headers["x-team"]) == ({"user_id": "u"}, "a")


class OwnClient(Worker):
    provider, model = "openai", GPT

    def __init__(self):
        self.sdk_client = own_client()


@pytest.mark.parametrize("kind", ["run", "arun"])
def test_an_own_client_is_used_and_its_key_scrubbed(rig, kind):
    agent = rig.add(OwnClient, [fail(500), f"It is {rig.server.key}"])
    assert agent.call(kind, "Go.") == "It is [key]"
    assert [request.headers["x-own"] for request in rig.server.requests] == ["yes", "yes"]
    assert usage(rig.node.history)[agent.name].requests == 2


def test_a_sub_agent_gets_a_client_only_by_its_name(rig):
    def script(request):
        return (
            use("helper", task="Sub.")
            if request.prompt == "Lead." and not request.turn
            else request.last_text
        )

    assert 'Set sdk_client = "module:function"' in rig.add(OwnClient, script).call("run", "Lead.")
    named = rig.add(Worker, provider="openai", model=GPT, sdk_client="support.actors.providers:own_client")
    assert named.call("run", "Lead.").startswith("Sub.")
    assert {request.headers.get("x-own") for request in rig.server.requests} == {"yes"}


@pytest.mark.parametrize(
    ("args", "mend"),
    [
        ({"provider": "openai"}, "Set model"),
        ({"provider": "opnai"}, "'openai'"),
        (
            {"provider": "openai", "model": GPT, "base_url": "http://127.0.0.1:1"},
            "OPENAI_API_KEY is not sent there",
        ),
        ({"request_options": {"stream": False}}, "cannot have 'stream'"),
        ({"sdk_client": "support.actors.providers:own_client"}, "needs a client of the package anthropic"),
        ({"sdk_client": "anthropic:AsyncAnthropic"}, "Give Anthropic instead"),
        ({"tools": ["add"]}, "list of plain functions"),
        ({"tools": ["support.actors.providers:add"] * 2}, "two tools"),
    ],
)
def test_mistakes_fail_the_start(rig, args, mend):
    with pytest.raises(ChildError, match=mend):
        rig.node.start_child("root", Child("a", SimpleAgent, args=args))


@pytest.mark.parametrize(
    ("request_", "fault"),
    [
        ({"messages": [{"role": "tool", "tool_call_id": "x", "content": "?"}]}, "No tool call found"),
        (
            {"messages": [{"role": "user", "content": "Hi"}], "extra_body": {"system": "s"}},
            "Unknown parameter",
        ),
        (
            {"input": [{"type": "function_call", "call_id": "x", "name": "f", "arguments": "{}"}]},
            "No tool output",
        ),
        ({"input": [{"type": "reasoning", "id": "rs_1", "summary": []}], "store": False}, "not persisted"),
        (
            {
                "input": "Hi",
                "tools": [
                    {"type": "function", "name": "f", "strict": True, "parameters": {"type": "object"}}
                ],
            },
            "additionalProperties",
        ),
    ],
)
def test_the_server_refuses_what_the_api_does(rig, request_, fault):
    import openai

    client = own_client()
    with pytest.raises(openai.BadRequestError, match=fault):
        (client.responses if "input" in request_ else client.chat.completions).create(model=GPT, **request_)
    assert rig.server.violations.pop()
