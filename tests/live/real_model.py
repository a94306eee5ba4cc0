"""Agents against a real small model on llama.cpp's server. Run it with `make test-live`.

The file's name keeps it out of `make test`. The model's wording is poor, so little is asserted of that.
"""

import os
import socket
import subprocess
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import pytest
from pydantic import BaseModel
from support import kill, note, notes, pid_of, until, wait_for_file

from bulkheads import Actor, CallFailed, Child, handler
from bulkheads.agents import Agent, Budget, async_http_client, durable, tool, usage

LIVE = Path(__file__).parents[2] / ".venv" / "live"
CONTEXT_TOKENS = 2048
QUESTION = "What is the weather in Paris?"

pytestmark = pytest.mark.timeout(600)


class Person(BaseModel):
    name: str
    age: int


class Small(Agent):
    model = "smollm2"
    api_key_env = "LIVE_TEST_KEY"
    max_tokens = 200
    max_turns = 4
    max_outage_s = 5


class Forecaster(Small):
    system = "You are a helpful assistant. Use the tools to answer."
    max_tool_result_tokens = None

    def __init__(self, calls: str, gate: str = "", padding: int = 0) -> None:
        self.calls, self.gate, self.padding = calls, gate, padding

    @tool
    def get_weather(self, city: str) -> str:
        """Get the current weather in a city."""
        note(self.calls, city)
        if self.gate:
            wait_for_file(self.gate)
        return f"It is 17 degrees and raining in {city}." + " Still raining." * self.padding

    @handler
    def answer(self, question: str) -> str:
        return self.ask(question)


class Extractor(Small):
    system = "You extract data from text, and answer in JSON."

    @handler
    def extract(self, text: str) -> Person:
        return self.ask(text, output=Person)


@dataclass
class Server:
    url: str

    def get(self, path):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            self.url + path, None, 5
        ) as reply:
            return reply.read().decode()

    def is_ready(self):
        try:
            return bool(self.get("/health"))
        except OSError:
            time.sleep(0.1)
            return False

    def tokens(self):
        """How many it has read and written, by its own count. Those read from its cache are left out."""
        lines = [line.split() for line in self.get("/metrics").splitlines() if not line.startswith("#")]
        totals = {name.removeprefix("llamacpp:"): float(value) for name, value in lines}
        return totals["prompt_tokens_total"], totals["tokens_predicted_total"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not (LIVE / "model.gguf").exists():
        pytest.fail(f"{LIVE} has no model. Run `make test-live`, which sets it up.", pytrace=False)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [LIVE / "llama/bin/llama-server", "--model", LIVE / "model.gguf"]
    command += ["--chat-template-file", LIVE / "template.jinja", "--host", "127.0.0.1", "--port", str(port)]
    command += f"--ctx-size {CONTEXT_TOKENS} --parallel 1 --temp 0 --metrics".split()
    command += ["--threads", "1"]  # more spin on each other, and are slower, when the cores are busy
    env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    log = tmp_path_factory.mktemp("llama") / "log"
    with (
        log.open("wb") as output,
        subprocess.Popen(command, env=env, stdout=output, stderr=output) as process,
    ):
        try:
            server = Server(f"http://127.0.0.1:{port}")
            until(lambda: process.poll() is not None or server.is_ready(), 60)
            assert process.poll() is None, log.read_text(errors="replace")[-2000:]
            yield server
        finally:
            process.kill()


@pytest.fixture(params=["anthropic", "openai"])
def hire(request, run, server, monkeypatch):
    monkeypatch.setenv(Small.api_key_env, "dummy")
    url = server.url + "/v1" * (request.param == "openai")

    def start(cls, *others, attempts=3, **args):
        args = {"provider": request.param, "base_url": url} | args
        return run(*others, Child("agent", cls, max_attempts=attempts, args=args))

    return start


@pytest.fixture
def calls(tmp_path):
    return str(tmp_path / "calls")


def story(node):
    """What was recorded, in order: each tool's name, and how each request ended."""
    found = sorted(node.history.activities(), key=lambda activity: activity.id)
    return [a.name if a.kind == "tool" else a.details.get("stop_reason") or a.details["error"] for a in found]


def test_a_tool_is_called_and_usage_agrees_with_the_server(hire, server, calls):
    prices = {Small.model: {"input": 2, "output": 10}}
    node = hire(Forecaster, Child("budget", Budget, args={"prices": prices}), calls=calls)
    read, written = server.tokens()
    result = node.ref("agent").call("answer", QUESTION, timeout_s=100)
    used = usage(node.history)["agent"]
    print(repr(result), used, sep="\n")

    assert notes(calls) == ["Paris"]
    assert "17" in result  # only the tool knows it
    assert story(node) == ["tool_use", "get_weather", "end_turn"]
    assert server.tokens() == (read + used.input_tokens, written + used.output_tokens)
    assert used.cache_read_tokens > 0
    assert used.shares["tool:get_weather"] > 0
    assert node.ref("budget").call("report")["spent_usd"] == pytest.approx(used.cost_usd)
    assert used.cost_usd > 0


def test_a_contract_gives_a_valid_result_or_a_named_failure(hire, request):
    node, results = hire(Extractor), []
    people = [Person(name="Ada", age=36), Person(name="Linus", age=21)]
    for person in people:
        text = f"Extract the name and the age: {person.name} is {person.age} years old."
        try:
            results.append(node.ref("agent").call(Extractor.extract, text, timeout_s=300))
        except CallFailed as failure:
            assert failure.reason in ("invalid_output", "truncated", "empty_reply")
            print(f"{text!r} failed: {failure}"[:300])
        else:
            print(f"{text!r} gave {results[-1]!r}")
            assert results[-1] == person
    print(story(node))
    assert results or request.node.callspec.id == "anthropic", "only there does the server ignore the schema"


def test_a_killed_agent_does_not_repeat_its_finished_turn(hire, server, calls, tmp_path):
    node = hire(Forecaster, calls=calls, gate=str(gate := tmp_path / "gate"))
    _, written = server.tokens()
    reply = node.ref("agent").submit("answer", QUESTION)
    until(lambda: notes(calls) or reply.done(), 100)
    assert notes(calls) == ["Paris"]
    first_turn = server.tokens()

    kill(pid_of(node, "agent"))
    until(lambda: len(notes(calls)) == 2)
    assert server.tokens() == first_turn  # it is back in the tool, and has asked for nothing
    gate.touch()

    print(repr(result := reply.result(100)))
    assert "17" in result
    assert notes(calls) == ["Paris", "Paris"]
    assert story(node) == ["tool_use", "get_weather", "end_turn"]
    assert server.tokens()[1] == written + usage(node.history)["agent"].output_tokens


def test_a_task_that_overflows_the_context_is_not_tried_again(hire, calls):
    node = hire(Forecaster, calls=calls)
    with pytest.raises(CallFailed, match="exceeds the available context size") as failure:
        node.ref("agent").call("answer", "Rain. " * CONTEXT_TOKENS, timeout_s=100)
    print(failure.value)
    assert failure.value.reason == "context_limit"
    assert story(node) == ["model_context_window_exceeded"]


def test_a_tool_result_that_overflows_the_context_ends_the_attempt(hire, calls):
    node = hire(Forecaster, attempts=1, calls=calls, padding=CONTEXT_TOKENS)
    with pytest.raises(CallFailed, match="exceeds the available context size") as failure:
        node.ref("agent").call("answer", QUESTION, timeout_s=100)
    assert failure.value.reason == "context_limit"
    assert story(node) == ["tool_use", "get_weather", "model_context_window_exceeded"]


class Foreign(Actor):
    def __init__(self, url: str, calls: str, gate: str) -> None:
        import pydantic_ai
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        @durable
        def get_weather(city: str) -> str:
            """Get the current weather in a city."""
            note(calls, city)
            wait_for_file(gate)
            return f"It is 17 degrees and raining in {city}."

        provider = OpenAIProvider(f"{url}/v1", "dummy", http_client=async_http_client())
        model = OpenAIChatModel(Small.model, provider=provider)
        self.agent = pydantic_ai.Agent(model, instructions=Forecaster.system, tools=[get_weather])

    @handler
    async def answer(self, question: str) -> str:
        return (await self.agent.run(question)).output


def test_another_frameworks_agent_resumes_after_a_kill(run, server, calls, tmp_path):
    node = run(
        Child("agent", Foreign, args={"url": server.url, "calls": calls, "gate": str(tmp_path / "gate")})
    )
    read, written = server.tokens()
    reply = node.ref("agent").submit("answer", QUESTION)
    until(lambda: notes(calls), 100)
    kill(pid_of(node, "agent"))
    until(lambda: len(notes(calls)) == 2, 100)
    (tmp_path / "gate").touch()
    assert "17" in reply.result(100)
    used = usage(node.history)["agent"]
    assert story(node) == ["tool_use", "get_weather", "end_turn"]
    assert server.tokens() == (read + used.input_tokens, written + used.output_tokens)
