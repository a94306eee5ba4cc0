"""`usage`, and what `trace`, `status` and `wake` show of agents, records and parked mail."""

import contextlib
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.cli import Project

from bulkheads import Actor, Child, History, Park, Retry, Supervisor, handler, start
from bulkheads.agents import Agent, Budget, tool, usage
from bulkheads.agents.testing import ModelServer, fail, refuse, say, use

pytestmark = pytest.mark.sdk

HOSTILE = "\x1b]0;title\x07\x9b2J\u202e"
TOKENS = {"input_tokens": 10, "output_tokens": 1, "cache_read_tokens": 0, "cache_write_tokens": 0}


class Analyst(Agent):
    system = "You review reports. " * 20

    @tool
    def read(self, path: str) -> str:
        if path != "a.txt":
            raise FileNotFoundError(path)
        return "figures " * 500

    @handler
    def analyze(self, task: str) -> str:
        return self.ask(task)


class Office(Actor):
    @handler
    def work(self):
        ctx = self.ctx
        if ctx.message.last_error is None:
            ctx.record("query", "orders", duration_s=0.25, rows=3, note=HOSTILE)
            ctx.record("model", "not an agent's", agent="x", cost_usd="free", shares=1, **TOKENS)
            raise Retry("the printer is busy", charge=False, after_s=0)
        if not Path(ctx.workspace, "signed").exists():
            raise Park("nobody has signed", until="signature")
        ctx.ref("tickets").call("reserve", {"ticket": "row 5"})

    @handler
    def reserve(self, slot: dict): ...

    @handler
    def spend(self, calls: list[tuple[str, int]]):
        for agent, tokens in calls:
            shares = {f"tool:a_tool_with_a_long_name_{number}": 1 for number in range(8)}
            details = TOKENS | {"input_tokens": tokens, "shares": shares | {f"tool:{HOSTILE}": 1}}
            self.ctx.record("model", "m", agent=agent, cost_usd=tokens / 1e6, **details)


def counted(reply, fresh, cached, out):
    return reply.with_usage(
        input_tokens=fresh, cache_read_input_tokens=cached, cache_creation_input_tokens=0, output_tokens=out
    )


SCRIPT = [
    fail(529),
    counted(refuse(), 1000, 0, 0),
    counted(use("read", path="a.txt") + use("read", path=HOSTILE), 1000, 0, 100),
    counted(say("fine"), 2000, 6000, 200),
    counted(say("cheap"), 500, 0, 50),
]


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    """A node that has run and is down."""
    cli = Project(tmp_path_factory.mktemp("usage"))
    children = [
        Child("budget", Budget, args={"prices": {"claude-sonnet-5-5": {"input": 2, "output": 10}}}),
        Child("analyst", Analyst),
        Child("local", Analyst, args={"model": "unpriced"}),
        Child("office", Office),
        Child("tickets", Office),
    ]
    with (
        ModelServer(SCRIPT) as server,
        server.sealed(),
        start(Supervisor("root", children), state_dir=cli.state_dir) as node,
    ):
        node.result(priced := node.ref("analyst").send("analyze", "a"), 60)
        node.result(unpriced := node.ref("local").send("analyze", "b"), 60)
        work = node.ref("office").send("work")
        node.drain(60)
        status, missed = cli("status").stdout, cli("wake", "lunch").stdout
        (cli.state_dir / "workspaces" / "office" / "signed").touch()
        woken = cli.json("wake", "signature")
        node.result(work, 60)
    assert not server.violations
    return SimpleNamespace(
        cli=cli, priced=priced, unpriced=unpriced, work=work, status=status, missed=missed, woken=woken
    )


def row(text, name):
    return next(line.split()[1:] for line in text.splitlines() if line.startswith(f"{name} "))


def in_order(text, *parts):
    return re.search(".*".join(map(re.escape, parts)), text, re.DOTALL)


def test_usage_adds_up_what_the_provider_counted(past):
    report = past.cli.json("usage")
    assert list(report["by_agent"]) == ["analyst", "local"]
    analyst = report["by_agent"]["analyst"]
    assert analyst == report["by_trace"][past.priced]
    figures = ["requests", "failed_requests", "prompt_tokens", "output_tokens", "peak_context_tokens"]
    assert [analyst[name] for name in figures] == [4, 1, 10_000, 300, 8000]
    assert analyst["cache_hit_rate"] == 0.6
    assert analyst["cost_usd"] == pytest.approx((4000 * 2 + 6000 * 0.2 + 300 * 10) / 1e6)
    assert max(analyst["shares"], key=analyst["shares"].get) == "tool:read"
    assert sum(analyst["shares"].values()) == pytest.approx(10_000, abs=10)
    total = report["total"]
    assert (total["requests"], total["cost_usd"], total["known_cost_usd"]) == (5, None, analyst["cost_usd"])


def test_usage_is_a_table_in_which_a_missing_price_is_unknown(past):
    done = past.cli("usage")
    assert row(done.stdout, "analyst") == ["4", "1", "10,000", "300", "60%", "$0.0122", "8,000"]
    assert row(done.stdout, "local") == row(done.stdout, past.unpriced)
    assert row(done.stdout, "local")[5] == row(done.stdout, "Total")[5] == "unknown"
    assert re.search(r"system prompt \d+%, tool definitions \d+%, read results \d+%, the rest", done.stdout)
    assert "$0.0122" in done.stderr


def test_usage_is_narrowed_by_any_id_of_a_trace_and_by_a_limit(past):
    child = History(past.cli.state_dir).trace(past.priced)[0].children[0]
    report = past.cli.json("usage", child.id, "--by", "model")
    assert report == {"total": report["total"], "by_model": {"claude-sonnet-5-5": report["total"]}}
    done = past.cli("usage", "--by", "trace", "--limit", 1)
    assert (past.priced in done.stdout, past.unpriced in done.stdout) == (True, False)
    assert (row(done.stdout, "Total")[0], "1 more by trace" in done.stderr) == ("5", True)
    assert past.cli("usage", past.work).stdout.startswith("No model calls")


def test_what_is_wrong_is_named(past):
    assert "'nope'" in past.cli.refusal("usage", "nope")
    assert "no journal" in past.cli.refusal("usage", "--state-dir", "elsewhere")
    assert "'agent'" in past.cli.refusal("usage", "--by", "day", code=2)
    assert "bulkheads run" in past.cli.refusal("wake", "signature")
    with pytest.raises(ValueError, match="by='day'"):
        usage(History(past.cli.state_dir), by="day")


@pytest.mark.slow
def test_the_largest_of_many_groups_are_exact_and_fit_the_width(run, tmp_path):
    node, long_name = run(Child("office", Office)), HOSTILE + "x" * 60
    # One agent's calls are each the smallest, and lie further apart than the sums that memory holds.
    calls = [call for number in range(4500) for call in ((f"a{number}", 10 + number), (long_name, 2))]
    node.ref("office").call("spend", calls)
    found = usage(node.history, limit=2)
    assert [(name, used.input_tokens) for name, used in found.items()] == [(long_name, 9000), ("a4499", 4509)]
    assert found[long_name].requests == 4500
    with contextlib.closing(Project(tmp_path)) as cli:
        done = cli("usage", "--state-dir", node.state_dir)
    assert "4,481 more by agent" in done.stderr
    assert max(map(len, done.stdout.splitlines())) <= 100
    assert "x" * 60 in done.stdout
    assert not set(done.stdout) & set("\x1b\x07\x9b\u202e\0")


def test_trace_shows_calls_and_attempts_in_order_and_folds_the_budget_away(past):
    shown = past.cli("trace", past.priced).stdout
    assert in_order(
        shown,
        "2 attempts\n",
        "failed: the provider answered 529",
        "1,000 tokens in, 0 out, $0.0020, refusal\n",
        "attempt 1 refusal",
        "100 out, $0.0030, tool_use\n",
        'gave 1000 tokens, for {"path":"a.txt"}\n',
        "failed: FileNotFoundError",
        "8,000 tokens in (6,000 cached), 200 out, $0.0072, end_turn\n",
        "4 model calls: 10,000 tokens in (6,000 cached), 300 out, $0.0122\n",
        "messages to the budget",
    ), shown
    assert "budget.reserve" not in shown
    verbose = past.cli("trace", past.priced, "-v").stdout
    assert in_order(verbose, "budget.reserve", "─ model claude", "budget.settle", "─ tool read")
    assert not set(shown + verbose) & set("\x1b\x07\x9b\u202e")
    assert "cost unknown" in past.cli("trace", past.unpriced).stdout
    kinds = [record["kind"] for record in past.cli.json("trace", past.priced)[0]["activities"]]
    assert kinds == ["model"] * 3 + ["tool"] * 2 + ["model"]


def test_trace_shows_users_records_and_calls_no_free_run_an_attempt(past):
    shown = past.cli("trace", past.work).stdout
    assert in_order(
        shown,
        'query orders  took 250.0 ms, {"rows": 3, "note": "\\u001b]',
        "model not an agent's  {",
        "free retry: Retry: the printer is busy",
        "parked: nobody has signed",
        "tickets.reserve",
    ), shown
    assert not re.search("attempt|model call|budget|[\x1b\x9b\u202e]", shown)


def test_status_counts_parked_mail_and_wake_returns_it(past):
    headings, messages = past.status.split()[1:], re.search(r"office (.*)", past.status)[1].split()
    assert messages[headings.index("PARKED")] == messages[headings.index("QUEUED")] == "1"
    assert (past.missed, past.woken) == ("No message is parked until lunch.\n", {"woken": 1})
