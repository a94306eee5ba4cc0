"""How work moves through a workflow, and how a run that cannot finish says so."""

import pytest
from support.actors.workflows import (
    Critic,
    Doubler,
    Draft,
    Echo,
    Measurer,
    Shouter,
    Writer,
    caption,
    failure,
    flow,
    size_of,
)

from bulkheads import Actor, CallFailed, Child, Reject, handler
from bulkheads.agents import END, Agent, Branch, Parallel, Program, Review, Stage, Verdict, Work, mermaid
from bulkheads.agents.testing import ModelServer, say
from bulkheads.testing import Stub

pytestmark = pytest.mark.sdk

WRITE, SHOUT, MEASURE = Stage("write", Writer), Stage("shout", Shouter), Stage("measure", Measurer)
BOTH = Parallel("both", {"loud": [SHOUT], "length": [MEASURE]}, reducer=caption)
BLOCK, PASS = {"approved": False, "findings": ["again"]}, {"approved": True}


class Scripted(Actor):
    """The class of a stub, whose types say nothing."""

    @handler
    def run(self, value): ...


class Seer(Actor):
    @handler
    def look(self, work: Work[int]) -> dict:
        return work.seen


class Batcher(Actor):
    @handler(batch_size=10)
    def halve(self, numbers: list[int]) -> list[float | Reject]:
        return [number / 2 for number in numbers]


class Speller(Actor):
    @handler
    def spell(self, text: str):
        yield from text


@pytest.fixture
def start(harness):
    """`stubs` are listed children, and what each answers."""

    def start(*stages, stubs={}, **settings):  # noqa: B006
        made = {name: Stub(name, Scripted, run=answer) for name, answer in stubs.items()}
        h = harness(flow(*stages, **settings), stubs=list(made.values()))
        return h, h.ref("flow"), *made.values()

    return start


def test_a_chain_passes_each_result_on_and_leaves_no_helper(start):
    h, run = start(WRITE, MEASURE, Stage("double", Doubler), Stage("halve", Batcher))
    assert run.call("run", "abc") == 3.0
    h.drain()
    assert (list(h.status()), h.dead_letters()) == (["root", "flow"], [])


def test_a_generator_gives_a_list(start):
    _, run = start(Stage("spell", Speller))
    assert run.call("run", "ab") == ["a", "b"]


@pytest.mark.parametrize("on", ["size", size_of, lambda draft: draft["size"]])
def test_a_branch_takes_one_way(start, on):
    branch = Branch("which", on, {"small": "shout", "large": "measure"})
    _, run = start(WRITE, branch, Stage("shout", Shouter, next=END), MEASURE)
    assert (run.call("run", "abc"), run.call("run", "abcdefg")) == ("ABC", 7)


@pytest.mark.parametrize(
    ("on", "case", "value"),
    [("a.b", "true", {"a": {"b": True}}), ("", 3, 3), (len, 2, [0, 0]), (str, "4", 4)],
)
def test_a_branch_reads_paths_whole_values_and_built_ins(start, on, case, value):
    _, run, _ = start(
        Branch("which", on, {case: END}, default="other"), Stage("other", "other"), stubs={"other": "other"}
    )
    assert (run.call("run", value), run.call("run", [1])) == (value, "other")


def test_tracks_are_joined_by_name_or_by_a_reducer(start):
    plain = Parallel("plain", {"a": [Stage("one", Echo)], "b": [Stage("two", Echo)]})
    _, run = start(WRITE, BOTH, plain)
    assert run.call("run", "abc") == {"a": "ABC:3", "b": "ABC:3"}


def test_a_reducer_may_be_a_model(start):
    _, run = start(WRITE, Parallel("both", {"text": [SHOUT]}, reducer=Draft), MEASURE)
    assert run.call("run", "abc") == 3


def test_a_review_sends_work_back_with_its_findings(start):
    h, run = start(WRITE, Review("review", Critic, back_to="write"), SHOUT)
    reply = run.submit("run", "go")
    assert reply.result() == "GO!!"
    loops = [record.details for record in h.trace(reply.message_id)[0].activities if record.kind == "loop"]
    assert loops == [{"to": "write", "number": number, "of": 3, "why": "!"} for number in (1, 2)]


class Author(Agent):
    @handler
    def write(self, work: Work[str]) -> Draft:
        return self.ask(f"{work.input} {work.findings}", output=Draft)


class Judge(Agent):
    @handler
    def review(self, draft: Draft) -> Verdict:
        return self.ask(draft.text, output=Verdict)


def test_an_agent_starts_each_stage_with_a_fresh_context(start):
    script = [say({"text": "first"}), say(BLOCK), say({"text": "second"}), say(PASS)]
    with ModelServer(script) as server, server.sealed():
        _, run = start(Stage("write", Author), Review("review", Judge, back_to="write"))
        assert run.call("run", "topic")["text"] == "second"
    assert [len(request.messages) for request in server.requests] == [1] * 4
    rewrite = str(server.requests[2].messages)
    assert "again" in rewrite and "first" not in rewrite


def test_a_branch_may_loop_within_its_bound(start):
    again = Branch("again", lambda number: number < 8, {True: "double", False: END}, max_loops=2)
    _, run = start(Stage("double", Doubler), again)
    assert run.call("run", 1) == 8
    assert "stage 'again' failed (loop_limit)" in failure(run.submit("run", -1))


def test_work_sent_back_into_a_track_runs_only_the_rest_of_that_track(start):
    tracks = {"code": [Stage("plan", "plan"), Stage("build", "build")], "docs": [Stage("docs", "docs")]}
    answers = {"plan": "p", "build": iter(["b1", "b2"]), "docs": "d", "judge": iter([BLOCK, PASS])}
    review = Review("judge", "judge", back_to="build")
    _, run, plan, build, docs, _ = start(Parallel("work", tracks), review, stubs=answers)
    assert run.call("run", "x") == {"code": "b2", "docs": "d"}
    assert (plan.payloads(), docs.payloads()) == (["x"], ["x"])
    assert build.payloads() == ["p", {"input": "p", "findings": ["again"], "previous": "b1", "seen": {}}]


def test_a_stage_sees_the_results_that_it_names(start):
    look = Stage("look", Seer, sees=["write"], allow_empty=True)
    _, run = start(WRITE, MEASURE, look, subsets={"blind": ["look"]})
    assert run.call("run", "abc") == {"write": {"text": "abc", "size": "small"}}
    assert run.call("blind", 1) == {"write": None}


def test_subsets_run_a_part_of_the_team(start):
    subsets = {"quick": ["shout", "write"], "judge": ["review"]}
    _, run = start(WRITE, Review("review", Critic, back_to="write"), BOTH, subsets=subsets)
    assert (run.call("run", "a"), run.call("quick", "a")) == ("A!!:3", "A:0")
    assert failure(run.submit("judge", {"text": "a"})) == "stage 'review' failed (blocked): !"
    with pytest.raises(CallFailed, match=r"no subset 'quikc'. Did you mean 'quick'"):
        run.call("quikc", "a")


def test_a_workflow_is_a_stage_and_its_failure_names_both_stages(start):
    inner = flow(
        WRITE, Review("review", Critic), MEASURE, name="inner", subsets={"fast": ["write", "measure"]}
    )
    assert start(Stage("fast", inner, kind="fast"))[1].call("run", "abc") == 3
    _, run = start(Stage("whole", inner), Stage("double", Doubler))
    assert run.call("run", "abc!!") == 10
    text = failure(run.submit("run", "abc"))
    assert text == "stage 'whole' failed (workflow_failed): stage 'review' failed (blocked): !"


TOML = """
name = "app"
[[children]]
name = "critic"
actor = "support.actors.workflows:Critic"

[[children]]
name = "flow"
actor = "bulkheads.agents:Workflow"
args.subsets = { quick = ["write", "shout"] }
args.stages = [
    { name = "write", actor = "support.actors.workflows:Writer", max_attempts = 1 },
    { name = "review", type = "review", to = "critic", back_to = "write" },
    { name = "size", type = "branch", on = "size", cases = { large = "end" }, default = "both" },
    { name = "both", type = "parallel", reducer = "support.actors.workflows:caption", tracks = { loud = [
        { name = "shout", actor = "support.actors.workflows:Shouter" },
    ], length = [
        { name = "measure", actor = "support.actors.workflows:Measurer" },
    ] } },
]
"""


def test_a_workflow_in_toml_alone(harness, tmp_path):
    (tmp_path / "tree.toml").write_text(TOML)
    run = harness(tmp_path / "tree.toml").ref("flow")
    assert [run.call("run", "a"), run.call("quick", "a")] == ["A!!:3", "A:0"]
    assert run.call("run", "abcd") == {"text": "abcd!!", "size": "large"}


def test_mermaid_shows_every_way():
    branch = Branch("size", "size", {"small": "both", 'a"<b>': END, "": END})
    assert mermaid(flow(WRITE, Review("review", Critic, back_to="write"), branch, BOTH)).split("\n    ") == [
        "flowchart TD",
        "start((start)) --> s1",
        's1["write"]',
        "s1 --> s2",
        's2(["review"])',
        "s2 --> s3",
        's2 -.->|"up to 3"| s1',
        's3{"size"}',
        's3 -->|"small"| s4',
        's3 -->|"a#34;#60;b#62;"| done',
        's3 -->|"#39;#39;"| done',
        's4[["both"]]',
        's4 -->|"loud"| s5',
        's5["shout"]',
        "s5 --> s4_join",
        's4 -->|"length"| s6',
        's6["measure"]',
        "s6 --> s4_join",
        's4_join[["join"]]',
        "s4_join --> done",
        "done((done))",
    ]


# Runs that cannot finish


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (ValueError("boom"), "(crashed): boom"),
        (Reject("no"), "(rejected): no"),
        *((empty, f"(empty_result): it gave {empty!r}") for empty in (None, " \n", [], {})),
    ],
)
def test_a_stage_that_fails_or_gives_nothing_ends_the_run(start, answer, why):
    _, run, _, after = start(Stage("a", "a"), Stage("b", "b"), stubs={"a": answer, "b": 1})
    assert failure(run.submit("run", 1)) == f"stage 'a' failed {why}"
    assert after.payloads() == []


def test_zero_and_false_are_results_and_emptiness_can_be_allowed(start):
    stages = [Stage("a", "a"), Stage("b", "b"), Stage("c", "c", allow_empty=True)]
    _, run, *_ = start(*stages, stubs={"a": 0, "b": False, "c": []})
    assert run.call("run", 1) == []


def unsendable(a):
    return object()


@pytest.mark.parametrize(
    ("stage", "why"),
    [
        (Branch("x", "size", {"large": END}), "(no_branch): it has no case for None, and no default"),
        (Branch("x", lambda value: 1 / 0, {1: END}), "(crashed): ZeroDivisionError"),
        (Branch("x", size_of, {1: END}), "(crashed): ValidationError"),
        (Parallel("x", {"a": [Stage("a", Echo)]}, reducer=lambda a: a["b"]), "(crashed): TypeError"),
        (Parallel("x", {"a": [Stage("a", Echo)]}, reducer=lambda a: ""), "(empty_result): its reducer"),
        (Parallel("x", {"a": [Stage("a", Echo)]}, reducer=unsendable), "(invalid_message)"),
        (Stage("x", Shouter), "(invalid_payload)"),
        (Review("x", Echo), "(invalid_reply): it gave no Verdict"),
        (Stage("x", "flow"), "(deadlock)"),
        (Stage("x", Child("x", Program, args={"command": ["no-such-program"]})), "(start_failed)"),
    ],
)
def test_each_failure_names_its_stage_and_crashes_no_workflow(start, stage, why):
    h, run = start(stage)
    assert failure(run.submit("run", 1)).startswith(f"stage 'x' failed {why}")
    assert h.status()["flow"].restarts == 0


def test_a_block_needs_a_finding():
    with pytest.raises(ValueError, match="needs at least one finding"):
        Verdict(approved=False, findings=[" "])


def test_a_stopped_stage_ends_the_run(start):
    h, run, _ = start(Stage("a", "a"), stubs={"a": 1})
    h.terminate_child("a")
    assert failure(run.submit("run", 1)).startswith("stage 'a' failed (actor_stopped)")


def test_a_paused_stage_ends_the_run_at_its_timeout_and_keeps_no_task(start):
    h, run, stage = start(Stage("a", "a", timeout_s=0.1), stubs={"a": 1})
    h.pause("a")
    assert failure(run.submit("run", 1)).startswith("stage 'a' failed (timeout)")
    h.resume("a")
    h.drain()
    assert stage.payloads() == []


# Retrying a run


def retried(h, reply):
    h.retry_dead_letter(reply.message_id)
    return h.result(reply.message_id)


def test_a_retry_resumes_at_the_stage_that_failed(start):
    answers = {"a": "A", "b": iter([Reject("no"), "", "B"])}
    h, run, a, b = start(Stage("a", "a"), Stage("b", "b"), stubs=answers)
    reply = run.submit("run", 1)
    assert "(rejected)" in failure(reply)
    with pytest.raises(CallFailed, match="empty_result"):
        retried(h, reply)
    assert (retried(h, reply), a.payloads(), b.payloads()) == ("B", [1], ["A"] * 3)


def test_a_retry_gives_a_loop_its_budget_again(start):
    h, run = start(WRITE, Review("review", Critic, back_to="write", max_loops=1), SHOUT)
    reply = run.submit("run", "go")
    text = failure(reply)
    assert text.startswith("stage 'review' failed (loop_limit)") and text.endswith("Last: !")
    assert retried(h, reply) == "GO!!"


def test_a_retry_has_a_reviewer_that_blocked_look_again(start):
    h, run, a, _ = start(Stage("a", "a"), Review("r", "r"), stubs={"a": "A", "r": iter([BLOCK, PASS])})
    reply = run.submit("run", 1)
    assert "(blocked): again" in failure(reply)
    assert (retried(h, reply), a.payloads()) == ("A", [1])


class Sleeper(Actor):
    @handler
    def run(self, value: int) -> int:
        self.ctx.sleep(0.3)
        return value


def test_a_retry_runs_again_the_track_that_was_cut_short(start):
    tracks = {"slow": [Stage("slow", Sleeper)], "bad": [Stage("bad", "bad")]}
    h, run, _ = start(Parallel("both", tracks), stubs={"bad": iter([Reject("no"), 2])})
    reply = run.submit("run", 1)
    assert "stage 'bad'" in failure(reply)
    h.drain()
    assert set(h.status()) == {"root", "flow", "bad"}
    assert retried(h, reply) == {"slow": 1, "bad": 2}


def test_a_retry_repeats_no_finished_stage_of_a_nested_workflow(start):
    inner = flow(Stage("a", "a"), Stage("b", "b"), name="inner")
    h, run, a, _ = start(Stage("inner", inner), stubs={"a": "A", "b": iter([Reject("no"), "B"])})
    reply = run.submit("run", 1)
    assert "stage 'b' failed" in failure(reply)
    assert (retried(h, reply), a.payloads()) == ("B", [1])


@pytest.mark.parametrize("point", ["before_step", "after_step"])
@pytest.mark.parametrize("step", ["a:1:0", "r:1:0", "r:1:back", "a:2:0", "b:1:0", "both:1"])
def test_a_crash_at_any_step_repeats_no_stage(start, point, step):
    both = Parallel("both", {"loud": [Stage("b", "b")], "length": [Stage("c", "c")]}, reducer=caption)
    answers = {"a": iter(["A1", "A2"]), "r": iter([BLOCK, PASS]), "b": iter(["B"]), "c": iter([7])}
    h, run, *stubs = start(Stage("a", "a"), Review("r", "r", back_to="a", max_loops=1), both, stubs=answers)
    h.crash("flow", **{point: f"stage:{step}"})
    assert run.call("run", 1) == "B:7"
    assert [len(stub.payloads()) for stub in stubs] == [2, 2, 1, 1]


def test_a_failed_run_takes_back_what_its_other_tracks_had_sent(start):
    both = Parallel("both", {"slow": [Stage("slow", "slow")], "bad": [Stage("bad", "bad")]})
    h, ref, slow, _ = start(both, stubs={"slow": 1, "bad": ""})
    h.pause("slow")
    assert "stage 'bad' failed (empty_result)" in failure(ref.submit("run", 1))
    h.resume("slow")
    h.drain()
    assert slow.payloads() == []


def test_a_record_with_nothing_in_it_is_empty(start):
    _, ref = start(Stage("echo", Echo))
    assert "(empty_result)" in failure(ref.submit("run", {"text": " ", "files": [], "more": {"a": None}}))
    assert ref.call("run", {"text": "", "count": 0}) == {"text": "", "count": 0}
