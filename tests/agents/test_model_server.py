"""The scripted model server, as the real SDK sees it over HTTP."""

import ast
import os
import ssl
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import httpx2
import pydantic
import pytest

from bulkheads.agents import testing
from bulkheads.agents.testing import (
    ModelServer,
    broken,
    cache,
    connection,
    empty,
    fail,
    model_context_window_exceeded,
    pause_turn,
    refuse,
    say,
    spend_limit,
    think,
    too_long,
    truncated,
    use,
)
from bulkheads.agents.testing.prefixes import prefixes_of

TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Never used, but it spares each client loading certificates.
MARK = {"type": "ephemeral"}
LONG = "word" * 600


def user(*content):
    return {"role": "user", "content": [text(c) if isinstance(c, str) else c for c in content]}


def assistant(*content):
    return user(*content) | {"role": "assistant"}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def call(name):
    return {"type": "tool_use", "id": name, "name": "read", "input": {}}


def result(name, content="done", **more):
    return {"type": "tool_result", "tool_use_id": name, "content": content, **more}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def tool(name="read", schema=None, **more):
    return {"name": name, "input_schema": schema or record(), **more}


def output(schema):
    return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}


def client_of(server, key=None):
    http = anthropic.DefaultHttpxClient(verify=TLS)
    return anthropic.Anthropic(
        api_key=key or server.key, base_url=server.url, max_retries=0, http_client=http
    )


def send(client, streamed=True, **params):
    params = {"model": "claude-sonnet-5-5", "max_tokens": 1000, "messages": [user("hi")]} | params
    if not streamed:
        return client.messages.create(**params)
    with client.messages.stream(**params) as stream:
        return stream.get_final_message()


def echo(message):
    return {"role": "assistant", "content": message.to_dict()["content"]}


def prompt_usage(message):
    usage = message.usage
    return usage.input_tokens, usage.cache_creation_input_tokens, usage.cache_read_input_tokens


@pytest.fixture
def server():
    with ModelServer(say("ok")) as server:
        yield server


@pytest.fixture
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture(params=[True, False], ids=["streamed", "whole"])
def ask(request, client):
    return lambda **params: send(client, request.param, **params)


# Replies


def test_a_conversation_with_parallel_calls(server, ask):
    server.script = [say("Looking.") + use("read", path="é.txt") + use("count", tool_name=[1]), {"score": 3}]
    setup = {"system": "Be brief.", "tools": [tool("read"), tool("count")]}
    first = ask(**setup)
    thinking, words, read, count = first.content
    assert (thinking.type, thinking.thinking, words.text) == ("thinking", "", "Looking.")
    assert (first.stop_reason, read.input, count.input) == ("tool_use", {"path": "é.txt"}, {"tool_name": [1]})

    results = user(result(read.id, "a"), result(count.id, [text("b")], is_error=True), "Go on.")
    second = ask(messages=[user("hi"), echo(first), results], **setup)
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", '{"score": 3}')

    assert server.finished == server.requests and not server.violations
    seen = server.requests[1]
    assert (seen.model, seen.system, seen.tools) == ("claude-sonnet-5-5", "Be brief.", ["read", "count"])
    assert (seen.prompt, seen.last_text, seen.turn, seen.status) == ("hi", "a\nb\nGo on.", 1, 200)
    assert [(r.name, r.text, r.is_error) for r in seen.tool_results] == [
        ("read", "a", False),
        ("count", "b", True),
    ]
    assert seen.usage == second.usage.to_dict()
    assert server.key not in repr(seen)


def test_a_stream_comes_in_pieces_and_keeps_its_connection(server, client):
    threads = set()

    def script(request):
        threads.add(threading.current_thread())
        return say("several pieces") + use("read", path="a.txt")

    server.script = script
    for _ in range(2):
        events = client.messages.create(model="m", max_tokens=99, messages=[user("hi")], stream=True)
        kinds = [event.delta.type for event in events if event.type == "content_block_delta"]
    assert kinds[:2] == ["thinking_delta", "signature_delta"]
    assert kinds.count("text_delta") > 1 and kinds.count("input_json_delta") > 1
    assert len(threads) == 1


def test_a_pydantic_model_is_said_as_json(server, client):
    class Analysis(pydantic.BaseModel):
        score: int

    server.script = lambda request: Analysis(score=3)
    assert send(client, output_format=Analysis).parsed_output == Analysis(score=3)


@pytest.mark.parametrize(
    ("reply", "stop_reason", "texts"),
    [
        (empty(), "end_turn", []),
        (refuse(), "refusal", []),
        (refuse("No."), "refusal", ["No."]),
        (truncated(say("abcdef")), "max_tokens", ["abc"]),
        (model_context_window_exceeded(say("abcdef")), "model_context_window_exceeded", ["abc"]),
        (say("a", stop_reason="stop_sequence") + use("read"), "stop_sequence", ["a"]),
    ],
)
def test_stop_reasons(server, ask, reply, stop_reason, texts):
    server.script = reply
    message = ask()
    assert message.stop_reason == stop_reason
    assert [block.text for block in message.content if block.type == "text"] == texts
    assert bool(message.content) == bool(texts)
    assert (message.stop_details is not None) == (stop_reason == "refusal")


def test_a_truncated_call_looks_valid(server, ask):
    server.script = truncated(use("read", a=1, path="/tmp/file"))
    message = ask()
    assert (message.stop_reason, message.content[-1].input) == ("max_tokens", {"a": 1})


def test_a_call_can_be_cut_anywhere(server, ask):
    server.script = use("read", a=True, b='é"\n', c=[-1.5e-9, None, {"d": "\x01"}])
    assert {ask(max_tokens=tokens).stop_reason for tokens in range(1, 15)} == {"max_tokens"}


def test_a_reply_is_cut_by_max_tokens_and_by_the_window(server, ask):
    server.script = say("x" * 100)
    cut = ask(max_tokens=5)
    assert (cut.stop_reason, cut.content[-1].text, cut.usage.output_tokens) == ("max_tokens", "x" * 20, 5)
    assert ask(max_tokens=25).stop_reason == "end_turn"
    server.context_tokens = 10
    assert ask().stop_reason == "model_context_window_exceeded"


def test_a_paused_reply_may_be_sent_back(server, ask):
    server.script = [pause_turn(), "done"]
    paused = ask()
    assert paused.stop_reason == "pause_turn"
    assert ask(messages=[user("hi"), echo(paused)]).content[-1].text == "done"


def test_usage_can_be_overridden(server, ask):
    server.script = say("x").with_usage(input_tokens=900, output_tokens=70, cache_read_input_tokens=None)
    usage = ask().usage
    assert (usage.input_tokens, usage.output_tokens, usage.cache_read_input_tokens) == (900, 70, None)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: say(object()),
        lambda: say("x") + fail(500),
        lambda: say("x").with_usage(tokens=1),
        lambda: fail(200),
        lambda: too_long("other"),
        lambda: broken("somehow"),
        lambda: broken("dropped", fail(500)),
        lambda: ModelServer("hi"),
    ],
)
def test_a_mistake_in_a_script_is_raised_where_it_is_written(mistake):
    with pytest.raises((TypeError, ValueError)):
        mistake()


# Failures


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (400, "BadRequestError", "invalid_request_error"),
        (401, "AuthenticationError", "authentication_error"),
        (402, "PaymentRequiredError", "billing_error"),
        (403, "PermissionDeniedError", "permission_error"),
        (404, "NotFoundError", "not_found_error"),
        (408, "RequestTimeoutError", "timeout_error"),
        (409, "ConflictError", "conflict_error"),
        (413, "ContentTooLargeError", "request_too_large"),
        (422, "UnprocessableEntityError", "invalid_request_error"),
        (429, "RateLimitError", "rate_limit_error"),
        (500, "InternalServerError", "api_error"),
        (502, "InternalServerError", "api_error"),
        (503, "ServiceUnavailableError", "api_error"),
        (504, "GatewayTimeoutError", "timeout_error"),
        (529, "OverloadedError", "overloaded_error"),
    ],
)
def test_each_status_raises_its_error(server, client, status, error, kind):
    server.script = [fail(status)]
    with pytest.raises(getattr(anthropic, error)) as caught:
        send(client)
    assert (caught.value.status_code, caught.value.type) == (status, kind) and caught.value.request_id
    assert server.requests[0].status == status and not server.finished and not server.violations


@pytest.mark.parametrize("kind", ["enforced", "contract"])
def test_a_spend_limit_has_its_error_code(server, client, kind):
    server.script = spend_limit(kind)
    with pytest.raises(anthropic.RateLimitError) as caught:
        send(client)
    assert caught.value.error_code == f"{kind}_spend_limit_reached"
    assert type(caught.value) is not anthropic.RateLimitError


def test_retry_headers(server, client):
    server.script = fail(429, retry_after_s=1.5, should_retry=False, message="Slow down.")
    with pytest.raises(anthropic.RateLimitError, match="Slow down") as caught:
        send(client)
    headers = caught.value.response.headers
    assert (headers["retry-after"], headers["x-should-retry"]) == ("1.5", "false")


def test_too_long_in_both_wordings(server, ask):
    server.script = [too_long(), too_long("llama.cpp")]
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > \d+ maximum"):
        ask()
    with pytest.raises(anthropic.BadRequestError, match="exceeds the available context size") as caught:
        ask()
    assert caught.value.type == "exceed_context_size_error"


def test_an_error_event_has_status_200(server, client):
    server.script = broken("error_event")
    with pytest.raises(anthropic.APIStatusError) as caught:
        send(client)
    error = caught.value
    assert (type(error), error.status_code, error.type) == (anthropic.APIStatusError, 200, "overloaded_error")


@pytest.mark.parametrize(
    ("how", "streamed", "error"),
    [
        ("empty_body", True, AssertionError),
        ("no_response", True, anthropic.APIConnectionError),
        ("error_event", False, anthropic.OverloadedError),
        ("dropped", False, anthropic.APIConnectionError),
        ("stalled", False, anthropic.APITimeoutError),
        ("no_response", False, anthropic.APIConnectionError),
    ],
)
def test_a_broken_reply_raises_and_the_next_one_works(server, client, how, streamed, error):
    server.script = [broken(how), "fine"]
    with pytest.raises(error) as caught:
        send(client, streamed, timeout=1 if how == "stalled" else 30)
    assert type(caught.value) is error and not server.finished
    assert send(client, streamed).content[-1].text == "fine"


@pytest.mark.parametrize(
    ("how", "raw", "wrapped"),
    [
        ("dropped", httpx2.RemoteProtocolError, anthropic.APIConnectionError),
        ("stalled", httpx2.ReadTimeout, anthropic.APITimeoutError),
    ],
)
def test_a_stream_that_stops_is_a_transport_error(server, client, how, raw, wrapped):
    """Version 2.10 of the SDK lets the transport's error through, and 2.25 wraps it."""
    server.script = [broken(how), "fine"]
    with pytest.raises((raw, wrapped)) as caught:
        send(client, timeout=1 if how == "stalled" else 30)
    assert isinstance(caught.value.__cause__ if type(caught.value) is wrapped else caught.value, raw)
    assert not server.finished
    assert send(client).content[-1].text == "fine"


def test_an_early_end_is_a_fragment_and_no_exception(server, client):
    server.script = broken("early_end", say("abcdefgh"))
    message = send(client)
    assert (message.stop_reason, message.content[-1].text) == (None, "abcd")
    assert not server.finished


def test_pings_go_on_with_no_content(server, client):
    server.script = broken("pings")
    params = {"model": "m", "max_tokens": 9, "messages": [user("hi")], "stream": True}
    with client.messages.with_streaming_response.create(**params) as response:
        events = (line.removeprefix("event: ") for line in response.iter_lines() if line.startswith("event"))
        assert [next(events) for _ in range(4)] == ["message_start", "ping", "ping", "ping"]


@pytest.mark.parametrize("how", ["stalled", "pings"])
@pytest.mark.parametrize("ending", ["bound", "client", "server"])
def test_a_stall_ends(server, client, how, ending):
    threads = []

    def script(request):
        threads.append(threading.current_thread())
        return broken(how, stall_s=0.1 if ending == "bound" else 600)

    server.script = script
    with client.messages.stream(model="m", max_tokens=99, messages=[user("hi")]) as stream:
        if ending == "server":
            server.close()
        if ending != "client":
            with pytest.raises((httpx2.RemoteProtocolError, anthropic.APIConnectionError)):
                stream.get_final_message()
    threads[0].join(30)
    assert not threads[0].is_alive()


def test_a_reply_to_a_client_that_left_is_not_finished(server, client):
    threads, started, left = [], threading.Event(), threading.Event()

    def script(request):
        threads.append(threading.current_thread())
        started.set()
        left.wait(30)
        return "too late"

    server.script = script
    with pytest.raises(anthropic.APITimeoutError):
        send(client, timeout=httpx2.Timeout(30, read=0.05))
    assert started.wait(30)
    left.set()
    threads[0].join(30)
    assert len(server.requests) == 1 and not server.finished


# Rules

STRING = {"type": "string"}
NODE = {"$ref": "#/$defs/Node"}
ASKED = [user("hi"), assistant(call("a"))]


def optionals(count):
    return record(**{f"p{n}": STRING for n in range(count)}) | {"required": []}


def unions(count):
    return record(**{f"p{n}": {"anyOf": [STRING, {"type": "null"}]} for n in range(count)})


def strict_tools(count):
    return [tool(f"t{n}", strict=True) for n in range(count)]


REFUSED = [
    ({"max_tokens": anthropic.omit, "timeout": 30}, "max_tokens: Field required"),
    ({"max_tokens": 128_001, "timeout": 30}, "max_tokens: Input"),
    *[({"extra_body": {name: 1}}, f"{name}: Extra") for name in ("temperature", "top_p", "top_k")],
    ({"tool_choice": {"type": "any"}}, "tool_choice"),
    ({"tool_choice": {"type": "tool", "name": "read"}}, "tool_choice"),
    ({"thinking": {"type": "disabled"}}, "'disabled'"),
    ({"output_config": {"effort": "huge"}}, "effort"),
    ({"messages": []}, "at least one message"),
    ({"messages": ["hi"]}, "shape"),
    ({"messages": [{"role": "tool", "content": "x"}]}, "role"),
    ({"messages": [user("hi"), assistant("{")]}, "prefill"),
    ({"messages": [{"role": "user", "content": ""}]}, "non-empty content"),
    ({"messages": [user("hi"), assistant(), user("hi")]}, "non-empty content"),
    ({"messages": [user("hi", "")]}, "must be non-empty"),
    ({"system": [text("")]}, "must be non-empty"),
    ({"messages": [*ASKED, user(result("a", [text("")]))]}, "must be non-empty"),
    ({"messages": [*ASKED, user(result("a", {"n": 1}))]}, "a string or a list"),
    ({"messages": ASKED}, "without `tool_result`"),
    ({"messages": [*ASKED, user("hi")]}, "without `tool_result`"),
    ({"messages": [user("hi"), assistant(call("a"), call("b")), user(result("a"))]}, "after: b"),
    ({"messages": [*ASKED, user("hi", result("a"))]}, "must come first"),
    ({"messages": [*ASKED, user(result("a"), result("a"))]}, "single result"),
    ({"messages": [*ASKED, user(result("a"))] * 2}, "ids must be unique"),
    ({"messages": [user(result("a"))]}, "unexpected `tool_use_id`"),
    ({"tools": [tool("team.writer")]}, "pattern"),
    ({"tools": [tool("x" * 65)]}, "pattern"),
    ({"tools": [tool(), tool()]}, "names must be unique"),
    ({"tools": [tool(schema=STRING)]}, "should be 'object'"),
    ({"tools": [tool(schema={"type": "object"}, strict=True)]}, "additionalProperties"),
    ({"tools": strict_tools(21)}, "Too many strict tools"),
    ({"tools": [tool(schema=optionals(13), strict=True)], **output(optionals(12))}, "optional parameters"),
    (output(unions(17)), "union types"),
    (output(record(a={"type": "object", "additionalProperties": STRING})), "additionalProperties"),
    (output(record(a=NODE) | {"$defs": {"Node": record(b={"type": "array", "items": NODE})}}), "Recursive"),
    (output(record(a={"$ref": "#"})), "Recursive"),
    (output(record(a={"$ref": "other.json"})), "External"),
    (output(record(a=NODE)), "not found"),
    (output(record(a={"oneOf": [STRING]})), "'oneOf'"),
    (output(record(a={"not": STRING})), "'not'"),
    (output(record(a={"type": "array", "minItems": 2})), "'minItems'"),
    (output(record(a={"anyOf": [{"type": "integer", "minimum": 0}]})), "'minimum'"),
    (output(record(a=STRING | {"maxLength": 5})), "'maxLength'"),
    ({"system": [text("x", cache_control=MARK)] * 5}, "maximum of 4"),
    ({"system": [text("x", cache_control=MARK)] * 4, "cache_control": MARK}, "maximum of 4"),
    ({"cache_control": MARK | {"ttl": "2h"}}, "ttl"),
    ({"messages": [user("x" * 4_000_001)]}, "prompt is too long: 1000001 tokens > 1000000 maximum"),
]

ACCEPTED = [
    {"tools": strict_tools(20), **output(optionals(24))},
    output(unions(16)),
    output(record(minimum=STRING, oneOf={"type": "array", "items": STRING, "minItems": 1})),
    output(record(a=NODE, b=NODE) | {"$defs": {"Node": record(c=STRING)}}),
    {"tools": [tool(schema={"type": "object", "properties": {"n": {"minimum": 0}}})]},
    {"tools": [tool()], "tool_choice": {"type": "none"}},
    {"system": [text("x", cache_control=MARK)] * 4},
    {"messages": [user("hi"), assistant(call("a"), call("b")), user(result("b", "")), user(result("a"))]},
    {"messages": [*ASKED, user(result("a")), {"role": "system", "content": "Be brief."}]},
]


@pytest.mark.parametrize(("params", "fault"), REFUSED, ids=[fault for _, fault in REFUSED])
def test_a_request_that_breaks_a_rule_is_refused(server, client, params, fault):
    server.script = ["unspent"]
    with pytest.raises(anthropic.BadRequestError, match=fault) as caught:
        send(client, streamed=False, **params)
    assert server.violations == [caught.value.api_message] and server.requests[0].status == 400
    assert send(client).content[-1].text == "unspent"


@pytest.mark.parametrize("params", ACCEPTED)
def test_a_request_at_the_edge_of_a_rule_is_accepted(client, params):
    assert send(client, **params).stop_reason == "end_turn"


def test_the_key_is_checked():
    with ModelServer(["ok"], key="right") as server:
        with client_of(server, "wrong") as client, pytest.raises(anthropic.AuthenticationError):
            send(client)
        with client_of(server, "right") as client:
            send(client)
    assert [request.status for request in server.requests] == [401, 200]


def test_what_is_not_a_request_for_a_message(server, client, monkeypatch):
    with pytest.raises(anthropic.NotFoundError) as raised:
        client.models.retrieve("claude-sonnet-5-5")
    assert raised.value.response.headers["connection"] == "close"
    with pytest.raises(anthropic.BadRequestError, match="JSON object"):
        client.post("/v1/messages", cast_to=object, body=[1])
    monkeypatch.setattr(connection, "MAX_BODY_BYTES", 1000)
    with pytest.raises(anthropic.ContentTooLargeError):
        send(client, system=LONG)
    assert send(client).stop_reason == "end_turn"


# Thinking


@pytest.fixture
def talk(server, client):
    """The parameters of a third turn, after two replies that each hold a thinking block."""
    params = {"system": "Be brief.", "tools": [tool()], "messages": [user("one")]}
    for words in ("two", "three"):
        params["messages"] += [echo(send(client, **params)), user(words)]
    return params


@pytest.mark.parametrize(
    "edit",
    [
        lambda talk: talk.update(system="Be brief. It is noon."),
        lambda talk: talk["tools"].append(tool("write")),
        lambda talk: talk["messages"][0].update(content="a summary"),
        lambda talk: talk.update(messages=talk["messages"][2:]),
        lambda talk: talk["messages"][1]["content"].pop(0),
        lambda talk: talk["messages"][3]["content"][0].update(thinking="altered"),
        lambda talk: talk["messages"][3]["content"][0].update(signature="altered"),
    ],
    ids=["system", "tools", "edited", "trimmed", "one dropped", "text", "signature"],
)
def test_thinking_is_bound_to_what_came_before(client, talk, edit):
    edit(talk)
    with pytest.raises(anthropic.BadRequestError, match=r"Invalid `signature`.*a different conversation"):
        send(client, **talk)
    for message in talk["messages"]:
        if message["role"] == "assistant":
            message["content"] = [block for block in message["content"] if block["type"] != "thinking"]
    talk["messages"] += [echo(send(client, **talk)), user("four")]
    send(client, **talk)


def test_cache_marks_and_shorthand_do_not_change_the_prefix(client, talk):
    talk["system"] = [text("Be brief.", cache_control=MARK)]
    talk["tools"][0]["cache_control"] = MARK
    talk["messages"][0]["content"] = "one"
    send(client, **talk)


def test_the_beta_that_drops_unbound_blocks(client, talk):
    binding = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    talk.update(system="Changed.", extra_body={"thinking": binding})
    with pytest.raises(anthropic.BadRequestError, match="without the beta"):
        send(client, **talk)
    send(client, **talk, extra_headers={"anthropic-beta": "thinking-binding-controls-2026-08-01"})


def test_a_restarted_server_accepts_old_signatures(server, client, talk):
    server.close()
    with pytest.raises(anthropic.APIConnectionError):
        send(client, **talk)
    with ModelServer(["back"], port=server.port):
        assert send(client, **talk).content[-1].text == "back"


def test_thinking_can_be_off_or_scripted(server, ask):
    server.script, server.thinking = ["plain", think("Hmm.") + say("a") + think() + say("b"), "ok"], False
    assert [block.type for block in ask().content] == ["text"]
    server.thinking = True
    message = ask()
    assert [block.thinking for block in message.content if block.type == "thinking"] == ["Hmm.", ""]
    ask(messages=[user("hi"), echo(message), user("more")])


# Usage and caching


def test_tokens_are_counted_without_spending_the_script(server, client):
    server.script = ["four"]
    params = {"system": "s" * 40, "messages": [user("m" * 400)]}
    assert client.messages.count_tokens(model="m", **params).input_tokens == 110
    assert len(server.counted) == 1 and not server.requests
    message = send(client, **params)
    assert (prompt_usage(message), message.usage.output_tokens) == ((110, 0, 0), 1)


def test_a_growing_conversation_reads_what_it_wrote(ask):
    params = {"system": LONG, "cache_control": MARK}
    first = ask(**params)
    assert prompt_usage(first) == (0, 601, 0)
    assert prompt_usage(ask(messages=[user("hi"), echo(first), user("more")], **params)) == (0, 2, 601)
    assert prompt_usage(ask(model="claude-haiku-5-5", **params)) == (0, 601, 0)
    assert prompt_usage(ask(tools=[tool()], **params))[2] == 0
    assert prompt_usage(ask(system=LONG)) == (601, 0, 0)


def test_a_block_mark_caches_a_shared_prefix_of_512_tokens_or_more(server, ask):
    system = [text("word" * 512, cache_control=MARK | {"ttl": "1h"})]
    warmed = ask(system=system, max_tokens=0)
    assert (warmed.content, warmed.usage.cache_creation.ephemeral_1h_input_tokens) == ([], 512)
    assert prompt_usage(ask(system=system, messages=[user("else")])) == (1, 0, 512)
    for _ in range(2):
        assert prompt_usage(ask(system=[text("word" * 511, cache_control=MARK)])) == (512, 0, 0)


def test_simultaneous_requests_all_miss(server, client):
    together = threading.Barrier(3)
    server.script = lambda request: together.wait(30)
    with ThreadPoolExecutor(3) as pool:
        messages = pool.map(lambda _: send(client, system=LONG, cache_control=MARK), range(3))
        assert [prompt_usage(message) for message in messages] == [(0, 601, 0)] * 3


def test_cache_entries_expire_and_are_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 1)
    entries, chain, marks = cache.PromptCache(), prefixes_of({"messages": [user(LONG)]}), [(1, "5m")]

    def hits(now_s):
        return entries.read("m", chain, marks, now_s)["cache_read_input_tokens"] > 0

    entries.write("m", chain, marks, now_s=0)
    assert hits(299) and hits(598) and not hits(899)
    entries.write("m", chain, marks, now_s=900)
    entries.write("other", chain, marks, now_s=900)
    assert not hits(900)


# The server itself


@pytest.mark.parametrize(
    ("script", "fault"),
    [
        ([], "ran out after 0 replies"),
        (lambda request: 1 / 0, "raised ZeroDivisionError at test_model_server.py"),
        ([lambda request: pytest.fail("wrong prompt")], "wrong prompt"),
        (lambda request: None, "no reply"),
    ],
)
def test_a_script_that_fails_is_a_400(server, client, script, fault):
    server.script = script
    with pytest.raises(anthropic.BadRequestError, match=fault):
        send(client)
    assert fault in server.violations[0]


def test_wait_for_sees_a_request_that_is_not_yet_answered(server, client):
    release = threading.Event()
    server.script = lambda request: release.wait(30)
    with pytest.raises(TimeoutError, match="0 of 1"):
        server.wait_for(1, timeout_s=0)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(send, client)
        server.wait_for(1)
        assert server.requests[0].status is None and not server.finished
        release.set()
        assert reply.result().content[-1].text == "true"


def test_only_the_latest_records_are_kept():
    with ModelServer(say("ok"), max_records=2) as server, client_of(server) as client:
        for words in "abc":
            send(client, messages=[user(words)])
        server.wait_for(3, timeout_s=0)
    assert [request.prompt for request in server.requests] == ["b", "c"]
    assert server.finished == server.requests


def test_sealed_hides_the_ambient_settings_and_puts_them_back(server, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "ambient-dummy")
    for name in ("HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, server.url)
    before = dict(os.environ)
    with pytest.raises(ZeroDivisionError), server.sealed():
        assert not {"ANTHROPIC_AUTH_TOKEN", "HTTP_PROXY", "all_proxy"} & os.environ.keys()
        assert server.env.items() <= os.environ.items()
        assert os.listdir(os.environ["ANTHROPIC_CONFIG_DIR"]) == []
        with anthropic.Anthropic(max_retries=0) as client:
            assert (client.api_key, client.base_url) == (server.key, server.url)
            send(client)
        raise ZeroDivisionError
    assert dict(os.environ) == before


def test_the_server_needs_only_the_standard_library():
    for path in Path(testing.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                assert {alias.name.partition(".")[0] for alias in node.names} <= sys.stdlib_module_names
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                assert node.level == 0 and node.module.partition(".")[0] in sys.stdlib_module_names
