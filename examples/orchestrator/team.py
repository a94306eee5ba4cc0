"""An orchestrator over feature supervisors, each over a writer, a test-runner and a reviewer."""

import subprocess
import sys
import tempfile
from pathlib import Path

from pydantic import BaseModel, Field

from bulkheads import Reject, handler
from bulkheads.agents import Agent, Task

TEST_TIMEOUT_S = 60


class Feature(BaseModel):
    module: str = Field(pattern=r"^[a-z][a-z0-9_]{0,39}$")  # it becomes a file's name
    spec: str


class Plan(BaseModel):
    features: list[Feature] = Field(min_length=1, max_length=5)


class Brief(BaseModel):
    feature: Feature
    last_failure: str | None


class Code(BaseModel):
    source: str
    tests: str


class Draft(BaseModel):
    feature: Feature
    code: Code

    def save(self, folder: Path) -> None:
        (folder / f"{self.feature.module}.py").write_text(self.code.source, "utf-8")
        (folder / f"test_{self.feature.module}.py").write_text(self.code.tests, "utf-8")


class Review(BaseModel):
    approved: bool
    comment: str


class Orchestrator(Agent):
    system = "You split a goal into independent features. Each is one small Python module with a new name."

    @handler
    def build(self, goal: str) -> list[Draft]:
        plan = self.ask(goal, output=Plan, check=has_distinct_modules)
        # Features are independent, so one that fails is done again alone.
        tasks = [Task(FeatureSupervisor, feature) for feature in plan.features]
        return self.delegate(tasks, strategy="one_for_one", max_restarts=1)


class FeatureSupervisor(Agent):
    @handler
    def deliver(self, feature: Feature) -> Draft:
        # Failed tests or a refused review mean that the draft is wrong, so all three are done again.
        draft, _, _ = self.delegate(
            [
                Task(Writer, lambda earlier: Brief(feature=feature, last_failure=earlier.failure)),
                Task(TestRunner, lambda earlier: earlier.results[0]),
                Task(Reviewer, lambda earlier: earlier.results[0]),
            ],
            strategy="one_for_all",
        )
        return draft


class Writer(Agent):
    system = "You write a Python module and its unittest tests, with the standard library alone."

    @handler
    def write(self, brief: Brief) -> Draft:
        return Draft(feature=brief.feature, code=self.ask(brief, output=Code))


class TestRunner(Agent):
    system = "You read the log of failed tests, and tell their author in one sentence what to mend."

    @handler
    def test(self, draft: Draft) -> None:
        # The exit code decides. The model only keeps a long log out of the others' contexts.
        passed, log = self.ctx.step("run", lambda: run_tests(draft))
        if not passed:
            raise Reject(self.ask(log, max_result_tokens=70), reason="tests_failed")


class Reviewer(Agent):
    system = "You review a module. Approve it if it meets its spec and its tests show that. Be brief."

    @handler
    def review(self, draft: Draft) -> None:
        review = self.ask(draft, output=Review)
        if not review.approved:
            raise Reject(review.comment, reason="changes_requested")


def has_distinct_modules(plan: Plan) -> bool | str:
    names = {feature.module for feature in plan.features}
    return len(names) == len(plan.features) or "two features have the same module"


def run_tests(draft: Draft) -> tuple[bool, str]:
    """Whether they passed, and the end of their log. They get no environment, since it holds the key."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        draft.save(Path(folder))
        command = [sys.executable, "-m", "unittest", f"test_{draft.feature.module}"]
        try:
            done = subprocess.run(command, cwd=folder, env={}, stdout=log, stderr=log, timeout=TEST_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            return False, f"The tests did not end in {TEST_TIMEOUT_S} s."
        log.seek(max(0, log.tell() - 4000))
        end = log.read().decode(errors="replace")
        return done.returncode == 0 and "\nRan 0 tests" not in end, f"Exit code {done.returncode}.\n{end}"
