"""Agents of other frameworks, with the real libraries: nothing that has finished is paid for or run twice."""

import inspect
import threading
import uuid
from collections import Counter
from dataclasses import dataclass

import pytest
from pydantic_ai import Agent, RunContext
from support import kill, notes, pid_of, until
from support.actors import frameworks
from support.actors.frameworks import Desk
from support.agents import failure_of

from bulkheads import Actor, BulkheadsError, Child, InvalidSpec, Retry, handler
from bulkheads.agents import Budget, durable, http_client, usage
from bulkheads.agents.pydantic_ai import BulkheadsDurability
from bulkheads.agents.testing import ModelServer, broken, fail, say, spend_limit, use

pytestmark = [pytest.mark.sdk, pytest.mark.filterwarnings("ignore")]

APIS = {
    "bare_anthropic": ["messages"],
    "bare_openai": ["chat"],
    "langgraph": ["messages", "chat", "responses"],
    "langgraph_sync": ["messages", "chat"],
    "pydantic_ai": ["messages", "chat", "responses"],
    "pydantic_hooks": ["messages", "chat", "responses"],
    "agents_sdk": ["chat", "responses"],
}
DONE = ["check_stock hat", "look_up A", "look_up B", "refund A 100"]


def script(request, item="hat"):
    turns = [
        use("look_up", order="A") + use("look_up", order="B"),
        use("check_stock", item=item) + use("refund", order="A"),
    ]
    return (
        turns[request.turn]
        if request.turn < 2
        else say("/".join(sorted(r.text for r in request.tool_results)))
    )


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOL_NOTES", str(tmp_path / "notes"))
    with ModelServer(script) as server, server.sealed():
        server.tools_run = lambda: sorted(notes(tmp_path / "notes"))
        yield server
    assert server.violations == []


def desk(framework, api=None, streams=False, **settings):
    return Child(
        "desk",
        Desk,
        args={"framework": framework, "api": api or APIS[framework][0], "streams": streams},
        **settings,
    )


def submit(node, framework, task="Help."):
    return node.ref("desk").submit(
        "arun" if inspect.iscoroutinefunction(getattr(frameworks, framework)) else "run", task
    )


def approve(node):
    node.drain()
    (approval,) = node.approvals()
    node.approve(approval.id)
    return approval


def activities(node, reply, kind):
    return [each for span in node.trace(reply.message_id) for each in span.activities if each.kind == kind]


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(("framework", "api"), [(name, api) for name, apis in APIS.items() for api in apis])
def test_an_approval_and_a_crash_repeat_nothing(harness, model, framework, api, streams):
    h = harness(desk(framework, api, streams), Child("budget", Budget))
    h.crash("desk", before_commit=True)
    reply = submit(h, framework)
    assert approve(h).details == {"order": "A", "cents": 100}
    assert reply.result() == "3 of hat/refunded"
    assert ([request.turn for request in model.requests], model.tools_run()) == ([0, 1, 2], DONE)
    used, budget = usage(h.history)["desk"], h.ref("budget").call("report")
    assert (used.requests, used.output_tokens) == (
        3,
        sum(each.usage["output_tokens"] for each in model.requests),
    )
    assert (budget["requests"], budget["held_usd"]) == (3, 0)
    assert budget["spent_usd"] == pytest.approx(used.cost_usd) and used.cost_usd > 0
    assert activities(h, reply, "replay") == []


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["actor", "supervisor"])
@pytest.mark.parametrize(
    "framework", [name for name in APIS if name not in ("langgraph_sync", "pydantic_ai")]
)
def test_a_kill_at_each_call_repeats_only_that_call(run, model, framework, victim):
    def strike():
        kill(node.pid if victim == "supervisor" else pid_of(node, "desk"))

    def answer(request):
        if sum(each.turn == request.turn for each in model.requests) == 1:
            strike()
            return broken("stalled")
        return script(request, "fatal")

    model.script = answer
    node = run(desk(framework, streams=victim == "actor", retry_backoff_s=0), max_supervisor_restarts=10)
    reply = submit(node, framework)
    until(lambda: "check_stock fatal" in model.tools_run(), 90)
    strike()
    node.approve(until(node.approvals, 60)[0].id)
    assert reply.result(90) == "3 of fatal/refunded"
    assert [request.turn for request in model.requests] == [0, 0, 1, 1, 2, 2]
    assert model.tools_run() == ["check_stock fatal"] * 2 + DONE[1:]


@pytest.mark.parametrize("framework", ["bare_anthropic", "langgraph", "agents_sdk"])
def test_a_spend_cap_parks_the_run_until_it_is_raised(harness, model, framework):
    h = harness(desk(framework), Child("budget", Budget, args={"max_spend_usd": 1e-9}))
    reply = submit(h, framework)
    h.drain()
    assert (h.status()["desk"].parked, len(model.requests), h.approvals()) == (1, 1, [])
    h.ref("budget").call("extend", {"usd": 5})
    approve(h)
    assert (reply.result(), len(model.requests), model.tools_run()) == ("3 of hat/refunded", 3, DONE)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("framework", ["bare_anthropic", "bare_openai", "agents_sdk"])
def test_an_outage_uses_no_attempt(harness, model, framework, streams):
    troubles = [
        fail(529),
        fail(429, retry_after_s=0.01),
        broken("dropped"),
        broken("error_event"),
        broken("no_response"),
    ]
    h = harness(desk(framework, APIS[framework][-1], streams, max_attempts=1))
    for trouble in troubles:
        model.script = [trouble, "fine"]
        assert submit(h, framework).result() == "fine"
    assert usage(h.history)["desk"].failed_requests == len(troubles)


def test_an_empty_account_is_a_dead_letter_that_resumes(harness, model):
    model.script = [use("look_up", order="A"), spend_limit(), "fine"]
    h = harness(desk("bare_openai"))
    reply = submit(h, "bare_openai")
    assert failure_of(reply).reason == "provider_spend_limit"
    h.retry_dead_letter(reply.message_id)
    assert (h.result(reply.message_id), model.tools_run()) == ("fine", ["look_up A"])


@pytest.mark.parametrize("streams", [False, True])
def test_the_key_is_scrubbed(harness, model, streams):
    model.script = [say(f"{model.key}{'.' * 200}"), fail(400, message=f"Bad key {model.key}")]
    h = harness(desk("bare_openai", streams=streams, max_attempts=1))
    assert submit(h, "bare_openai").result().startswith("[key].")
    assert "Bad key [key]" in str(failure_of(submit(h, "bare_openai")))


def test_a_replay_that_does_not_match_is_in_the_trace(harness, model, caplog):
    h = harness(desk("bare_openai"))
    reply = h.ref("desk").submit("with_clock", "Help.")
    approve(h)
    assert (reply.result(), model.tools_run()) == ("3 of hat/refunded", DONE)
    (missed,) = activities(h, reply, "replay")
    assert len(missed.details["steps"]) == 2 and "2 stored replies were not used" in caplog.text


def test_an_error_that_the_model_has_answered_is_replayed(harness, model):
    model.script = [
        use("look_up", order="missing"),
        use("refund", order="A"),
        lambda r: r.tool_results[0].text,
    ]
    h = harness(desk("bare_openai"))
    reply = submit(h, "bare_openai")
    h.reject(h.approvals()[0].id, note="Not this one.")
    assert (reply.result(), model.tools_run()) == (
        "A person refused this call. Not this one.",
        ["look_up missing"],
    )
    assert "LookupError('no such order, at try 1')" in str(model.requests[-1].messages)


def test_an_error_that_ends_the_run_is_tried_again(harness, model):
    model.script = [use("look_up", order="missing")]
    h = harness(desk("pydantic_ai"))
    assert "at try 3" in str(failure_of(submit(h, "pydantic_ai")))


def test_many_runs_share_a_process(harness, model):
    together = threading.Barrier(4)
    model.script = lambda request: (together.wait(20), request.prompt)[1]
    h = harness(desk("pydantic_hooks", "chat", concurrency=4))
    assert [reply.result() for reply in [submit(h, "pydantic_hooks", task) for task in "abcd"]] == list(
        "abcd"
    )


class Careless(Actor):
    calls = Counter()  # noqa: RUF012

    @handler
    def swallow(self) -> str:
        @durable(repeat=False)
        def connect():
            self.calls["connect"] += 1
            return threading.Lock()

        for _ in range(2):
            try:
                connect()
            except BaseException:
                continue
        return "done"


def test_a_result_that_cannot_be_stored_ends_the_message_whatever_catches_it(harness):
    failure = failure_of(harness(Careless).ref("careless").submit("swallow"))
    assert (failure.reason, Careless.calls["connect"]) == ("invalid_reply", 1) and "connect has run" in str(
        failure
    )


@dataclass
class Cart:
    items: list
    lock: object = None


def add_item(ctx: RunContext[Cart], item: str) -> str:
    ctx.deps.items.append(item)
    return "added"


@durable(approval=True, repeat=False)
def check_out(ctx: RunContext[Cart]) -> str:
    return f"ordered {sorted(ctx.deps.items)}"


class Shop(Actor):
    @handler
    async def buy(self, hooks: bool) -> str:
        tools = [add_item if hooks else durable(add_item), check_out]
        capabilities = [BulkheadsDurability()] * hooks
        agent = Agent(frameworks.pydantic_model("chat"), name="a", tools=tools, capabilities=capabilities)
        return (await agent.run("Buy.", deps=Cart([], threading.Lock()))).output

    @handler
    def balances(self, repeat: bool) -> list[str]:
        def tool_for(user):
            return durable(repeat=repeat)(lambda: f"balance of {user}")

        users = ["alice", "bob"] if self.ctx.message.attempt == 1 else ["bob", "alice"]
        results = [tool_for(user)() for user in users]
        if self.ctx.message.attempt == 1:
            raise Retry(after_s=0)
        return results

    @handler
    def count(self) -> list[int]:
        calls = 0

        @durable(repeat=False)
        def tick(name):
            nonlocal calls
            return (calls := calls + 1)

        results = [tick("a"), tick("b")]
        if self.ctx.message.attempt == 1:
            raise Retry(after_s=0)
        return results

    @handler
    def pay(self) -> None:
        reference = str(uuid.uuid4())
        durable(repeat=False)(lambda: frameworks.noted(reference))()
        raise Retry(after_s=0)


@pytest.mark.parametrize("hooks", [False, True])
def test_what_a_tool_changed_in_its_runs_data_is_replayed(harness, model, hooks):
    model.script = [
        use("add_item", item="book") + use("add_item", item="pen"),
        use("check_out"),
        lambda r: r.last_text,
    ]
    reply = (h := harness(Shop)).ref("shop").submit("buy", hooks)
    approve(h)
    assert reply.result() == "ordered ['book', 'pen']"


@pytest.mark.parametrize("repeat", [True, False])
def test_closures_keep_their_own_results(harness, repeat):
    assert harness(Shop).ref("shop").call("balances", repeat) == ["balance of bob", "balance of alice"]


def test_a_counter_that_a_tool_keeps_does_not_name_its_calls(harness):
    assert harness(Shop).ref("shop").call("count") == [1, 2]


def test_a_call_that_may_have_been_made_is_not_made_again(harness, model):
    assert "Pass those as arguments" in str(failure_of(harness(Shop).ref("shop").submit("pay")))
    assert len(model.tools_run()) == 1


def test_outside_a_handler_they_are_plain(model):
    model.script = ["plain", "plain"]
    assert [frameworks.bare_openai("Hi.", "chat", streams) for streams in (False, False)] == ["plain"] * 2
    assert frameworks.look_up("A") == "A was charged twice"
    assert inspect.signature(frameworks.refund).parameters["cents"].default == 100
    with pytest.raises(BulkheadsError, match="needs an approval"):
        frameworks.refund("A")


def test_mistakes_are_named():
    from langchain_core.tools import tool

    with pytest.raises(InvalidSpec, match="under the framework's decorator"):
        durable(tool(frameworks.look_up))
    with pytest.raises(InvalidSpec, match="Put @durable under it"):

        @durable(approval=True)
        @Agent().tool_plain
        def pay() -> None: ...

    with pytest.raises(InvalidSpec, match="budget"):
        http_client(budget=True)
