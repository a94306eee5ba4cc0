"""Each way that a provider fails, the key's secrecy, and the budget that agents share."""

import contextlib
import gc
import http.server
import json
import logging
import re
import shutil
import socket
import socketserver
import ssl
import subprocess
import threading
from collections import Counter

import pytest
import support.agents
from support import is_alive, kill, notes, pid_of, until
from support.actors.agents import Lead, Napper, Plain, Speaker, Worker
from support.agents import failure_of

from bulkheads import Child, ChildError, Retried, StartFailed
from bulkheads.agents import Budget, Price, usage
from bulkheads.agents.backoff import backoff_s
from bulkheads.agents.budget.policy import Receipt, ReserveRequest
from bulkheads.agents.budget.prices import Tokens
from bulkheads.agents.providers.anthropic_api import AnthropicProvider
from bulkheads.agents.settings import AgentSettings
from bulkheads.agents.testing import ModelServer, broken, fail, refuse, say, spend_limit, think, use
from bulkheads.testing import Harness

pytestmark = pytest.mark.sdk

rig, shared_rig = support.agents.rig, support.agents.shared_rig
harness_rig = support.agents.harness_rig

PASSING = {
    **{str(status): fail(status) for status in (408, 409, 429, 500, 503, 504, 529)},
    **{
        how: broken(how)
        for how in "error_event dropped stalled pings early_end empty_body no_response".split()
    },
    "cut call": broken("early_end", use("add", a=1, b=23456)),
    "advised": fail(400, should_retry=True),
}


def topic_of(request):
    return request.prompt.partition("\n")[0]


def test_a_passing_failure_sends_the_same_request_again_and_uses_no_attempt(rig):
    def script(request):
        if request.turn == 0:
            return use("add", a=1)
        return PASSING[topic_of(request)] if len(second_turns(topic_of(request))) == 1 else "fine"

    def second_turns(shape):
        return [request for request in rig.server.requests if (topic_of(request), request.turn) == (shape, 1)]

    rig.server.script = script
    # An agent for each, so that their waits overlap.
    stalls = {"stalled": 1, "pings": 0.3}
    agents = {shape: rig.add(Worker, stall_s=stalls.get(shape, 60)) for shape in PASSING}
    replies = {shape: agent.submit("run", shape) for shape, agent in agents.items()}
    for shape, reply in replies.items():
        assert (shape, reply.result(), rig.failures(reply)) == (shape, "fine", [])
        failed, *again = second_turns(shape)
        assert again[-1].body == failed.body
        assert rig.node.status()[agents[shape].name].restarts == 0
    assert Counter(request.turn for request in rig.server.finished) == {0: len(PASSING), 1: len(PASSING)}


@pytest.mark.parametrize(
    "child", [{}, {"handler_timeout_s": 0.7}], ids=["in the handler", "past its deadline"]
)
def test_retry_after_is_obeyed(rig, child):
    reply = rig.add(Plain, [fail(429, retry_after_s=0.8), "fine"], child=child).submit("run", "Go.")
    assert (reply.result(), rig.failures(reply)) == ("fine", [])
    assert rig.server.requests[1].at - rig.server.requests[0].at >= 0.8


def yields(rig, reply):
    return [(failure.reason, failure.free) for failure in rig.node.trace(reply.message_id)[0].failures]


def test_a_long_task_gets_a_new_deadline_between_turns(harness_rig):
    rig = harness_rig
    agent = rig.add(Napper, [use("nap", seconds=600), "fine"], child={"handler_timeout_s": 1000})
    reply = agent.submit("run", "Go.")
    assert (reply.result(), rig.node.status()[agent.name].restarts) == ("fine", 0)
    assert yields(rig, reply) == [("waiting", True)]


def test_a_tool_that_must_not_repeat_has_its_time_whatever_those_before_it_used(harness_rig):
    rig, naps = harness_rig, use("nap", seconds=400) + use("nap", seconds=700)
    rig.add(Napper, [naps, "fine"], child={"handler_timeout_s": 1000}).call("run", "Go.")
    assert [float(result.text) > 990 for result in rig.server.requests[1].tool_results] == [True, True]


def test_an_ask_does_not_leave_a_tool_that_must_not_repeat_for_a_new_deadline(harness_rig, tmp_path):
    script = [use("nap_and_ask", log=str(tmp_path / "log")), "a", "b", "fine"]
    harness_rig.add(Napper, script, child={"handler_timeout_s": 1000}).call("run", "Go.")
    assert notes(tmp_path / "log") == ["began"]


def test_a_request_that_has_waited_out_an_outage_gets_a_new_deadline(harness_rig):
    rig = harness_rig
    agent = rig.add(Plain, [fail(529, retry_after_s=70), "fine"], child={"handler_timeout_s": 100})
    reply = agent.submit("run", "Go.")
    assert (reply.result(), yields(rig, reply)) == ("fine", [("waiting", True)])


def test_a_first_request_that_has_waited_for_the_rate_limit_gets_a_new_deadline(harness_rig):
    rig, budget = harness_rig, add_budget(harness_rig, requests_per_minute=1)
    agent = rig.add(Plain, ["one", "two"], budget=budget.name, child={"handler_timeout_s": 70})
    agent.call("run", "One.")
    reply = agent.submit("run", "Two.")
    assert (reply.result(), yields(rig, reply)) == ("two", [("waiting", True)])
    assert budget.call("report")["requests"] == 2


def test_backoff_grows_to_a_bound_with_jitter():
    for failures, longest_s in [(1, 0.5), (2, 1), (5, 8), (10**6, 60)]:
        waits = {backoff_s(failures, 0) for _ in range(50)}
        assert len(waits) > 1
        assert longest_s / 2 <= min(waits) <= max(waits) <= longest_s
    assert 100 <= backoff_s(1, 100) <= 110


def test_an_outage_loses_no_queued_message_and_keeps_their_order(rig):
    with ModelServer() as gone:
        pass
    agent = rig.add(Plain, base_url=gone.url, api_key_env="ANTHROPIC_API_KEY")
    replies = [agent.submit("run", f"Task {number}") for number in range(12)]
    until(lambda: getattr(usage(rig.node.history).get(agent.name), "failed_requests", 0))
    with ModelServer([fail(529), *[topic_of] * 12], port=gone.port):
        assert [reply.result() for reply in replies] == [f"Task {number}" for number in range(12)]
    assert [rig.failures(reply) for reply in replies] == [[]] * 12
    assert rig.node.status()[agent.name].restarts == 0


def test_an_outage_has_a_bound(harness_rig):
    rig = harness_rig
    failure = failure_of(rig.add(Plain, fail(529), max_outage_s=0.01).submit("run", "Go."))
    assert (failure.reason, len(rig.server.requests)) == ("provider_down", 3)


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        *((fail(status), "provider_error") for status in (400, 401, 403, 404, 422)),
        (fail(500, should_retry=False), "provider_error"),
        (broken("error_event", status=400), "provider_error"),
        (fail(402), "provider_spend_limit"),
        (fail(400, message="Your credit balance is too low to access the API."), "provider_spend_limit"),
        (
            fail(400, message="You have reached your specified workspace API usage limits."),
            "provider_spend_limit",
        ),
        (spend_limit(), "provider_spend_limit"),
        (spend_limit("contract"), "provider_spend_limit"),
    ],
)
def test_a_lasting_error_is_not_retried_and_its_letter_resumes_at_that_turn(harness_rig, error, reason):
    rig = harness_rig
    agent = rig.add(Worker, [use("add", a=1), error, "fine"])
    failure = failure_of(agent.submit("run", "Go."))
    assert (failure.reason, len(rig.server.requests)) == (reason, 2)
    rig.node.retry_dead_letter(failure.message_id)
    rig.wait_until_handled(agent)
    assert [request.turn for request in rig.server.requests] == [0, 1, 1]


@contextlib.contextmanager
def answering(body, tls=None):
    """A server that ignores `stream`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as listener:
        if tls:
            listener.socket = tls.wrap_socket(listener.socket, server_side=True)
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{listener.server_address[1]}"
        finally:
            listener.shutdown()


def test_a_reply_that_is_not_streamed_is_taken_and_priced(harness_rig):
    body = {"content": [{"type": "text", "text": "hi"}], "stop_reason": "end_turn"}
    with answering(body | {"usage": {"input_tokens": 5, "output_tokens": 1000}}) as url:
        agent = harness_rig.add(
            Plain, base_url=url, api_key_env="ANTHROPIC_API_KEY", price=Price(input=0, output=1000)
        )
        assert agent.call("run", "Go.") == "hi"
    assert usage(harness_rig.node.history)[agent.name].cost_usd == 1


@pytest.mark.parametrize("body", [{"ok": True}, {"content": [{"type": "text"}], "stop_reason": "end_turn"}])
def test_json_that_is_no_message_is_not_retried(harness_rig, body):
    with answering(body) as url:
        failure = failure_of(
            harness_rig.add(Plain, base_url=url, api_key_env="ANTHROPIC_API_KEY").submit("run", "Go.")
        )
    assert (failure.reason, "not a message" in failure.remote_text) == ("provider_error", True)


def test_tls_with_a_plain_server_is_not_retried(harness_rig):
    def answer():
        with listener.accept()[0] as client:
            client.recv(65_536)
            client.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        agent = harness_rig.add(
            Plain, base_url=f"https://127.0.0.1:{listener.getsockname()[1]}", api_key_env="ANTHROPIC_API_KEY"
        )
        failure = failure_of(agent.submit("run", "Go."))
    assert (failure.reason, "TLS" in failure.remote_text) == ("provider_error", True)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_a_certificate_that_is_not_trusted_is_not_retried(harness_rig, tmp_path):
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key -out cert"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with answering({}, tls) as url:
        failure = failure_of(
            harness_rig.add(Plain, base_url=url, api_key_env="ANTHROPIC_API_KEY").submit("run", "Go.")
        )
    assert (failure.reason, "CERTIFICATE_VERIFY_FAILED" in failure.remote_text) == ("provider_error", True)


def test_the_client_is_closed_with_its_agent(harness_rig):
    client = AnthropicProvider(AgentSettings())._client
    gc.collect()
    assert client.is_closed()


def test_a_missing_key_is_one_clear_message_at_start(harness_rig, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    with pytest.raises(StartFailed) as caught:
        Harness(Child("writer", Plain, replicas=2))
    text = str(caught.value)
    assert ("writer" in text, text.count("ANTHROPIC_API_KEY is not set"), "Traceback" in text) == (
        True,
        1,
        False,
    )


def test_the_key_reaches_no_file_log_or_error(rig, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    key, variable = rig.server.key, "ANTHROPIC_API_KEY"
    tools = use("getenv", name=variable) + use("getenv", name=variable, times=5000)
    script = [
        fail(529, message=f"Overloaded for {key}"),
        tools + use("getenv", name=variable, raises=True),
        think(f"It is {key}") + say(f"I saw {key}") + use("write_todo", text=key),
        refuse(key),
        f"The key is {key}",
        fail(401, message=f"Invalid key {key}"),
    ]
    agent = rig.add(Worker, script, todo=True)
    assert agent.call("run", "Go.") == "The key is [key]"
    failure = failure_of(agent.submit("run", "Go."))
    assert "Invalid key [key]" in str(failure)
    rig.node.drain()
    files = {path: path.read_bytes() for path in rig.state_dir.rglob("*") if path.is_file()}
    assert {re.sub(r"-\w{16}", "", path.name) for path, data in files.items() if b"[key]" in data} > {
        "result.txt",
        "todo.md",
    }
    assert [path for path, data in files.items() if key.encode() in data] == []
    sent = json.dumps([request.body for request in rig.server.requests])
    assert key not in str([failure, vars(failure), caplog.text, capfd.readouterr(), sent])


# Budgets

PRICES = {"claude-sonnet-5-5": {"input": 0, "output": 1000}}


def costing(reply):
    """One dollar at these prices."""
    return (say(reply) if isinstance(reply, str | dict) else reply).with_usage(output_tokens=1000)


def add_budget(rig, **limits):
    return rig.add(Budget, prices=PRICES, **limits)


def parked(node, name):
    return node.status()[name].parked


@pytest.mark.parametrize("limit", [{"requests_per_minute": 3}, {"tokens_per_minute": 3500}], ids=str)
def test_replicas_share_a_rate_limit_that_survives_a_kill(rig, limit):
    budget = add_budget(rig, **limit)
    pool = rig.add(Plain, say("fine"), budget=budget.name, cache=False, child={"replicas": 4})
    replies = [pool.submit("run", "x" * 4000) for _ in range(6)]
    until(lambda: sum(reply.done() for reply in replies) == 3)
    rig.wait_until_handled(budget, 3 * 2 + 3)
    kill(pid_of(rig.node, budget.name))
    asked = rig.node.status()[budget.name].handled
    pool.send("run", "x" * 4000)
    rig.wait_until_handled(budget, asked + 1)
    assert (budget.call("report")["requests"], len(rig.server.requests)) == (3, 3)


def test_a_retry_after_holds_back_every_agent_of_the_budget(rig):
    budget = add_budget(rig)
    first, second = (rig.add(Plain, budget=budget.name) for _ in range(2))
    rig.server.script = [fail(429, retry_after_s=0.8), "fine", "fine"]
    reply = first.submit("run", "Go.")
    rig.wait_until_handled(budget, 2)
    assert second.call("run", "Go.") == reply.result() == "fine"
    refused, *later = rig.server.requests
    assert min(request.at for request in later) - refused.at >= 0.8


def test_replicas_pass_the_cap_by_one_request_at_most_and_extend_resumes_them(rig):
    budget = add_budget(rig, max_spend_usd=2.5)
    pool = rig.add(Plain, costing("fine"), budget=budget.name, max_tokens=1000, child={"replicas": 4})
    replies = [pool.submit("run", "Go.") for _ in range(8)]
    until(lambda: parked(rig.node, pool.name) == 5)
    rig.node.drain()
    assert budget.call("report") == {
        "spent_usd": 3,
        "held_usd": 0,
        "cap_usd": 2.5,
        "requests": 3,
        "unpriced_requests": 0,
    }
    budget.call("extend", {"usd": 10})
    assert [(reply.result(), rig.failures(reply)) for reply in replies] == [("fine", [])] * 8
    assert (len(rig.server.requests), usage(rig.node.history)[pool.name].cost_usd) == (8, 8)


def test_the_hold_of_a_dead_agent_is_dropped(rig):
    budget = add_budget(rig, max_spend_usd=1)
    doomed = rig.add(Plain, [broken("stalled"), "fine"], budget=budget.name, child={"max_attempts": 1})
    reply = doomed.submit("run", "Go.")
    until(lambda: rig.server.requests and rig.server.requests[0].status)
    assert budget.call("report")["held_usd"] == 16
    kill(pid := pid_of(rig.node, doomed.name))
    assert failure_of(reply).reason == "interrupted"
    assert rig.add(Plain, budget=budget.name).call("run", "Go.", timeout_s=30) == "fine"
    assert (is_alive(pid), budget.call("report")["held_usd"]) == (False, 0)


def test_a_long_wait_for_a_hold_is_logged_once(harness_rig, caplog):
    budget = add_budget(harness_rig, max_spend_usd=1)
    budget.call("reserve", ReserveRequest("other", "t", "claude-sonnet-5-5", 1, 1000))
    reply = harness_rig.add(Plain, ["fine"], budget=budget.name, child={"handler_timeout_s": 20}).submit(
        "run", "Go."
    )
    harness_rig.node.advance(70)
    budget.call("settle", Receipt("other", Tokens()))
    assert (reply.result(), caplog.text.count("Waiting: requests in flight hold back")) == ("fine", 1)


def test_a_cancelled_stream_leaves_no_hold(rig):
    budget = add_budget(rig, max_spend_usd=1)
    speaker = rig.add(Speaker, [broken("stalled", say("word " * 2000))], budget=budget.name)
    with speaker.stream("speak", "Go.") as stream:
        next(iter(stream))
        assert budget.call("report")["held_usd"] == 16
        rig.node.cancel(stream.message_id)
    until(lambda: budget.call("report")["held_usd"] == 0)


@pytest.mark.parametrize("during", ["reply", "backoff", "tool"])
def test_a_cancelled_ask_stops_and_is_recorded_and_settled_first(rig, tmp_path, during):
    gate, budget = tmp_path / "gate", add_budget(rig, max_spend_usd=1)
    first = {
        "reply": broken("stalled", stall_s=100),
        "backoff": fail(529, retry_after_s=100),
        "tool": use("wait_for_ever", gate=str(gate)),
    }
    agent = rig.add(Napper, [first[during]], budget=budget.name, stall_s=100)
    reply = agent.submit("give_up", str(gate))
    until(lambda: rig.server.requests and rig.server.requests[0].status)
    if during == "backoff":  # the agent has read the error
        until(lambda: agent.name in usage(rig.node.history))
    if during != "tool":
        gate.touch()
    assert (reply.result(30), budget.call("report")["held_usd"]) == ("cancelled", 0)
    used = usage(rig.node.history)[agent.name]
    assert (used.requests, used.input_tokens > 0, len(rig.server.requests)) == (1, during != "backoff", 1)


def test_a_trace_at_its_cap_waits_while_others_go_on(rig):
    def script(request):
        return costing(
            use("add", a=request.turn) if topic_of(request) == "long" and request.turn < 2 else "fine"
        )

    budget = add_budget(rig, max_trace_spend_usd=2)
    agent = rig.add(Worker, script, budget=budget.name)
    long = agent.submit("run", "long")
    assert agent.call("run", "short") == "fine"
    assert (parked(rig.node, agent.name), long.done()) == (1, False)
    mend = re.search(r"extend '(.+?)'", rig.node.trace(long.message_id)[0].failures[-1].error)[1]
    budget.call("extend", json.loads(mend))
    assert (long.result(30), rig.failures(long)) == ("fine", [])
    assert [request.turn for request in rig.server.requests if topic_of(request) == "long"] == [0, 1, 2]


@pytest.mark.slow
def test_a_capped_sub_agent_parks_its_parent_and_both_outlast_a_restart(rig, run):
    def script(request):
        if request.system == "researcher":
            return costing({"score": 3} if request.turn else use("pid"))
        return costing(request.last_text if request.turn else use("researcher", topic="it"))

    def start(cap):
        return run(
            Child("lead", Lead), Child("budget", Budget, args={"prices": PRICES, "max_spend_usd": cap})
        )

    rig.server.script = script
    node = start(2)
    message_id = node.ref("lead").send("run", "Go.")
    until(lambda: parked(node, "lead"))
    node.stop()
    node = start(3)  # enough for the sub-agent to end, and no more
    until(
        lambda: len(rig.server.finished) == 3 and "cap of $3" in node.trace(message_id)[0].failures[-1].error
    )
    assert node.ref("budget").call("report")["spent_usd"] == 3
    node.ref("budget").call("extend", {"usd": 1})
    until(lambda: node.status()["lead"].handled)
    assert (node.history.message(message_id).reply, len(rig.server.requests)) == ('{"score":3}', 4)


def test_a_model_without_a_price_has_an_unknown_cost_and_cannot_run_under_a_cap(rig):
    budget = add_budget(rig)
    agent = rig.add(Plain, say("fine"), budget=budget.name, model="new")
    agent.call("run", "Go.")
    rig.node.drain()
    assert usage(rig.node.history)[agent.name].cost_usd is None
    assert budget.call("report")["unpriced_requests"] == 1

    capped = add_budget(rig, max_spend_usd=1)
    failure = failure_of(rig.add(Plain, budget=capped.name, model="new").submit("run", "Go."))
    assert (failure.reason, len(rig.server.requests)) == ("no_price", 1)
    priced = rig.add(Plain, budget=capped.name, model="new", price={"input": 1, "output": 1})
    assert priced.call("run", "Go.") == "fine"


def test_a_named_budget_must_exist_and_a_stopped_one_is_waited_for(rig):
    assert failure_of(rig.add(Plain, ["fine"], budget="typo").submit("run", "Go.")).reason == "no_budget"
    budget = add_budget(rig)
    rig.node.terminate_child(budget.name)
    reply = rig.add(Plain, budget=budget.name).submit("run", "Go.")
    rig.node.flush()
    until(lambda: rig.node.trace(reply.message_id)[0].failures)
    assert rig.server.requests == []
    rig.node.restart_child(budget.name)
    assert (reply.result(), rig.failures(reply)) == ("fine", [])


@pytest.mark.parametrize(
    "limit", [{"max_spend_usd": -1}, {"requests_per_minute": 0}, {"prices": {"m": {"in": 1}}}]
)
def test_a_wrong_budget_does_not_start(rig, limit):
    with pytest.raises(ChildError, match=f"not valid: {next(iter(limit))}"):
        rig.add(Budget, **limit)


def test_text_is_streamed_and_a_broken_stream_is_marked_and_pays_for_no_turn_twice(rig):
    end = say("The quarter went well, on the whole.")
    speaker = rig.add(Speaker, [say("Looking. ") + use("look"), broken("early_end", end), end])
    stream = speaker.stream("speak", "How did it go?")
    items = list(stream)
    mark = items.index(Retried(attempt=1))
    assert "".join(items[:mark]).startswith("Looking. The")
    assert "".join(items[mark + 1 :]) == "Looking. The quarter went well, on the whole."
    assert len(items[mark + 1 :]) > 2
    assert stream.result == "The quarter went well, on the whole."
    assert [request.turn for request in rig.server.requests] == [0, 1, 1]
