"""Reading, finding and erasing in the dashboard: on a desk's screen, and on a phone with a slow link."""

import base64
import itertools
import json
import os
import re

import pytest
import support.browser
from playwright.sync_api import expect
from support import until, wait_for_file
from support.agents import sealed_server
from support.browser import open_view, row, visit
from support.dashboard import HTML, Worker, dashboard

import bulkheads
from bulkheads import Actor, Child, Reject, Supervisor, handler
from bulkheads.agents import Agent, Conversation, SignOff, Stage, Task, Workflow, delegate, tool
from bulkheads.agents.testing import say, use

pytestmark = [pytest.mark.slow, pytest.mark.sdk]

browser = support.browser.browser
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
DIFF = "--- a\n+++ b\n@@ -1 +1 @@\n-old\n+new\n" + " context\n" * 6000 + "+the last line\n"
LONG_NAME = "a-name-that-is-long-enough-to-be-cut"
DELAY = """() => {
    const real = fetch;
    window.fetch = async (...all) => {
        const response = await real(...all);
        await new Promise((go) => setTimeout(go, 150));
        await window.gate;
        return response;
    };
}"""
CUT = """all => all
    .filter(each => each.clientWidth && each.scrollWidth > each.clientWidth + 1)
    .map(each => each.innerText)"""
IS_ON_TOP = """row => {
    const box = row.getBoundingClientRect();
    return row.contains(document.elementFromPoint(box.x + 30, box.y + box.height / 2));
}"""
_numbers = itertools.count()


class Chat(Agent):
    system = "You edit files."
    state: Conversation

    @tool(approval=True)
    def patch(self, diff: str, path: str, force: bool = False) -> bytes:
        """Apply a diff."""
        return PNG

    @tool
    def check(self) -> str:
        """Check the files."""
        return "fine"

    @handler
    def say(self, text: str) -> str:
        return self.ask(text)


class Helper(Actor):
    @handler
    def run(self, path: str) -> str:
        wait_for_file(path)
        return path

    @handler
    def count(self, path: str) -> None:
        self.ctx.progress(3, 8, HTML)
        wait_for_file(path)

    @handler
    def once(self, fails: bool) -> None:
        if fails:
            raise Reject("not yet")

    @handler
    def lead(self) -> None:
        delegate(
            self.ctx, [Task("pool", lambda earlier: earlier.failure is None, kind="once")], max_restarts=1
        )

    @handler
    def fan(self, count: int) -> None:
        for number in range(count):
            self.ctx.ref("worker").send("echo", number)

    @handler
    def halve(self, number: int) -> float:
        return 1 / number

    @handler
    def spend(self, used: list) -> None:
        tokens = {
            "input_tokens": used[1],
            "output_tokens": 0,
            "cache_read_tokens": 0,
            "cache_write_tokens": 0,
        }
        self.ctx.record("model", "m", agent=used[0], cost_usd=used[2], shares={}, **tokens)


class Flow(Workflow):
    stages = (Stage("drafting", "pool"), SignOff("legal", "Publish?"))


@pytest.fixture(scope="module")
def server():
    with sealed_server() as server:
        yield server


@pytest.fixture(scope="module")
def node(browser, server, tmp_path_factory):
    inner = Supervisor("inner", [Child("flaky", Helper, max_attempts=1), Child(LONG_NAME, Worker)])
    children = [Child("worker", Worker), Child("pool", Helper, replicas=2), Child("flow", Flow), inner]
    tree = Supervisor("app", [*children, Child("chat", Chat, keyed=True)])
    with bulkheads.start(tree, state_dir=tmp_path_factory.mktemp("history")) as node:
        yield node


@pytest.fixture(scope="module")
def web(node):
    with dashboard(node.state_dir, "--stuck-after", "0.3") as web:
        yield web


@pytest.fixture(params=[1400, 390])
def page(request, browser, web, node):
    node.purge_dead_letters(letter.id for letter in node.dead_letters(limit=None))
    with visit(browser, web, tolerated=["404", "400"], width=request.param) as page:
        if request.param == 390:
            page.evaluate(DELAY)
        yield page
        look(page)


def look(page):
    """Nothing runs off the side, and no name is cut."""
    if folder := os.environ.get("BULKHEADS_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{page.viewport_size['width']}-{next(_numbers):02}.png")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    if page.viewport_size["width"] == 390:
        assert page.locator(".opener, .scroll, td.main").evaluate_all(CUT) == []
        ticks = [tick.bounding_box() for tick in page.locator(".axis span:visible").all()]
        assert all(a["x"] + a["width"] < b["x"] for a, b in itertools.pairwise(ticks))


def go(page, web, place):
    page.goto(f"{web.origin}/#/{place}")


def tile(page, label):
    return page.locator(".tile", has=page.locator(".label", has_text=label))


def test_progress_is_drawn_in_the_tree_and_in_a_trace(page, web, node, tmp_path):
    reply = node.ref("pool").submit("count", str(tmp_path / "gate"))
    for place in ("tree?name=pool", f"traces?id={reply.message_id}&row={reply.message_id}"):
        go(page, web, place)
        expect(page.locator(".panel .progress")).to_have_text(f"3 of 8 {HTML}")
        expect(page.locator(".panel progress")).to_have_js_property("position", 3 / 8)
        look(page)
    (tmp_path / "gate").touch()
    reply.result(60)


def test_a_conversation_is_approved_read_live_exported_found_and_erased(page, web, node, server):
    key = f"user{next(_numbers)}"
    server.script = [
        say("It needs a fix.") + use("patch", diff=DIFF, path="/etc/hosts"),
        say("The patch is in.") + use("check"),
        f"Patched {HTML}",
    ]
    reply = node.ref("chat", key).submit("say", "Fix order ZX-4417.")
    open_view(page, "Approvals")
    row(page, f"chat/{key}").click()
    panel = page.get_by_role("complementary")
    expect(panel.locator(".question")).to_contain_text("Task: Fix order ZX-4417.\nModel: It needs a fix.")
    expect(panel.locator("dl").first).to_have_text('path"/etc/hosts"forcefalse')
    assert panel.locator("pre").text_content() == DIFF
    look(page)
    page.get_by_label("Note").fill("A draft.")
    panel.get_by_role("link", name="Transcript").click()
    expect(page.locator(".entry.call")).to_contain_text("patch")
    page.go_back()
    expect(page.get_by_label("Note")).to_have_value("A draft.")
    go(page, web, f"transcript?of=chat/{key}")
    expect(page.locator(".entry.user")).to_contain_text("Fix order ZX-4417.")
    node.approve(node.approvals()[0].id)
    reply.result(60)
    expect(page.locator(".entry.assistant").last).to_contain_text(HTML)
    expect(page.locator(".entry img")).to_have_js_property("naturalWidth", 1)
    look(page)
    with page.expect_download() as saved:
        page.get_by_role("button", name="Export").click()
    entries = list(map(json.loads, saved.value.path().read_text().splitlines()))
    assert [entry["id"] for entry in entries] == [entry.id for entry in node.history.transcript("chat", key)]

    open_view(page, "Search")
    page.get_by_label("A word, a number or an id").fill("PATCH is in")
    expect(page.locator(".matches .row")).to_have_text([re.compile("transcriptThe patch is in.")])
    look(page)
    row(page, f"chat/{key}.say").click()
    expect(page.locator(".entry[aria-current]")).to_contain_text("The patch is in.")

    open_view(page, "Tree")
    row(page, "chat").click()
    panel.get_by_role("link", name="Keys").click()
    row(page, key).click()
    expect(panel).to_contain_text("Fix order ZX-4417.")
    look(page)
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Erase").click()
    expect(page.get_by_text("No keys")).to_be_visible()
    assert (list(node.history.search("ZX-4417")), page.evaluate("window.pwned")) == ([], None)


def test_the_loser_of_a_race_is_told_the_answer_that_stood(page, node):
    reply = node.ref("worker").submit("ask", "Pay 5?")
    open_view(page, "Approvals")
    page.get_by_role("cell", name="Pay 5?", exact=True).click()
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    page.evaluate(DELAY)
    page.evaluate("() => { window.gate = new Promise((go) => (window.open_gate = go)); }")
    node.reject(node.approvals()[0].id, note := "Too much. " * 100 + "The end.", by="ops")
    page.get_by_role("button", name="Approve").click()
    page.evaluate("open_gate()")
    expect(page.locator(".toast")).to_contain_text("was rejected by ops")
    expect(page.locator(".panel .answer")).to_have_text(note)
    page.get_by_role("button", name="Dismiss").click()
    page.keyboard.press("Escape")
    page.get_by_role("link", name="Answered").click()
    expect(page.locator(".approvals .row").first).to_contain_text("rejectedops")
    assert not reply.result(30)["approved"]


def test_a_workflow_shows_its_stages_what_it_is_at_and_its_true_time(page, web, node, tmp_path):
    reply = node.ref("flow").submit("run", str(gate := tmp_path / "gate"))
    node.flush()
    go(page, web, f"traces?id={reply.message_id}")
    expect(tile(page, "State")).to_contain_text("at drafting")
    expect(row(page, "drafting").locator(".badge")).to_have_text("running")
    gate.touch()
    expect(tile(page, "State")).to_contain_text("at legal")
    look(page)
    (asked,) = node.approvals()
    go(page, web, f"traces?id={asked.id}")
    expect(page.locator(".row[aria-current]")).to_contain_text("legalwaiting")
    page.get_by_role("button", name="Approve").click()
    reply.result(30)
    expect(row(page, "legal").locator(".badge")).to_have_text("approved")
    expect(tile(page, "State")).to_contain_text("Done")
    expect(row(page, "flow.run").locator(".number")).to_have_text(
        tile(page, "Duration").locator(".value").inner_text()
    )
    go(page, web, f"traces?id={reply.message_id}&row={reply.message_id}")
    expect(page.get_by_role("complementary")).to_contain_text("Reply")
    expect(page.get_by_role("complementary")).not_to_contain_text(re.compile("error|Park", re.IGNORECASE))


def test_a_list_and_its_page_agree_on_what_was_cancelled_or_redone(page, node):
    node.cancel(node.ref("worker").send("echo", {"order": 7}, delay_s=1000))
    node.ref("flaky").call("lead")
    open_view(page, "Traces")
    expect(page.locator(".traces .row").nth(1)).to_contain_text("cancelledorder: 7")
    expect(page.locator(".traces .row").first).to_contain_text("done1 task redone3")
    look(page)
    page.locator(".traces .row").first.click()
    expect(tile(page, "State")).to_contain_text("Donewith 1 task redone")
    expect(tile(page, "Messages")).to_contain_text("3")
    expect(page.locator(".waterfall .badge")).to_have_text("failed, and redone")


def test_an_id_leads_to_its_row_among_ten_thousand(page, node):
    trace_id = node.ref("flaky").send("fan", 10_000)
    node.drain()
    wanted = node.trace(trace_id)[0].children[7777]
    open_view(page, "Traces")
    page.get_by_label("Open any id").fill(wanted.id)
    page.keyboard.press("Enter")
    expect(page.locator(".panel pre").first).to_have_text("7777")
    expect(chosen := page.locator(".row[aria-current]")).to_be_in_viewport()
    assert chosen.evaluate(IS_ON_TOP)
    expect(page.locator(".pager")).to_contain_text("Rows 7,501 to 8,000 of 10,001")


def test_retry_takes_only_what_the_filter_names_however_slow_the_link(page, node):
    for name, count in ((LONG_NAME, 150), ("worker", 3)):
        for _ in range(count):
            node.ref(name).send("reject", "no")
    node.drain()
    spared = node.dead_letters(recipient="worker")
    expect(row(page, LONG_NAME).locator(".letters")).to_have_text("150")
    look(page)
    open_view(page, "Dead letters")
    expect(page.locator(".pager")).to_contain_text("1 to 50 of 153")
    page.locator(".scroll").evaluate("list => list.scrollTop = 500")
    open_view(page, "Tokens")
    page.go_back()
    expect(page.locator(".scroll:has(.letters)")).to_have_js_property("scrollTop", 500)
    page.evaluate(DELAY)
    page.evaluate("() => { window.gate = new Promise((go) => (window.open_gate = go)); }")
    page.get_by_label("Recipient").fill(LONG_NAME)
    expect(page.get_by_role("button", name="Counting…")).to_be_disabled()
    page.evaluate("open_gate()")
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Retry all 150 matching").click()
    expect(page.locator(".toast")).to_contain_text("Queued 150 messages again.")
    node.drain()
    assert node.dead_letters(limit=3) == spared


def test_an_edited_retry_shows_both_payloads_and_how_it_ended(page, node):
    node.ref("flaky").send("halve", 0)
    open_view(page, "Dead letters")
    row(page, "flaky.halve").locator("td.main a").click()
    page.get_by_role("button", name="Edit payload").click()
    page.get_by_label("Payload").fill("4")
    page.get_by_role("button", name="Retry with this payload").click()
    panel = page.get_by_role("complementary")
    expect(panel.locator("h2 .badge")).to_have_text("handled")
    expect(panel.locator("pre")).to_have_text(["4", "0", "0.25"])
    look(page)
    open_view(page, "Tree")
    row(page, "inner").click()
    panel.get_by_role("link", name="Crashes").click()
    expect(page.locator(".lanes")).to_contain_text("flaky")
    look(page)
    page.locator(".crashes .row").first.click()
    expect(panel.locator("section", has_text="Payload then, edited since").locator("pre")).to_have_text("0")


def test_a_failing_actor_shows_its_pause_and_a_stuck_pool_each_replicas_line(page, node, tmp_path):
    for _ in range(10):
        node.ref("flaky").send("halve", 0)
    until(lambda: node.status()["flaky"].state == "failing")
    node.pause("flaky")
    replies = [node.ref("pool").submit("run", str(tmp_path / "gate")) for _ in range(2)]
    expect(row(page, "flaky").locator(".badge")).to_have_text(["failing", "paused"])
    look(page)
    row(page, "pool").click()
    stacks = page.locator(".panel section", has_text="Where pool is").locator("pre")
    expect(stacks).to_have_text([re.compile(r"^At \S+:\d+ in until\n +time.sleep")] * 2)
    (tmp_path / "gate").touch()
    node.resume("flaky")
    assert all(reply.result(30) for reply in replies) and node.ref("flaky").call("halve", 1)


def test_tokens_are_by_cost_and_can_be_sorted(page, node):
    for used in ([f"dear/{LONG_NAME}/{LONG_NAME}", 10, 9.0], ["wordy", 10**7, 1.0]):
        node.ref("flaky").call("spend", used)
    open_view(page, "Tokens")
    expect(page.locator(".usage .opener").first).to_contain_text("dear/")
    page.locator("thead").get_by_role("link", name="Tokens").click()
    expect(page.locator(".usage .opener").first).to_have_text("wordy")


def test_a_search_that_cannot_be_read_says_why_and_can_be_mended(page, web):
    go(page, web, "search?since=yesterday")
    expect(page.get_by_role("alert")).to_contain_text("is not a time")
    page.get_by_label("Since, as 2h").fill("2999-01-01")
    expect(page.get_by_text("No message matches")).to_be_visible()
