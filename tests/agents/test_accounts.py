"""The rules of a budget, with time as an argument."""

import itertools
import random

import pytest

from bulkheads.agents import Price
from bulkheads.agents.budget import actor, policy
from bulkheads.agents.budget.policy import HOLD_S, BudgetState, Limits, Receipt, ReserveRequest
from bulkheads.agents.budget.prices import Tokens

DOLLAR_A_TOKEN = Price(input=1e6, output=1e6)


class Books:
    def __init__(self, **limits):
        self.limits, self.accounts = Limits(prices={"m": DOLLAR_A_TOKEN}, **limits), BudgetState()
        self._tickets = itertools.count()

    def reserve(self, now, prompt=1, reply=1, *, ticket=None, trace="t", model="m"):
        self.ticket = ticket or str(next(self._tickets))
        return self.accounts.reserve(
            self.limits, ReserveRequest(self.ticket, trace, model, prompt, reply), now
        )

    def settle(self, now, tokens, *, ticket=None, retry_after_s=0):
        self.accounts.settle(self.limits, Receipt(ticket or self.ticket, tokens, retry_after_s), now)

    def spend(self, now, usd, trace="t"):
        assert goes(self.reserve(now, trace=trace))
        self.settle(now, Tokens(usd))


def goes(grant):
    return not (grant.wait_s or grant.capped or grant.refused)


def test_cached_tokens_have_their_own_prices():
    tokens = Tokens(1_000_000, 2_000_000, 3_000_000, 4_000_000)
    assert Price(input=2, output=10).cost_usd(tokens) == pytest.approx(2 + 20 + 0.6 + 10)
    assert Price(input=2, output=10, cache_read=0, cache_write=1).cost_usd(tokens) == 26


def test_a_request_waits_just_until_an_old_one_leaves_the_minute():
    books = Books(requests_per_minute=2)
    assert goes(books.reserve(100))
    assert goes(books.reserve(130))
    wait_s = books.reserve(140).wait_s
    assert 20 <= wait_s < 22
    assert goes(books.reserve(140 + wait_s))
    assert not goes(books.reserve(141 + wait_s))


@pytest.mark.parametrize("seed", range(5))
def test_no_minute_holds_more_than_its_limits(seed):
    books, chance, now, sent = (
        Books(requests_per_minute=20, tokens_per_minute=1000),
        random.Random(seed),
        0,
        [],
    )
    for _ in range(1000):
        now += chance.expovariate(1)
        if goes(books.reserve(now, size := chance.choice([1, 1, 1, 1, 300]))):
            sent.append((now, size))
            minute = [size for at, size in sent if now - at <= 60]
            assert len(minute) <= 20
            assert sum(minute) <= 1000
    assert len(sent) > 250


def test_a_receipt_replaces_the_estimate_and_cache_reads_are_free():
    books = Books(tokens_per_minute=100)
    books.reserve(0, 90)
    books.settle(1, Tokens(10, 20, cache_read_tokens=500, cache_write_tokens=5))
    assert not goes(books.reserve(2, 66))
    assert goes(books.reserve(2, 65))


def test_a_request_larger_than_the_limit_goes_alone():
    books = Books(tokens_per_minute=100)
    books.reserve(0, 1)
    wait_s = books.reserve(1, 500).wait_s
    assert wait_s > 0
    assert goes(books.reserve(1 + wait_s, 500))


def test_the_longest_retry_after_holds_everyone():
    books = Books()
    books.reserve(0, ticket="a")
    books.reserve(0, ticket="b")
    books.settle(1, Tokens(), ticket="a", retry_after_s=30)
    books.settle(2, Tokens(), ticket="b", retry_after_s=5)
    assert books.reserve(11).wait_s == 20
    assert goes(books.reserve(31))


def test_a_clock_that_is_set_back_stalls_nothing():
    books = Books(requests_per_minute=2, max_spend_usd=10)
    books.reserve(90_000)
    books.settle(90_000, Tokens(), retry_after_s=5)
    books.reserve(90_010, reply=100)
    assert goes(books.reserve(10))


def test_the_cap_stops_requests_until_it_is_extended():
    books = Books(max_spend_usd=10)
    books.spend(0, 9)
    books.spend(1, 9)
    assert books.reserve(10**6).capped == "the node has reached its spend cap of $10"
    books.accounts.extend(books.limits, 9, None)
    assert goes(books.reserve(10**6))


def test_a_request_in_flight_holds_back_what_it_could_cost_but_not_for_ever():
    books = Books(max_spend_usd=10)
    books.reserve(0, reply=20, ticket="a")
    assert books.reserve(1).wait_s > 0
    books.settle(2, Tokens(1, 1), ticket="a")
    assert goes(books.reserve(3, reply=20))
    assert not goes(books.reserve(4))
    assert goes(books.reserve(3 + HOLD_S))


def test_a_dead_agent_holds_nothing_back_but_its_stored_reply_is_still_paid_for():
    books = Books(max_spend_usd=10)
    books.accounts.reserve(books.limits, ReserveRequest("a", "t", "m", 1, 20, holder=(7, 1.0)), 0)
    assert not books.accounts.drop_orphans(books.limits, lambda holder: False, 1)
    assert books.reserve(1).held
    assert books.accounts.drop_orphans(books.limits, lambda holder: holder == (7, 1.0), 0.05)
    assert books.accounts.spent_usd == 1 + 4
    assert goes(books.reserve(1))
    books.settle(2, Tokens(1, 5), ticket="a")
    assert books.accounts.spent_usd == 7


def test_a_holder_is_dead_if_another_process_has_its_pid():
    pid, started = actor.this_holder()
    assert (actor.is_dead((pid, started)), actor.is_dead((pid, started - 60))) == (False, True)


def test_a_receipt_counts_once_and_a_killed_request_pays_for_its_prompt_and_its_likely_reply():
    books = Books()
    books.reserve(0, 5, ticket="a")
    books.reserve(1, 5, ticket="a")
    for _ in range(2):
        books.settle(2, Tokens(6, 1))
    assert (books.accounts.spent_usd, books.accounts.tickets) == (13, {})


def test_each_trace_has_a_cap_and_an_extension_of_its_own():
    books = Books(max_trace_spend_usd=5)
    books.spend(0, 5, "a")
    books.spend(0, 5, "b")
    books.accounts.extend(books.limits, 1, "b")
    assert books.reserve(1, trace="a").capped_trace == "a"
    assert goes(books.reserve(1, trace="b"))


def test_records_are_bounded_and_a_capped_trace_is_the_last_to_be_forgotten(monkeypatch):
    monkeypatch.setattr(policy, "MAX_TRACES", 5)
    monkeypatch.setattr(policy, "MAX_TICKETS", 5)
    books = Books(max_trace_spend_usd=5)
    books.spend(0, 5, "capped")
    for now in range(200):
        assert goes(books.reserve(now, trace=str(now)))
    assert (len(books.accounts.traces), len(books.accounts.tickets)) == (5, 5)
    assert len(books.accounts.window) <= 62
    assert books.reserve(200, trace="capped").capped


def test_a_cap_needs_a_price():
    assert "no price for 'new'" in Books(max_trace_spend_usd=1).reserve(0, model="new").refused
    assert goes(Books(requests_per_minute=1).reserve(0, model="new"))


@pytest.mark.parametrize(
    ("model", "tokens", "usd"),
    [
        ("claude-haiku-5-5", Tokens(100_000), 0.01),
        ("claude-haiku-5-5", Tokens(200_000), 0.1),
        ("claude-sonnet-5-5", Tokens(cache_read_tokens=100_000), 0.01),
        ("m", Tokens(3), 3),
    ],
)
def test_a_model_has_its_listed_price_with_tiers_and_cache_rates_unless_it_was_given_one(model, tokens, usd):
    books = Books(max_spend_usd=10)
    assert goes(books.reserve(0, model=model))
    books.settle(1, tokens)
    assert books.accounts.spent_usd == pytest.approx(usd)
