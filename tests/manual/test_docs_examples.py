"""Every Python block of the topic pages is run, and does what its page says. Each test is one page's."""

import asyncio
import json
import re
import socket
import subprocess
import sys
from contextvars import ContextVar
from datetime import UTC, datetime
from unittest import mock

import pytest
from pydantic import BaseModel
from support.docs import DOCS, PAGES, Page, blocks, command_lines

import bulkheads
from bulkheads import Actor, Child, Supervisor, handler
from bulkheads.agents import Agent, Stage, Work, Workflow, mermaid
from bulkheads.agents.testing import ModelServer, say, use
from bulkheads.testing import Harness, Stub


class Echo(Actor):
    """Stands for an actor that a page names and does not show."""

    def __init__(self, path: str = "") -> None:
        pass

    @handler(any_kind=True)
    def run(self, payload=None):
        return payload


class Runner(Actor):
    """Runs a fragment that belongs in a handler."""

    def __init__(self) -> None:
        self.fragment = None

    @handler
    def run(self) -> None:
        self.fragment(self=self)


def run_in_handler(node, fragment, name="runner"):
    node.actor(name).fragment = fragment
    reply = node.ref(name).submit("run")
    node.drain()
    return reply


def call_as_shown(node, page):
    """Make the page's `bulkheads call`s, and return the replies."""
    script = "".join(block.text for block in blocks(page.path, language="sh"))
    calls = [words[2:] for words in command_lines(script) if words[:2] == ["bulkheads", "call"]]
    return [node.ref(name).call(kind, *map(json.loads, payload)) for name, kind, *payload in calls]


@pytest.fixture
def page(request, tmp_path, monkeypatch, capsys):
    name = request.function.__name__.removeprefix("test_").replace("_", "-")
    page = Page(DOCS / f"{name}.md", tmp_path, monkeypatch, capsys)
    yield page
    assert [str(block) for block in page.unrun] == [], "these blocks were not run"


@pytest.fixture
def model():
    with ModelServer() as server, server.sealed():
        yield server
    assert not server.violations


def test_every_page_with_python_has_its_test():
    pages = {block.page.stem for block in blocks(*PAGES, language="python")} - {
        "README",
        "tutorial",
        "services",
    }
    assert [name for name in pages if f"test_{name.replace('-', '_')}" not in globals()] == []


class Row(BaseModel):
    key: int | None


def test_jobs(page, capsys):
    written, tries = [], []

    def deliver(address):
        tries.append(address)
        raise ConnectionError if address == "down" else KeyError

    page.run("class Exports", write=written.append)
    page.run("class Books")
    page.run("class Mailer", deliver=deliver)
    page.run("class ForTenant", ContextVar=ContextVar)
    page.module("jobs", Exports=page.Exports)
    assert bulkheads.check(page.toml()).children[0].schedules[0].tz == "Europe/Paris"
    with Harness(page.Exports, page.Pages, page.Books, page.Mailer, page.Invoices) as node:
        page.run("node.info", node=node)
        assert (page.info.state, page.failed, page.backlog, written) == ("handled", [], 0, [1, 2, 3])
        page.run("wait=False", node=node)
        assert (
            [result.value for result in page.results] == [r.value for r in node.result(page.map_id)] == [2, 1]
        )
        assert node.ref("books").call("words", ["a b", "c"]) == 3
        assert node.count(kind="counted", state="handled") == 1
        assert node.ref("invoices").call("issue", {"tenant": "acme"}) == "for acme"
        assert [r.reason for r in node.ref("mailer").map("send", ["down", "x"])] == [
            "retries_exhausted",
            "rejected",
        ]
        assert len(tries) == 9
        page.run("timer_id", node=node, datetime=datetime, UTC=UTC)
        assert (node.cancel(page.timer_id), node.count(state="delayed")) == (True, 1)


def test_transcripts(page):
    server = ModelServer(say("Hello."))
    with server, server.sealed(), Harness(Child("chat", Talker, keyed=True)) as node:
        page.run("interrupt=True", node=node)
        assert page.reply.result() == "Hello."
        assert "user No, the other order." in page.run("history.transcript", node=node)


class Talker(Agent):
    @handler
    def say(self, text: str) -> str:
        return self.ask(text)


def test_actors(page, harness):
    cards = []
    page.run("class Billing", charge_card=lambda invoice: cards.append(invoice) or "r-1")
    page.run("class Shipping")
    page.run("class Table", Row=Row, save=lambda row: row.key)
    page.run("@upgrades")
    node = harness(page.Billing, page.Shipping, page.Table, Runner, Child("jobs", Echo))
    mailer = node.stub("mailer")

    node.crash("billing", before_commit=True)
    assert node.ref("billing").call("charge", {"customer": "a", "cents": 5}) == 5
    node.drain()
    assert (len(cards), mailer.payloads()) == (1, ["r-1"])

    shipped = node.ref("shipping").submit("ship", "o-1")
    node.drain()
    waiter = run_in_handler(node, page.compile("is_parked", message_id=shipped.message_id))
    assert not shipped.done() and not waiter.done()
    node.ref("shipping").call("pay", "o-1")
    node.drain()
    assert (shipped.result(0), waiter.result(0)) == ("shipped", None)

    node.ref("table").send("insert", {"key": None})
    assert node.ref("table").call("insert", {"key": 7}) == 7
    assert [letter.payload for letter in node.dead_letters()] == [{"key": None}]

    class Jobs(Actor):
        @handler
        def run(self, job: page.Job) -> list[str]: ...

    node.stub("jobs", Jobs, run=lambda job: job.words)
    assert node.ref("jobs").call("run", {"name": "a b"}, version=1) == ["a", "b"]


def test_values(page, harness):
    page.run("class Audit")
    page.run("class Money")
    audit = harness(page.Audit).ref("audit")
    assert audit.call("take", page.Charged(id=1, cents=5)) == "Charged(id=1, note=None, cents=5)"
    assert vars(harness(Echo).ref("echo").call("run", page.Money(5, "EUR"))) == {
        "cents": 5,
        "currency": "EUR",
    }


def test_agents(page, model):
    (page.folder / "reports").mkdir()
    (page.folder / "reports/q3.txt").write_text("Sales were flat.")
    model.script = [use("read_file", path="q3.txt"), say({"summary": "Flat.", "risks": []})]
    assert page.run("class Analyst") == ["summary='Flat.' risks=[]"]
    assert model.requests[-1].tool_results[0].text == "Sales were flat."

    page.run("def test_")
    page.test_the_analyst_outlasts_an_overload()

    answer = {"team": "billing", "urgent": False, "tags": [], "due": None}
    model.script = [say(answer)]
    with Harness(page.toml()) as node:
        assert node.ref("triage").call("run", "I was charged twice.") == answer


def test_approvals(page, model, harness):
    page.run("class Refunds")
    paid = []
    page.run("class Clerk", transfer=lambda cents: paid.append(cents) or "paid")
    page.Clerk.run = handler(lambda self: self.ask("Pay the bills."))
    model.script = [use("pay", cents=10_000), use("pay", cents=10_001), say("Done.")]
    node = harness(page.Clerk)
    node.ref("clerk").send("run")
    node.drain()
    assert (paid, len(node.approvals())) == ([10_000], 1)


def test_budgets(page, model):
    model.script = say("Short.").with_usage(input_tokens=0, output_tokens=1000)
    with Harness(page.toml()) as node:
        node.ref("summarise").call("run", "Long.")
        node.drain()
        report, *_ = call_as_shown(node, page)
        assert (report["cap_usd"], node.ref("budget").call("report")["cap_usd"]) == (20, 30)
        assert report["spent_usd"] >= 0.01


def test_debugging(page, harness):
    node = harness(Runner)
    parse = node.stub("parse", run=lambda value: value)
    parse_id = node.ref("parse").send("run", "x")

    run_in_handler(node, page.compile("ctx.record"))
    assert page.run("history.activities", node=node) == ["runner orders 0.25 {'rows': 3}"]

    def send(self):
        self.ctx.ref("parse").send("run", 1)

    parent = run_in_handler(node, send).message_id
    (line,) = page.run("node.trace", message_or_trace_id=parent)
    assert line.startswith("parse handled")

    page.run("node.replay", message_id=parse_id)
    node.drain()
    assert (page.replay.replay_of, parse.payloads()) == (parse_id, ["x", 1, "x"])

    class Parse(Actor):
        @handler
        def run(self, number: int) -> None: ...

    parse = node.stub("parse", Parse)
    node.ref("parse").send("run", "four")
    node.ref("nobody").send("ping")
    assert len(node.dead_letters()) == 2
    page.run("node.dead_letters", mend=len)
    assert (node.dead_letters(), parse.payloads()) == ([], [4])


class Lead(Agent, Runner):
    pass


def test_delegation(page, model, harness):
    model.script = lambda request: (
        use("researcher", question="Why?")
        if "researcher" in request.tools and not request.turn
        else say(request.last_text.splitlines()[0])
    )
    page.run("class Researcher")
    page.run("class Desk", Actor=Actor)
    node = harness(page.Editor, page.Desk, Child("lead", Lead))
    assert "Why?" in node.ref("editor").call("write", "tea")
    assert node.ref("editor").call("compare", ["a", "b"]) == ["What is a?", "What is b?"]
    assert node.ref("desk").call("answer", ["Who?"]) == ["Who?"]

    group = page.compile("rest_for_one", Writer=Echo, Reviewer=Echo, Brief=dict, spec="a parser")
    run_in_handler(node, group, "lead").result(0)
    assert page.code == page.review == {"spec": "a parser", "last_failure": None}


def test_embedding(page, monkeypatch):
    from fastapi.testclient import TestClient

    page.run("# counter.py")
    page.run("# app.py")
    service = sys.modules["app"]
    with TestClient(service.app) as client:
        totals = [client.post(f"/add/{name}?amount=2").json() for name in "aab"]
    assert totals == [2, 4, 2]

    node = Harness(Echo)
    aconnect = mock.create_autospec(bulkheads.aconnect, return_value=node)
    page.run(
        "aconnect", aconnect=aconnect, **{n: getattr(service, n) for n in ("FastAPI", "asynccontextmanager")}
    )

    async def serve():
        async with page.lifespan(service.app) as state:
            return state

    assert asyncio.run(serve()) == {"node": node}


def test_concurrency(page):
    assert page.run("class Fetch") == ["760"]


def test_keyed(page):
    assert page.run("class Chat")


@pytest.mark.slow
def test_logging(page):
    (page.folder / "till.py").write_text(
        page.take("class Till").text.replace("Till)]))", "Till)]), state_dir='state')")
    )
    done = subprocess.run([sys.executable, "till.py"], capture_output=True, text=True, check=True)
    assert re.search(r"^INFO till \w+ charged 250$", done.stderr, re.MULTILINE)
    assert any(line.endswith(" till charged 250") for line in page.run("History(", state_dir="state"))


def test_mcp(page, model, harness):
    page.run("class Librarian")
    with pytest.raises(bulkheads.StartFailed, match="search"):
        harness(page.Librarian)
    harness(page.Librarian, stubs=[Stub("search"), Stub("files")])


def test_monitoring(page, harness):
    from opentelemetry import trace

    with socket.create_server(("127.0.0.1", 0)) as receiver:
        edits = {"9464": "0", "localhost:4318": f"127.0.0.1:{receiver.getsockname()[1]}"}
        assert page.run("MetricsServer", edits, tree=Supervisor("app", [Child("echo", Echo)])) == ["[]"]

    from opentelemetry.sdk.trace import TracerProvider

    spans = []
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("docs")
    fragment = page.compile("extract(", {"...": "note()"}, tracer=tracer)
    node = harness(Runner)
    run_in_handler(
        node, lambda self: fragment(self=self, note=lambda: spans.append(trace.get_current_span()))
    )
    assert spans[0].parent.is_remote


def test_observer(page):
    class BuildLoop(Workflow):
        stages = (Stage("build", Echo),)

    BuildLoop.__module__, BuildLoop.__qualname__ = "team", "BuildLoop"
    page.module("team", BuildLoop=BuildLoop)
    with Harness(page.toml()) as node:
        assert node.ref("team").call("run", "work") == "work"
        assert node.ref("observer").call("changes") == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_other_frameworks(page, model, harness):
    bank = mock.Mock(**{"refund.return_value": "paid"})
    page.run("def look_up", orders={"A": "charged twice"}, bank=bank)
    for name in ("GraphDesk", "PydanticDesk", "RunnerDesk", "Editor"):
        page.run(f"class {name}")
        tools = [] if name == "Editor" else [use("look_up", order="A"), use("refund", order="A")]
        model.script = [*(tools or ["A draft."]), "Refunded."]
        node = harness(Child("desk", getattr(page, name)))
        node.crash("desk", before_commit=True)
        reply = node.ref("desk").submit("answer", "Help")
        for approval in node.approvals():
            node.approve(approval.id)
        assert reply.result() == "Refunded."
    assert bank.refund.call_count == 3


def test_providers(page, model):
    model.script = lambda request: request.path
    with Harness(page.toml()) as node:
        assert node.ref("hosted").call("run", "Hi") == "/v1/chat/completions"
        assert (node.ref("overnight").call("run", "Hi"), len(model.batches)) == ("/v1/messages", 1)


def test_programs(page, start_node):
    (page.folder / "docs").mkdir()
    tree = page.toml()
    tree.write_text(tree.read_text().partition('\n[[children]]\nname = "search"')[0])
    (reply,) = call_as_shown(start_node(tree), page)
    assert reply["stdout"] == "HELLO"


def test_reload(page, harness):
    node = harness(Echo)
    page.run("node.reload", node=node, new_tree=Supervisor("root", [Child("other", Echo)]))
    assert list(node.status()) == ["root", "other"]


def test_routing(page, harness, capsys):
    class Triage(Actor):
        @handler
        def review(self, finding: str) -> None: ...

    triage = Stub("triage", Triage)
    page.run("subscribe=", Triage=Echo, finding="leak", start=lambda tree: Harness(tree, stubs=[triage]))
    assert triage.payloads("review") == ["leak"]

    page.run("class Collector")
    node = harness(page.Collector, Child("worker", Echo))
    page.run("reply_to=", node=node, job="a page")
    node.drain()
    assert capsys.readouterr().out == f"{page.job_id} a page\n"

    stubs = [Stub(name) for name in ("pager", "security", "backlog")]
    with Harness(page.toml(), stubs=stubs) as node:
        node.ref("inbox").call("new", {}, priority="urgent")
        for severity in (6, 7):
            node.ref("inbox").call("new", {"severity": severity, "repo": {"owner": "acme"}})
    assert [[sent.kind for sent in stub.received] for stub in stubs] == [["new"], ["escalate"], ["new"]]


class Speaker(Actor):
    @handler
    def say(self, line: str) -> str:
        self.ctx.emit(line)
        return "done"


def test_streaming(page, harness):
    assert page.run("class Reader")
    assert page.run("astream", ref=harness(Speaker).ref("speaker")) == ["Hello", "done"]


def test_supervision(page, harness):
    page.run("tree = ", Store=Echo, Fetch=Echo, Parse=Echo, Index=Echo)
    node = harness(page.tree)
    page.run("start_child", node=node)
    assert list(node.status()) == ["app", "store", "crawl", "fetch", "parse"]


class Bank(Actor):
    @handler
    def debit(self, cents: int) -> str:
        return "r-1"


class Users(Actor):
    @handler
    def lookup(self) -> dict[str, int]: ...

    @handler
    def rename(self, name: str) -> str: ...

    @handler
    def save(self) -> None: ...


class Score(BaseModel):
    score: int


class Judge(Agent):
    @handler
    def rate(self, essay: str) -> Score:
        return self.ask(essay, output=Score)


def test_testing(page, harness):
    page.run("class Billing")
    page.test_a_crash_charges_once()

    node = harness(Echo)
    page.run('h.stub("users"', h=node, Users=Users)
    users = node.ref("users")
    assert (users.call("lookup"), users.call("rename", "tea"), users.call("save")) == ({"id": 1}, "Tea", None)
    assert len(page.users.payloads("save")) == 2

    page.run("ModelServer", Judge=Judge)

    page.module("shop.fakes", Bank=Bank)
    page.run("start_node")
    page.test_on_real_processes(harness)


class Fixer(Actor):
    @handler
    def run(self, ticket: dict) -> str:
        return "fixed"


class Builder(Actor):
    @handler
    def run(self, work: Work[str]) -> dict:
        return {"summary": "Built.", "evidence": {"files": ["README.md"], "tests_passed": 5}}


def test_workflows(page, harness, monkeypatch):
    page.run("class Desk")
    (drawing,) = blocks(page.path, language="mermaid")
    assert mermaid(page.Desk).strip() == drawing.text.strip()

    page.module("desk", Writer=page.Writer, Editor=page.Editor)
    with Harness(page.toml()) as node:
        assert node.ref("desk").call("quick", "Hello") == {"text": "Hello"}

    def flow(*stages):
        page.Desk.stages = stages
        return harness(page.Desk).ref("desk")

    page.run("Branch(", Triager=Echo, Fixer=Fixer, Answerer=Echo)
    triage = flow(*page.stages)
    assert [triage.call("run", {"kind": kind}) for kind in ("bug", "spam")] == ["fixed", {"kind": "spam"}]

    page.run("class Built")
    page.run("def join", Builder=Builder)
    assert flow(page.work).call("run", "Read me") == "Built. Read me"

    page.run("class Team", Planner=Echo, Shipper=Echo)
    (page.folder / "repo").mkdir()
    (page.folder / "repo/README.md").write_text("Slugs.")
    (page.folder / "python").write_text("#!/bin/sh\necho 5 passed in 0.01s\n")
    (page.folder / "python").chmod(0o700)
    monkeypatch.setenv("PATH", str(page.folder))
    assert harness(page.Team).ref("team").call("bug_fix", "A bug")["summary"] == "Built."
