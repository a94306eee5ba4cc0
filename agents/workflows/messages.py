"""What the stages of a workflow say to each other."""

from __future__ import annotations

from typing import Any, Generic, Self, TypeVar

from pydantic import BaseModel, Field, model_validator

T = TypeVar("T")


class Work(BaseModel, Generic[T]):
    """A stage that takes `Work[T]` in place of `T` can be sent back to, and can see earlier results."""

    input: T
    findings: list[str] = []
    """Why it was sent back, if it was."""
    previous: Any = None
    """What it gave last time, if it was sent back."""
    seen: dict[str, Any] = {}
    """The results of the stages that it `sees`."""


class Verdict(BaseModel):
    """Whether the work may go on. A block says what must change."""

    approved: bool
    findings: list[str] = Field([], description="What must change. Required unless approved.")

    @model_validator(mode="after")
    def _has_reasons(self) -> Self:
        if not (self.approved or any(finding.strip() for finding in self.findings)):
            raise ValueError("a verdict that blocks needs at least one finding")
        return self


class Evidence(BaseModel):
    """What shows that the work is done. Each claim is checked."""

    exit_code: int | None = Field(None, description="The exit code of the command, when it last ran.")
    files: list[str] = Field([], description="The files written, as relative paths.")
    tests_passed: int | None = Field(None, description="How many tests passed, when they last ran.")


class StageReport(BaseModel):
    runs: int = 0
    loops: int = 0
    """How often it sent the work back."""
    durations_s: list[float] = []
    failure: str | None = None
    """The reason, if the run ended here."""


class RunReport(BaseModel):
    """One run of a workflow, for its observer."""

    workflow: str
    message_id: str
    stages: dict[str, StageReport]
    settings: dict[str, float]
    """Each setting that can be tuned, as this run had it, under "stage.setting"."""
