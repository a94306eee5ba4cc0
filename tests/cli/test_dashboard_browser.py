"""The dashboard in headless Chromium, on a real node."""

import pytest
import support.browser
from playwright.sync_api import expect
from support import kill, pid_of, until
from support.browser import open_view, row, visit
from support.dashboard import HTML, dashboard, tree

import bulkheads

pytestmark = pytest.mark.slow

browser = support.browser.browser


@pytest.fixture(scope="module")
def node(browser, tmp_path_factory):
    with bulkheads.start(tree(), state_dir=tmp_path_factory.mktemp("browser")) as node:
        yield node


@pytest.fixture(scope="module")
def web(node):
    with dashboard(node.state_dir, "--stuck-after", "0.5") as web:
        yield web


@pytest.fixture
def page(browser, web):
    with visit(browser, web, tolerated=["404"]) as page:
        yield page


def test_a_killed_actor_shows_as_restarted_with_its_report(page, node):
    expect(row(page, "worker")).to_contain_text("running")
    kill(pid_of(node, "worker"))
    expect(row(page, "worker").locator(".badge")).to_have_text("restarted")
    expect(row(page, "worker").locator(".restarts")).to_have_text("1")
    row(page, "worker").click()
    panel = page.get_by_role("complementary")
    expect(panel).to_contain_text(str(pid_of(node, "worker")))
    panel.get_by_role("link", name="Crashes").click()
    page.locator(".lanes .mark").click()
    expect(panel).to_contain_text("SIGKILL")


def test_a_trace_opens_as_a_waterfall_and_its_tokens_are_counted(page, node):
    node.ref("worker").send("think", "planner")
    node.drain()
    open_view(page, "Traces")
    row(page, "worker.think").click()
    steps = ["worker.think", "small-model", "search", "flaky.double"]
    expect(page.locator(".waterfall .opener")).to_have_text(steps)
    first, last = (bar.bounding_box() for bar in page.locator(".waterfall i.run").all())
    assert first["x"] < last["x"]
    row(page, "flaky.double").click()
    expect(page.locator(".panel pre")).to_have_text(["4", "8"])
    open_view(page, "Tokens")
    expect(row(page, "planner")).to_contain_text("$0.25")


def test_a_dead_letter_is_retried_as_it_is_or_mended(page, node, tmp_path):
    missing = node.ref("worker").send("read", str(tmp_path / "late"))
    wrong = node.ref("flaky").send("double", "seven")
    node.drain()
    (tmp_path / "late").write_text("found")
    open_view(page, "Dead letters")
    row(page, "worker.read").locator("td.main a").click()
    page.get_by_role("button", name="Retry", exact=True).click()
    expect(row(page, "worker.read")).to_have_count(0)
    assert node.result(missing) == "found"
    row(page, "flaky.double").locator("td.main a").click()
    page.get_by_role("button", name="Edit payload").click()
    page.get_by_label("Payload").fill("7")
    page.get_by_role("button", name="Retry with this payload").click()
    expect(row(page, "flaky.double")).to_have_count(0)
    assert node.result(wrong) == 14


def test_html_stays_text_in_every_view(page, node, web):
    def shows_it(selector, text=HTML):
        expect(page.locator(selector).first).to_contain_text(text)
        assert page.locator("main img, main script").count() == 0
        assert page.evaluate("window.pwned") is None

    node.ref("flaky").send("say", HTML)
    message_id = node.ref("flaky").send("fail", HTML)
    node.ref("worker").send("think", HTML)
    node.drain()
    row(page, "flaky").click()
    shows_it(".panel section:has-text('Last error')")
    shows_it(".panel section:has-text('Latest output')")
    open_view(page, "Crashes")
    shows_it(".crashes")
    open_view(page, "Tokens")
    shows_it(".usage")
    page.goto(f"{web.origin}/#/letters?id={message_id}")
    shows_it(".panel pre", HTML.replace('"', '\\"'))
    page.get_by_role("link", name="Trace", exact=True).click()
    shows_it(".attempt")


def test_approvals_are_counted_shown_as_text_and_answered(page, node):
    replies = [node.ref("worker").submit("ask", text) for text in (HTML, "Pay 5?")]
    tab = page.get_by_role("navigation").get_by_role("link", name="Approvals")
    expect(tab.locator(".count")).to_have_text("2")
    tab.click()
    page.get_by_role("cell", name=HTML, exact=True).click()
    expect(page.locator(".panel .question")).to_have_text(HTML)
    expect(page.locator(".panel dd").first).to_contain_text("<script>window.pwned=1</script>")
    page.get_by_label("Note").fill("not <b>this</b>")
    page.get_by_role("button", name="Reject").click()
    rejected = replies[0].result(60)
    assert (rejected["approved"], rejected["note"]) == (False, "not <b>this</b>") and rejected["by"]
    expect(tab.locator(".count")).to_have_text("1")
    page.get_by_role("cell", name="Pay 5?", exact=True).click()
    page.get_by_role("button", name="Approve").click()
    assert replies[1].result(60) == rejected | {"approved": True, "note": ""}
    expect(page.get_by_text("Nothing waits for a person")).to_be_visible()
    assert page.evaluate("window.pwned") is None


def test_a_stuck_actor_is_found_and_freed_with_the_keyboard(page, node, tmp_path):
    held = node.ref("slow").submit("hold", str(tmp_path / "never"))
    expect(page.locator(".concern").first).to_contain_text("Handling hold for")
    page.get_by_role("button", name="Children of inner").press("Enter")
    expect(row(page, "slow")).to_have_count(0)
    expect(row(page, "inner")).to_contain_text("to look at")
    page.keyboard.press("/")
    page.keyboard.type("stuck")
    expect(page.locator(".tree .opener")).to_have_text(["app", "inner", "slow"])
    page.get_by_role("link", name="app", exact=True).focus()
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("complementary")).to_be_focused()
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Cancel").press("Enter")
    assert until(lambda: page.evaluate("1") and held.done()) and held.exception().reason == "cancelled"
    page.keyboard.press("Escape")
    expect(page.get_by_role("complementary")).to_have_count(0)


def test_the_token_leaves_the_address_and_a_hidden_page_asks_nothing(page, web):
    expect(row(page, "worker")).to_be_visible()
    assert page.url == f"{web.origin}/#/tree"
    page.clock.install()
    page.reload()
    expect(row(page, "worker")).to_be_visible()
    set_hidden = """hidden => {
        Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(set_hidden, True)
    page.evaluate(
        "() => { const real = fetch; window.asked = 0; fetch = (...all) => (asked++, real(...all)); }"
    )
    page.clock.run_for(60_000)
    assert page.evaluate("asked") == 0
    page.evaluate(set_hidden, False)
    assert page.evaluate("asked") > 0


def test_the_page_says_when_the_node_is_down_or_the_token_is_wrong(browser, run):
    first = run(tree())
    first.ref("worker").send("reject", "kept")
    first.drain()
    with dashboard(first.state_dir) as web, visit(browser, web, tolerated=["401"]) as page:
        expect(page.get_by_role("status")).to_have_text("Live")
        first.stop()
        expect(page.get_by_role("alert")).to_contain_text("The node is down.")
        open_view(page, "Dead letters")
        row(page, "worker.reject").locator("td.main a").click()
        expect(page.get_by_role("button", name="Retry", exact=True)).to_be_disabled()
        run(tree())
        expect(page.get_by_role("button", name="Retry", exact=True)).to_be_enabled()
        expect(page.get_by_role("alert")).to_have_count(0)
        page.goto(f"{web.origin}/#token=wrong")
        expect(page.get_by_role("main")).to_contain_text("This page needs its token")
