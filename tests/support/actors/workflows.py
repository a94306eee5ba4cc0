"""Stages for the tests of workflows and approvals."""

import itertools
import os
from pathlib import Path
from typing import Any, Literal

import pytest
from pydantic import BaseModel

from bulkheads import Actor, CallFailed, Child, handler
from bulkheads.agents import Evidence, Gate, Parallel, Review, SignOff, Stage, Verdict, Work, Workflow
from support import note, wait_for_file

_numbers = itertools.count()


def flow(*stages, name="flow", **settings):
    """For a harness, which finds the class by its name in this process."""
    cls = type(f"Flow{next(_numbers)}", (Workflow,), {"stages": stages, "__module__": __name__} | settings)
    globals()[cls.__name__] = cls
    return Child(name, cls)


def failure(outcome):
    """Why the run failed, given its reply."""
    with pytest.raises(CallFailed) as caught:
        outcome.result(60)
    assert caught.value.reason == "workflow_failed", caught.value
    return caught.value.remote_text


class Draft(BaseModel):
    text: str
    size: Literal["small", "large"] = "small"


class Built(BaseModel):
    evidence: Evidence | None = None


class Writer(Actor):
    @handler
    def write(self, work: Work[str]) -> Draft:
        text = (work.previous["text"] if work.previous else work.input) + "".join(work.findings)
        return Draft(text=text, size="large" if len(text) > 5 else "small")


class Critic(Actor):
    @handler
    def review(self, draft: Draft) -> Verdict:
        return Verdict(approved=draft.text.endswith("!!"), findings=["!"])


class Shouter(Actor):
    @handler
    def shout(self, draft: Draft) -> str:
        return draft.text.upper()


class Measurer(Actor):
    @handler
    def measure(self, draft: Draft) -> int:
        return len(draft.text)


class Doubler(Actor):
    @handler
    def double(self, number: int) -> int:
        return 2 * number


class Echo(Actor):
    @handler
    def run(self, value: Any) -> Any:
        return value


class Where(Actor):
    @handler
    def build(self, name: str) -> Built:
        Path(name).write_text(os.getcwd())
        return Built(evidence=Evidence(files=[name]))


def caption(loud: str, length: int = 0) -> str:
    return f"{loud}:{length}"


def size_of(draft: Draft) -> str:
    return draft.size


class Held(Actor):
    """Notes that it began, and waits for the test to let it go. The job is a folder."""

    def __init__(self, label: str) -> None:
        self.label = label

    @handler
    def run(self, job: dict) -> dict:
        note(Path(job["folder"], self.label), os.getpid())
        wait_for_file(Path(job["folder"], f"{self.label}.go"))
        return job | {"done": [*job.get("done", []), self.label]}


class HeldCritic(Held):
    @handler
    def run(self, job: dict) -> Verdict:
        super().run(job)
        return Verdict(approved=True)


def held(label, kind=Stage, actor=Held):
    return kind(label, Child(label, actor, args={"label": label}))


def merge(left: dict, right: dict) -> dict:
    return left | {"done": [*left["done"], right["done"][-1]]}


class Relay(Workflow):
    stages = (
        held("first"),
        held("review", Review, HeldCritic),
        Parallel("both", {"left": [held("left")], "right": [held("right")]}, reducer=merge),
        Stage("last", "last"),
    )


class Release(Workflow):
    stages = (
        Stage("write", Writer),
        SignOff("ship", "Ship it?", back_to="write"),
        Stage("shout", Shouter),
    )


class Checked(Workflow):
    stages = (Stage("build", Child("build", Where, cwd="repo")), Gate("files", files=["out"], cwd="repo"))


class Asker(Actor):
    @handler
    def ask(self, question: dict) -> dict:
        return vars(self.ctx.approval(**question))

    @handler
    def echo(self, value: Any) -> Any:
        return value
