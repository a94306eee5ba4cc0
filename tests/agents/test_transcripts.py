"""What the journal keeps of what was said, and a second message that interrupts."""

import base64
import json
import sqlite3

import anthropic
import openai
import pytest
import support.agents
from support import until
from support.actors.agents import Chat, Plain, Worker
from support.agents import blocks, failure_of, sealed_server

from bulkheads import Actor, CallFailed, Child, InvalidMessage, handler
from bulkheads.agents import Agent, Conversation, async_http_client, durable, http_client, tool
from bulkheads.agents.testing import ModelServer, broken, fail, refuse, say, think, use
from bulkheads.testing import Harness

pytestmark = pytest.mark.sdk

rig = support.agents.harness_rig
PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 400


def said(history, *of, but=("system", "tools", "thinking")):
    return [(entry.kind, entry.text) for entry in history.transcript(*of) if entry.kind not in but]


def stored_bytes(node):
    with sqlite3.connect(node.state_dir / "journal.db") as db:
        return db.execute("SELECT coalesce(sum(length(body)), 0) FROM contents").fetchone()[0]


class Viewer(Agent):
    system = "You look at pictures."

    @tool
    def draw(self) -> bytes:
        """A picture."""
        return PNG

    @handler
    def look(self, picture: bytes) -> str:
        return self.ask(["What is this?", picture])


class Talker(Agent):
    state: Conversation

    @tool(approval=True)
    def pay(self, cents: int) -> str:
        """Pay."""
        return "paid"

    @tool
    def add(self, a: int) -> int:
        """Add one."""
        return a + 1

    @handler
    def run(self, text: str) -> str:
        return self.ask(text, stream=True)

    @handler
    async def arun(self, text: str) -> str:
        return await self.aask(text, stream=True)

    @handler
    def seed(self, texts: list[str]) -> None:
        self.state.messages = [
            {"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)
        ]

    @handler
    def forget(self) -> None:
        self.state.clear()


def test_each_call_is_kept_whole_though_the_model_is_shown_less(rig):
    script = [think("Hmm.") + say("Let me see.") + use("repeat", text="é\n", times=50_000), "fine"]
    reply = rig.add(Worker, script, system="Be brief.").submit("run", "Go.")
    assert reply.result() == "fine"
    entries = list(rig.node.history.transcript(reply.message_id))
    assert [
        e.kind for e in entries if e.kind != "thinking"
    ] == "system tools user assistant call result assistant".split()
    found = {entry.kind: entry for entry in entries[:-1]}
    assert (found["system"].text, found["user"].text) == ("Be brief.", "Go.")
    assert "Hmm." in [entry.text for entry in entries if entry.kind == "thinking"]
    assert json.loads(found["tools"].text) == rig.server.requests[0].body["tools"]
    assert (found["call"].name, json.loads(found["call"].text)) == (
        "repeat",
        {"text": "é\n", "times": 50_000},
    )
    assert (found["result"].text, found["result"].call_id) == ("é\n" * 50_000, found["call"].call_id)
    assert entries[-1].name == "claude-sonnet-5-5"


def test_a_file_and_a_system_prompt_are_stored_once(rig):
    agent = rig.add(Viewer, lambda request: "seen" if request.turn else use("draw"))
    ids = [agent.send("look", PNG) for _ in range(3)]
    rig.node.drain()
    for message_id in ids:
        entries = list(rig.node.history.transcript(message_id))
        assert [(e.name, e.data) for e in entries if e.kind == "file"] == [("image/png", PNG)] * 2
        assert entries[0].text == Viewer.system
    assert len(PNG) < stored_bytes(rig.node) < len(PNG) + 5000
    assert [entry.kind for entry in rig.node.history.transcript(agent.name)].count("system") == 1


def test_the_key_is_scrubbed_wherever_it_is_said(rig):
    key = rig.server.env["ANTHROPIC_API_KEY"]
    agent = rig.add(Worker, [use("repeat", text=key, times=1), key], system=f"Use {key}.")
    agent.call("run", f"It is {key}.")
    texts = [entry.text for entry in rig.node.history.transcript(agent.name)]
    assert (sum("[key]" in text for text in texts), sum(key in text for text in texts)) == (5, 0)


@pytest.mark.parametrize("point", ["before_step", "in_step", "after_step"])
def test_a_crash_adds_nothing_twice(rig, point):
    agent = rig.add(Worker, lambda request: "fine" if request.turn else use("add", a=1))
    agent.call("run", "Go.")
    (thread,), before = (
        {e.thread for e in rig.node.history.transcript(agent.name)},
        said(rig.node.history, agent.name),
    )
    rig.node.crash(agent.name, **{point: f"{thread}/0/2"})
    reply = agent.submit("run", "Go.")
    assert (reply.result(), said(rig.node.history, reply.message_id)) == ("fine", before)


def test_a_failed_attempt_is_told_with_what_followed(rig):
    agent = rig.add(Plain, [refuse("No."), "fine"])
    agent.call("run", "Go.")
    kinds, texts = zip(*said(rig.node.history, agent.name), strict=True)
    assert kinds == ("user", "assistant", "note", "user", "note", "assistant")
    assert texts[2].startswith("It failed (refusal)") and texts[4].startswith("Earlier attempts")


def test_none_is_kept_if_the_node_or_the_child_says_so():
    for child, settings in ({}, {"transcripts": False}), ({"durable": False}, {}):
        with sealed_server() as server, Harness(Child("chat", Chat, **child), **settings) as node:
            server.script = say("fine")
            assert node.ref("chat").call("run", "Go.") == "fine"
            assert (list(node.history.transcript("chat")), stored_bytes(node)) == ([], 0)


def test_retention_spares_a_kept_conversation_until_it_is_cleared(run):
    with sealed_server() as server:
        server.script = say("fine")
        node = run(Child("chat", Talker, keyed=True), Child("plain", Plain), retention_s=0.2)
        for ref in (node.ref("chat", "kept"), node.ref("chat", "cleared"), node.ref("plain")):
            ref.call("run", f"From {ref.name}.")
        node.ref("chat", "cleared").call("forget")
        until(lambda: not said(node.history, "plain") + said(node.history, "chat/cleared"))
        assert said(node.history, "chat", "kept") == [("user", "From chat/kept."), ("assistant", "fine")]
        until(
            lambda: (
                [(m.where, m.state) for m in node.history.search("from chat/")]
                == [("transcript", "finished")]
            )
        )


# Long conversations


def remembering(request):
    fact = "The order is ZX-4417." if "ZX-4417" in str(request.body) else "Unknown."
    return fact if "<conversation>" in request.last_text or "?" in request.last_text else "Noted."


TEXTS = [
    "The order is ZX-4417.",
    *(f"Message {n}. " + "More detail. " * 200 for n in range(30)),
    "Which order?",
]


def test_a_long_conversation_is_summarised_for_the_model_and_whole_in_the_transcript(rig):
    chat = rig.add(Talker, remembering, max_context_tokens=6000)
    assert [chat.call("run", text) for text in TEXTS][-1] == "The order is ZX-4417."
    entries = said(rig.node.history, chat.name)
    assert [text for kind, text in entries if kind == "user"] == TEXTS
    summaries = [request for request in rig.server.requests if "<conversation>" in request.last_text]
    assert 3 <= len(summaries) == [kind for kind, _ in entries].count("summary") <= 10
    assert len(json.dumps(rig.node.history.state(chat.name))) < 6000 * 4


def test_a_summary_is_paid_for_once_through_a_failed_attempt(rig):
    troubles = [refuse()]

    def script(request):
        has_summary = "A summary of" in request.prompt and "<conversation>" not in request.prompt
        return troubles.pop() if has_summary and troubles else remembering(request)

    chat = rig.add(Talker, script, max_context_tokens=6000)
    for text in TEXTS[:9]:
        chat.call("run", text)
    assert (troubles, sum("<conversation>" in request.last_text for request in rig.server.requests)) == (
        [],
        1,
    )


def test_a_model_with_a_smaller_context_than_the_setting_still_gets_its_summary():
    server = ModelServer(remembering, context_tokens=3000)
    with server, server.sealed(), Harness(Child("chat", Talker)) as node:
        assert [node.ref("chat").call("run", text) for text in (*TEXTS[:12], TEXTS[-1])][-1] == TEXTS[0]


def test_a_summary_that_is_refused_leaves_both_ends_of_the_text(rig):
    chat = rig.add(
        Talker,
        lambda r: refuse() if "<conversation>" in r.last_text else remembering(r),
        max_context_tokens=6000,
    )
    assert [chat.call("run", text) for text in (*TEXTS[:10], TEXTS[-1])][-1] == TEXTS[0]


def test_messages_that_it_was_given_join_the_transcript_once(rig):
    chat = rig.add(Talker, say("fine"))
    chat.call("seed", ["yes", "ok", "yes", "ok"])
    chat.call("run", "One.")
    chat.call("run", "Two.")
    assert [
        text for _, text in said(rig.node.history, chat.name)
    ] == "yes ok yes ok One. fine Two. fine".split()


# Interrupting


@pytest.mark.parametrize(
    ("kind", "child"), [("run", {}), ("run", {"concurrency": 5}), ("arun", {"concurrency": 5})]
)
def test_a_second_message_interrupts_and_what_was_said_and_done_is_kept(run, kind, child):
    long = broken("stalled", say("word " * 2000), stall_s=100)
    with sealed_server() as server:
        server.script = [use("add", a=1), long, "second"]
        node = run(Child("chat", Talker, keyed=True, **child))
        chat = node.ref("chat", "a")
        with chat.stream(kind, "First.") as stream:
            heard = next(iter(stream))
            live = said(node.history, "chat/a")
            assert chat.call(kind, "Second.", interrupt=True, timeout_s=60) == "second"
            with pytest.raises(CallFailed, match="cancelled"):
                for piece in stream:
                    heard += piece
        assert live == [("user", "First."), ("call", '{"a": 1}'), ("result", "2")]
        ending = [
            ("assistant", heard),
            ("note", "It was interrupted."),
            ("user", "Second."),
            ("assistant", "second"),
        ]
        assert said(node.history, "chat/a") == live + ending
        last = server.requests[-1]
        assert [b["text"] for b in blocks(last, "text")] == [
            "First.",
            heard,
            "(This turn was interrupted here.)",
            "Second.",
        ]
        assert ([b["content"] for b in blocks(last, "tool_result")], server.violations) == (["2"], [])


def test_an_interruption_loses_no_message_that_waited_and_spares_other_work(run):
    with sealed_server() as server:
        server.script = lambda r: "last" if r.last_text == "Three." else fail(529, retry_after_s=1)
        node = run(Child("chat", Talker))
        node.pause("chat")
        chat = node.ref("chat")
        seeding, first = chat.submit("seed", ["Hi.", "Hello."]), chat.submit("run", "One.")
        second, third = (chat.submit("run", text, interrupt=True) for text in ("Two.", "Three."))
        node.resume("chat")
        assert (seeding.result(60), third.result(60)) == (None, "last")
        assert [failure_of(reply).reason for reply in (first, second)] == ["cancelled"] * 2
        users = [m["content"][0]["text"] for m in server.requests[-1].messages if m["role"] == "user"]
        assert users == ["Hi.", "One.", "Two.", "Three."]


def test_a_turn_that_waits_for_a_person_is_not_interrupted(rig):
    chat = rig.add(Talker, [use("pay", cents=5), "meanwhile", "paid it"])
    first = chat.submit("run", "Pay.")
    rig.node.drain()
    assert chat.call("run", "Hello?", interrupt=True) == "meanwhile"
    rig.node.approve(rig.node.approvals()[0].id)
    assert first.result() == "paid it"
    with pytest.raises(InvalidMessage, match="takes no delay_s"):
        chat.send("run", "Later.", interrupt=True, delay_s=5)


# Other frameworks

URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
SCHEMA = {"type": "object", "properties": {"cents": {"type": "integer"}}}


@durable(approval=True)
def refund(cents: int) -> str:
    return f"refunded {cents}"


class Foreign(Actor):
    """Each keeps its own history, and sends all of it each time."""

    state: list

    @handler
    def messages(self, text: str) -> None:
        client, tools = (
            anthropic.Anthropic(http_client=http_client()),
            [{"name": "refund", "input_schema": SCHEMA}],
        )
        image = {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]},
        }
        self.state.append({"role": "user", "content": [{"type": "text", "text": text}, image]})
        while self.state[-1]["role"] == "user":
            with client.messages.stream(
                model="m", max_tokens=99, system="Rules.", tools=tools, messages=self.state
            ) as s:
                content = [
                    block.model_dump(exclude_none=True, exclude={"parsed_output"})
                    for block in s.get_final_message().content
                ]
            self.state.append({"role": "assistant", "content": content})
            for call in (block for block in content if block["type"] == "tool_use"):
                result = {
                    "type": "tool_result",
                    "tool_use_id": call["id"],
                    "content": refund(**call["input"]),
                }
                self.state.append({"role": "user", "content": [result]})

    @handler
    def chat(self, text: str) -> None:
        client = openai.OpenAI(http_client=http_client())
        tools = [{"type": "function", "function": {"name": "refund", "parameters": SCHEMA}}]
        self.state.append(
            {
                "role": "user",
                "content": [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": URL}}],
            }
        )
        while self.state[-1]["role"] != "assistant":
            history = [{"role": "system", "content": "Rules."}, *self.state]
            reply = (
                client.chat.completions.create(model="m", tools=tools, messages=history).choices[0].message
            )
            self.state.append(reply.model_dump(exclude_none=True))
            for call in reply.tool_calls or ():
                result = refund(**json.loads(call.function.arguments))
                self.state.append({"role": "tool", "tool_call_id": call.id, "content": result})

    @handler
    def responses(self, text: str) -> None:
        client, tools = (
            openai.OpenAI(http_client=http_client()),
            [{"type": "function", "name": "refund", "parameters": SCHEMA}],
        )
        self.state.append(
            {
                "role": "user",
                "content": [{"type": "input_text", "text": text}, {"type": "input_image", "image_url": URL}],
            }
        )
        while self.state[-1].get("role") != "assistant":
            output = client.responses.create(
                model="m", instructions="Rules.", tools=tools, input=self.state
            ).output
            self.state += [item.model_dump(exclude_none=True) for item in output]
            for call in (item for item in output if item.type == "function_call"):
                result = refund(**json.loads(call.arguments))
                self.state.append({"type": "function_call_output", "call_id": call.call_id, "output": result})

    @handler
    async def hooks(self, text: str) -> None:
        await self._pydantic(text, {})

    @handler
    async def hooks_and_client(self, text: str) -> None:
        await self._pydantic(text, {"http_client": async_http_client()})

    async def _pydantic(self, text, client):
        import pydantic_ai
        from pydantic_ai.messages import ModelMessagesTypeAdapter
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        from bulkheads.agents.pydantic_ai import BulkheadsDurability

        model = AnthropicModel("claude-sonnet-5-5", provider=AnthropicProvider(**client))
        agent = pydantic_ai.Agent(
            model, name="a", instructions="Rules.", tools=[refund], capabilities=[BulkheadsDurability()]
        )
        history = ModelMessagesTypeAdapter.validate_json(self.state[0]) if self.state else []
        result = await agent.run(
            [text, pydantic_ai.BinaryContent(PNG, media_type="image/png")], message_history=history
        )
        self.state = [result.all_messages_json()]


@pytest.mark.parametrize("kind", ["messages", "chat", "responses", "hooks", "hooks_and_client"])
def test_another_frameworks_turns_are_kept_once_each(run, kind):
    with sealed_server() as server:
        server.script = [say("I will.") + use("refund", cents=5), "Done.", "You are welcome."]
        node = run(Child("desk", Foreign))
        first = node.ref("desk").submit(kind, "Refund me.")
        (asked,) = until(node.approvals, 90)
        assert asked.question.splitlines()[1:] == ["Task: Refund me.", "Model: I will."]
        node.approve(asked.id)
        first.result(60)
        node.restart("desk")
        node.ref("desk").call(kind, "Thanks.", timeout_s=90)
    assert said(node.history, "desk", but=("tools", "thinking")) == [
        *(("system", "Rules."), ("user", "Refund me."), ("file", ""), ("assistant", "I will.")),
        *(("call", '{"cents": 5}'), ("result", "refunded 5"), ("assistant", "Done.")),
        *(("user", "Thanks."), ("file", ""), ("assistant", "You are welcome.")),
    ]
    entries = list(node.history.transcript("desk"))
    assert {entry.data for entry in entries if entry.kind == "file"} == {PNG}
    assert [entry.name for entry in entries if entry.kind == "result"] == ["refund"]
