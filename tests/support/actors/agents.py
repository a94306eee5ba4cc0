"""The agents that the agent tests run."""

import asyncio
import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from bulkheads import Actor, Child, Reject, handler
from bulkheads.agents import (
    Agent,
    AgentFailed,
    Conversation,
    DelegationFailed,
    Stage,
    Task,
    ToolError,
    Workflow,
    delegate,
    subagent,
    tool,
)
from support import note, notes, wait_for_file


class Report(BaseModel):
    path: str


class Analysis(BaseModel):
    score: int = Field(ge=0, le=10)


class Analyst(Agent):
    system = "You review quarterly reports."

    @tool
    def read_file(self, path: str) -> str: ...

    @handler
    def analyze(self, task: Report) -> Analysis:
        return self.ask(task, output=Analysis)


class Tally(BaseModel):
    counts: dict[str, int]


class Point(BaseModel):
    at: tuple[int, str]


class Outline(BaseModel):
    parts: list["Outline"]


class Loose(BaseModel):
    value: Any


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: list[str] = Field(min_length=2)


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    name: str | None = None


OUTPUTS = {cls.__name__: cls for cls in (Analysis, Tally, Point, Outline, Loose, Home, int)}
OUTPUTS |= {"list": list[Analysis], "Any": Any}


def must_be_long(text):
    if len(text) < 4:
        raise ValueError("write more")


async def must_be_long_async(text):
    await asyncio.sleep(0)
    return len(text) >= 4


CHECKS = {
    "false": lambda text: len(text) >= 4,
    "complaint": lambda text: None if len(text) >= 4 else "write more",
    "raises": must_be_long,
    "async": must_be_long_async,
    "list": lambda text: ["write more"],
}


class Plain(Agent):
    @handler
    def run(self, task: str) -> str:
        return self.ask(task)

    @handler
    def shaped(self, output: str) -> Any:
        return self.ask("Fill it in.", output=OUTPUTS[output])

    @handler
    def checked(self, check: str) -> str:
        return self.ask("Write.", check=CHECKS[check])

    @handler
    def each(self, tasks: list[str]) -> list[str]:
        return [self.ask(task) for task in tasks]

    @handler
    def or_else(self, task: str) -> str:
        try:
            return self.ask(task)
        except AgentFailed as failure:
            return self.ask(f"Explain {failure.reason}.")

    @handler
    async def together(self, tasks: list[str]) -> list[str]:
        self.handler_loop = asyncio.get_running_loop()
        return await asyncio.gather(*map(self.aask, tasks))

    @handler
    async def give_up(self, gate: str) -> str:
        asking = asyncio.create_task(self.aask("Go."))
        await asyncio.to_thread(wait_for_file, gate)
        asking.cancel()
        await asyncio.wait([asking])
        return "cancelled" if asking.cancelled() else asking.result()


class Worker(Plain):
    handler_loop = None

    @tool
    def add(self, a: int, b: int = 1) -> int:
        """Add two numbers."""
        return a + b

    @tool
    def score(self, analysis: Analysis) -> Report:
        return Report(path=f"{type(analysis).__name__}-{analysis.score}")

    @tool
    def repeat(self, text: str, times: int) -> str:
        return text * times

    @tool
    def trip(self, how: Literal["told", "bug", "reject"]) -> None:
        raise {"told": ToolError, "bug": ZeroDivisionError, "reject": Reject}[how]("it broke")

    @tool
    def getenv(self, name: str, times: int = 1, raises: bool = False) -> str:
        if raises:
            raise RuntimeError(os.environ[name])
        return os.environ[name] * times

    @tool
    async def on_handler_loop(self) -> bool:
        await asyncio.sleep(0)
        return asyncio.get_running_loop() is self.handler_loop

    @tool
    async def consult(self, question: str) -> str:
        return await self.aask(question)

    @tool
    def hold(self, gate: str) -> str:
        note(f"{gate}.held", os.getpid())
        wait_for_file(gate)
        return "let go"

    @tool(repeat=False)
    def pay(self, gate: str) -> str:
        return self.hold(gate)


class Napper(Plain):
    @tool(repeat=False)
    def nap(self, seconds: float) -> float:
        """Says how long it had. It sleeps only if there is time, as the node would otherwise kill it."""
        if (left_s := self.ctx.time_left_s) > seconds:
            self.ctx.sleep(seconds)
        return left_s

    @tool(repeat=False)
    def nap_and_ask(self, log: str) -> str:
        note(log, "began")
        self.ctx.sleep(700)
        return self.ask("One.") + self.ask("Two.")

    @tool
    async def wait_for_ever(self, gate: str) -> None:
        Path(gate).touch()
        await asyncio.Event().wait()


class Bookings(BaseModel):
    counts: dict[str, int] = {}


class Teller(Plain):
    state: Bookings

    @tool
    def book(self, to: str, job: dict) -> None:
        self.state.counts["booked"] = self.state.counts.get("booked", 0) + 1
        self.ctx.ref(to).send("run", job)

    @handler
    def counts(self) -> dict:
        return self.state.counts


class Overrider(Worker):
    repeat = None

    def add(self, a, b):
        return a * b


class Chat(Worker):
    state: Conversation


class Redeployed(Chat):
    """Its settings come from a file, which stands in for a change to its code."""

    def __init__(self, folder: str):
        if (path := Path(folder, f"{self.ctx.name}.json")).exists():
            vars(self).update(json.loads(path.read_text()))


class Clash(Plain):
    @tool
    def price(self, item: str) -> int: ...


class Starry(Plain):
    @tool
    def search(self, *words: str) -> str: ...


class Shadow(Plain):
    @tool
    def write_todo(self, text: str) -> str: ...


class Idle(Agent):
    pass


class Researcher(Agent):
    """Looks one thing up."""

    system = "researcher"

    @tool
    def pid(self) -> int:
        return os.getpid()

    @tool
    def jot(self, path: str, text: str) -> str:
        note(path, text)
        return f"jotted {text}"

    @handler
    def research(self, topic: str) -> Analysis:
        return self.ask(topic, output=Analysis)


class Flaky(Actor):
    """Fails the first `failures` runs of each job. The log has a line for each run."""

    @handler
    def run(self, job: dict) -> str:
        note(job["log"], job["name"])
        runs = notes(job["log"]).count(job["name"])
        if runs <= job.get("failures", 0):
            raise Reject("not yet. " * job.get("words", 1), reason="flaked")
        if "gate" in job:
            wait_for_file(job["gate"])
        return f"{job['name']}{runs}{job.get('after', '')}"


class Lead(Agent):
    system = "lead"
    researcher = subagent(Researcher)
    jot = Researcher.jot

    @handler
    def run(self, task: str) -> str:
        return self.ask(task)

    @handler
    def run_and_hold(self, job: tuple[str, str]) -> str:
        result = self.ask(job[0])
        note(f"{job[1]}.held", os.getpid())
        wait_for_file(job[1])
        return result

    @handler
    def group(self, plan: dict) -> list:
        def task(job):
            if job.get("dependent"):
                return Task(Flaky, lambda earlier: job | {"after": f" {earlier.results} {earlier.failure}"})
            return Task(job.get("to", Flaky), job)

        return self.delegate([task(job) for job in plan.pop("jobs")], **plan)

    @handler
    def blame(self, plan: dict) -> tuple[int, str]:
        try:
            return self.group(plan)
        except DelegationFailed as failure:
            return failure.index, failure.cause

    @handler
    async def survey(self, topics: list[str]) -> list[int]:
        return [found.score for found in await self.adelegate([Task(Researcher, topic) for topic in topics])]

    @handler
    def by_path(self, args: dict) -> list:
        return self.delegate([Task(Child("simple", "bulkheads.agents:SimpleAgent", args=args), "Go.")])


class Local(Agent):
    def __init__(self, url: str):
        self.base_url, self.model, self.api_key_env = url, "local", "ANTHROPIC_API_KEY"

    @handler
    def run(self, task: str) -> str:
        return self.ask(task)


class Coordinator(Actor):
    @handler
    def run(self, topics: list[str]) -> list[int]:
        tasks = [Task(Researcher, topic) for topic in topics]
        return [found.score for found in delegate(self.ctx, tasks, strategy="one_for_all")]


class Clerk(Actor):
    @handler
    def run(self, jobs: list[dict]) -> list[str]:
        return delegate(self.ctx, [Task(Flaky, job) for job in jobs])


class Study(Workflow):
    stages = (Stage("research", Researcher),)


class Chief(Lead):
    @handler
    def through_coordinator(self, topics: list[str]) -> list[int]:
        return self.delegate([Task(Coordinator, topics)])[0]

    @handler
    def locally(self, url: str) -> list[str]:
        return self.delegate([Task(Child("local", Local, args={"url": url}), "Go.")])


class Fractal(Agent):
    deeper = subagent(Child("fractal", "support.actors.agents:Fractal"))

    @handler
    def run(self, task: str) -> str:
        return self.ask(task)


class Hoarder(Plain):
    chat = subagent(Chat, kind="run")


class Speaker(Agent):
    @tool
    def look(self) -> str:
        return "seen"

    @handler
    def speak(self, task: str) -> str:
        return self.ask(task, stream=True)
