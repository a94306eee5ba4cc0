"""The chat service, under real uvicorn with four workers, while everything behind it is killed."""

import contextlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
import support.browser
from playwright.sync_api import expect
from support import ROOT, is_alive, kill, until
from support.cli import Project
from support.web import uvicorn

import bulkheads
from bulkheads.agents.testing import ModelServer, broken, say, use

pytestmark = [pytest.mark.sdk, pytest.mark.slow]

browser = support.browser.browser
EXAMPLE = ROOT / "examples" / "chat"
CONVERSATIONS = ["1", "two words", "ünï?code", "%41"]


def reply_to(text):
    return f"You said {text}.\n\nevent: done\nIs there more that I can do for you today?"


class Model:
    """While `gate` is shut, every turn waits inside its request."""

    def __init__(self):
        self.gate, self.waiting, self.has_broken = threading.Event(), [], False
        self.gate.set()

    def __call__(self, request):
        self.waiting.append(request.last_text)
        assert self.gate.wait(100)
        if "break" in request.last_text and not self.has_broken:
            self.has_broken = True
            return broken("dropped", say("Words that are to be taken back."))
        if request.last_text == "Go on and on.":
            return broken("stalled", say("word " * 2000), stall_s=100)
        if request.last_text == "Write to me.":
            return use("send_email", to="me@example.invalid", body="<b>Hello</b>")
        # The agent's instructions follow the user's line.
        return say(reply_to(request.last_text.splitlines()[0]))


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat") / "chat"
    shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns(".bulkheads", "__pycache__"))
    model = Model()
    with ModelServer(model) as server, server.sealed(), contextlib.closing(Project(folder)) as cli:
        cli.detach()
        with uvicorn(folder, workers=4) as (_, client, log), bulkheads.connect(cli.state_dir) as node:
            try:
                yield cli, node, client, model
            finally:
                model.gate.set()
    assert server.violations == []
    assert "ERROR" not in log.read_text()


def post(client, conversation, text):
    """On a connection of its own, so that any worker may take it. Returns once the turn is accepted."""
    turn, headers = {"id": text, "text": text}, {"connection": "close"}
    request = client.build_request("POST", f"/chats/{quote(conversation)}", json=turn, headers=headers)
    return client.send(request, stream=True).raise_for_status()


def events(response):
    blocks = [block.split("\n") for block in response.read().decode().split("\n\n")[:-1]]
    return [(name.removeprefix("event: "), json.loads(data.removeprefix("data: "))) for name, data in blocks]


def shown(events):
    """What a browser shows when `done` comes."""
    text = ""
    for name, data in events:
        text = "" if name == "retry" else text + data if name == "text" else text
    return text


def transcript(client, conversation):
    return [(line["role"], line["text"]) for line in client.get(f"/chats/{quote(conversation)}").json()]


def conversation_of(texts):
    return [line for text in texts for line in [("user", text), ("assistant", reply_to(text))]]


def test_a_reply_streams_a_retry_is_marked_and_a_repeat_adds_nothing(service):
    _, _, client, _ = service
    heard = events(post(client, "alone", "break"))
    names = [name for name, _ in heard]
    assert names[0] == "text" and names.count("retry") == 1 and names[-3:] == ["text", "text", "done"]
    assert shown(heard) == heard[-1][1] == reply_to("break")
    assert events(post(client, "alone", "break")) == heard[-1:]
    assert transcript(client, "alone") == conversation_of(["break"])
    assert client.post("/chats/alone", json={"id": "1", "text": " "}).status_code == 422


def test_no_accepted_turn_is_lost_repeated_or_reordered(service):
    cli, node, client, model = service

    def kill_agents():
        for pid in node.status()["chat"].pids:
            kill(pid)

    def kill_supervisor():
        kill(node.stats().supervisor_pid)

    def restart_daemon():
        stats = node.stats()
        kill(stats.host_pid)
        until(lambda: not is_alive(stats.supervisor_pid))
        late = threads.submit(post, client, "late", "Anyone there?")
        cli.detach()
        responses.append(("Anyone there?", late.result()))

    def stop_and_run():
        model.gate.set()
        cli("stop")
        cli.detach()

    accepted = []
    with ThreadPoolExecutor() as threads:
        for fault in (kill_agents, kill_supervisor, restart_daemon, stop_and_run):
            model.gate.clear()
            model.waiting.clear()
            texts = [f"{fault.__name__} {number}" for number in range(3)]
            responses = [(text, post(client, name, text)) for text in texts for name in CONVERSATIONS]
            accepted += texts
            for _, response in responses[:2]:  # these browsers go away
                response.close()
            until(lambda: len(model.waiting) == len(CONVERSATIONS), 60)
            fault()
            model.gate.set()
            for text, response in responses[2:]:
                heard = events(response)
                assert heard[-1] == ("done", reply_to(text))
                assert shown(heard) == reply_to(text)
    for name in CONVERSATIONS:
        assert transcript(client, name) == conversation_of(accepted)
    assert transcript(client, "late") == conversation_of(["Anyone there?"])
    assert node.dead_letters() == []


def test_the_page_streams_stops_interrupts_and_asks_for_an_approval(service, browser):
    _, node, client, _ = service
    with browser.new_context(viewport={"width": 390, "height": 800}) as context:
        page = context.new_page()
        page.goto(f"{client.base_url}/#page")

        def send(text):
            page.get_by_label("Message").fill(text)
            page.keyboard.press("Enter")

        send("Go on and on.")
        expect(page.locator(".assistant")).to_contain_text("word word")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".note")).to_have_text("Stopped.")
        send("Go on and on.")
        expect(page.locator(".assistant").nth(1)).to_contain_text("word word")
        send("Write to me.")
        expect(page.locator("fieldset")).to_contain_text("body: <b>Hello</b>")
        assert (
            client.post(
                f"/chats/other/approvals/{node.approvals()[0].id}", json={"approved": True}
            ).status_code
            == 404
        )
        page.get_by_role("button", name="Approve").click()
        expect(page.locator(".assistant").last).to_contain_text("You said Sent.")
        page.reload()
        expect(page.locator(".user")).to_have_text(["Go on and on."] * 2 + ["Write to me."])
        expect(page.locator(".assistant")).to_have_count(3)
    assert (client.delete("/chats/page").json(), transcript(client, "page")) == (True, [])
