"""The workflow, its subsets and its observer."""

from team import (
    COPY,
    HERE,
    JOURNEY,
    PYTHON,
    TESTS,
    Breaker,
    Builder,
    DocsWriter,
    Done,
    SpecReviewer,
    SpecWriter,
)

from bulkheads import Child, Supervisor
from bulkheads.agents import Gate, Observer, Parallel, Program, Review, SignOff, Stage, Workflow

RELEASE = COPY.with_name("slugs.pyz")
PACK = [*PYTHON, "-m", "zipapp", str(COPY), "--main", "slugs:main", "--output", str(RELEASE)]
DIFF = ["diff", "-ruN", "-x", "__pycache__", str(HERE / "repo"), str(COPY)]


def join(code: Done, docs: Done | None = None) -> Done:
    return Done(summary=f"{code.summary} {docs.summary}" if docs else code.summary, evidence=code.evidence)


CODE = (
    Stage("build", Builder),
    Gate("tests", tests=TESTS, min_tests=2, files=[], cwd=COPY, back_to="build"),
    Review("attack", Breaker, sees=["spec"], back_to="build"),
)
DOCS = (
    Stage("document", DocsWriter),
    Gate("readme", files=["README.md"], cwd=COPY, back_to="document"),
)
STAGES = (
    Stage("spec", SpecWriter),
    Review("spec_review", SpecReviewer, back_to="spec"),
    Parallel("work", {"code": CODE, "docs": DOCS}, reducer=join),
    Gate("journey", command=JOURNEY, cwd=COPY, back_to="build"),
    Stage("retest", Child("unittest", Program, args={"command": TESTS}, cwd=COPY, max_attempts=1)),
    Stage("diff", Child("diff", Program, args={"command": DIFF, "ok_codes": [0, 1]})),
    SignOff("sign_off", "Release this?"),
    Stage("release", Child("zipapp", Program, args={"command": PACK})),
)
SUBSETS = {
    "full": [stage.name for stage in STAGES],
    "bug_fix": ["build", "tests", "journey"],
    "deploy": ["retest", "diff", "sign_off", "release"],
}
BOUNDS = {"spec_review.max_loops": [1, 5], "tests.max_loops": [2, 6], "build.max_turns": [20, 60]}


class BuildLoop(Workflow):
    stages = STAGES
    subsets = SUBSETS
    observer = "observer"


TREE = Supervisor(
    "team", [Child("observer", Observer, args={"bounds": BOUNDS, "min_runs": 3}), Child("loop", BuildLoop)]
)
