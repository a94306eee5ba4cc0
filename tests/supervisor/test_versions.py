"""Old mail, dead letters, replays and state meet new code."""

import pytest
from pydantic import BaseModel

from bulkheads import Actor, CallFailed, Child, Reject, Router, StartFailed, handler, upgrades


class OldJob(BaseModel):
    name: str


class OldBook(BaseModel):
    last: str = ""


class Old(Actor):
    state: OldBook

    @handler
    def work(self, job: OldJob):
        if job.name == "hard one":
            raise Reject("too hard")
        self.state.last = job.name


@upgrades(lambda v1: {"words": v1["name"].split()}, lambda v2: v2 | {"count": len(v2["words"])})
class NewJob(BaseModel):
    words: list[str]
    count: int


@upgrades(lambda v1: {"done": [v1["last"].split()]})
class NewBook(BaseModel):
    done: list[list[str]] = []


class New(Actor):
    state: NewBook

    @handler
    def work(self, job: NewJob) -> list[list[str]]:
        assert job.count == len(job.words)
        self.state.done.append(job.words)
        return self.state.done


def test_what_old_code_stored_is_upgraded_for_new_code(run):
    node = run(Child("a", Old))
    handled = node.ref("a").send("work", OldJob(name="first one"))
    dead = node.ref("a").send("work", {"name": "hard one"})
    node.drain(30)
    node.terminate_child("a")
    node.ref("a").send("work", {"name": "queued one"})
    node.stop()

    node = run(Child("a", New))
    node.retry_dead_letter(dead)
    node.replay(handled)
    node.ref("a").send("work", {"name": "stated one"}, version=1)
    done = node.ref("a").call("work", {"words": ["current"], "count": 1})
    assert [words[0] for words in done] == ["first", "queued", "hard", "first", "stated", "current"]
    assert node.dead_letters() == []


def test_a_newer_payload_is_a_dead_letter_that_says_so(run):
    node = run(Child("a", Old))
    with pytest.raises(CallFailed, match=r"unknown_version.*version 3.*up to 1"):
        node.ref("a").call("work", NewJob(words=[], count=0))
    assert node.dead_letters()[0].version == 3


def test_an_upgrade_that_raises_is_a_dead_letter_and_no_crash(run):
    node = run(Child("a", New))
    with pytest.raises(CallFailed, match=r"invalid_payload.*from version 1 raised KeyError"):
        node.ref("a").call("work", {}, version=1)
    assert node.status()["a"].restarts == 0


def test_a_newer_state_fails_the_start_and_is_kept(run):
    node = run(Child("a", New))
    node.ref("a").call("work", NewJob(words=["kept"], count=1))
    node.stop()
    with pytest.raises(StartFailed, match="schema version 2"):
        run(Child("a", Old))
    assert run(Child("a", New)).ref("a").call("work", NewJob(words=[], count=0)) == [["kept"], []]


def test_plain_data_keeps_its_version_through_a_router_and_a_topic(run):
    router = Child("router", Router, args={"rules": [{"to": "a"}]})
    node = run(router, Child("a", Old, subscribe="jobs"))
    routed = node.ref("router").send("work", {"name": "routed"})
    node.drain(30)
    published = node.publish("jobs", "work", {"name": "published"})
    node.pause("router")
    node.ref("router").send("work", {"name": "queued"})
    node.drain(30)
    node.stop()

    node = run(router, Child("a", New, subscribe="jobs"))
    node.replay(published)
    node.resume("router")
    node.replay(routed)
    done = node.ref("router").call("work", {"words": ["current"], "count": 1})
    assert done == [["published"], ["published"], ["queued"], ["routed"], ["current"]]
