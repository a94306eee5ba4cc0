"""The agents. Each starts every task with a fresh context, and their file tools reach only the copy."""

import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from bulkheads import handler
from bulkheads.agents import Agent, Evidence, ToolError, Verdict, Work, run_program, tool

HERE = Path(__file__).resolve().parent
COPY = Path("work").resolve()

PYTHON = ["env", "-i", sys.executable, "-B"]  # the model's code gets no variables, since they hold the key
TESTS = [*PYTHON, "-m", "unittest"]
JOURNEY = [*PYTHON, str(HERE / "journey.py")]


class Spec(BaseModel):
    goal: str
    criteria: list[str] = Field(min_length=1)


class Done(BaseModel):
    summary: str
    evidence: Evidence | None = None


def inside(path: str) -> Path:
    found = (COPY / path).resolve()
    if not found.is_relative_to(COPY):
        raise ToolError(f"{path!r} is outside the repository.")
    return found


class Reader(Agent):
    @tool
    def list_files(self) -> list[str]:
        """The files of the repository."""
        return sorted(str(path.relative_to(COPY)) for path in COPY.rglob("*") if path.is_file())

    @tool
    def read_file(self, path: str) -> str:
        """The text of a file."""
        return inside(path).read_text("utf-8")


class Editor(Reader):
    @tool
    def write_file(self, path: str, text: str) -> str:
        """Create a file, or replace it whole."""
        inside(path).parent.mkdir(parents=True, exist_ok=True)
        inside(path).write_text(text, "utf-8")
        return "Written."

    @tool
    def edit_file(self, path: str, old: str, new: str) -> str:
        """Replace a passage that the file has exactly once."""
        if (count := (text := self.read_file(path)).count(old)) != 1:
            raise ToolError(f"The file has that passage {count} times.")
        return self.write_file(path, text.replace(old, new))


class Coder(Editor):
    @tool
    def check(self, what: Literal["tests", "journey"]) -> str:
        """Run the unit tests, or the user journey, which tries the README's examples."""
        command = TESTS if what == "tests" else JOURNEY
        output = run_program(command, cwd=COPY, timeout_s=60, max_output_bytes=8_000)
        return f"Exit code {output.exit_code}.\n{output.stdout}{output.stderr}"


class SpecWriter(Reader):
    system = "You write the spec of a change to this repository, with criteria that a test can check."

    @handler
    def write(self, work: Work[str]) -> Spec:
        return self.ask(work, output=Spec)


class SpecReviewer(Reader):
    system = "You attack a spec. Block it if two careful builders could read it and build different things."

    @handler
    def review(self, spec: Spec) -> Verdict:
        return self.ask(spec, output=Verdict)


class Builder(Coder):
    system = (
        "You build a change with its unittest tests, and answer any findings. Another agent writes the "
        "README. As evidence give the files you wrote, how many tests passed, and the journey's exit code."
    )

    @handler
    def build(self, work: Work[Spec | str]) -> Done:
        return self.ask(work, output=Done)


class Breaker(Coder):
    system = "You try to break a change with new tests, in test_edges.py. Block it if one of them fails."

    @handler
    def attack(self, work: Work[Done]) -> Verdict:
        return self.ask(work, output=Verdict)


class DocsWriter(Editor):
    system = (
        "You document a spec in README.md, with a `$ slugs ...` example and its one line of output. "
        "Change no other file. As evidence give the files you wrote."
    )

    @handler
    def document(self, work: Work[Spec]) -> Done:
        return self.ask(work, output=Done)
