"""A supervisor's jobs when a child ends by itself."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .child import ChildNode, Intent, Steps
from .commands import TreeEvent
from .policy import Chain, backoff_s
from .worker import WorkerNode

if TYPE_CHECKING:
    from .supervisor import SupervisorNode


def finish(supervisor: SupervisorNode, child: ChildNode, epoch: int) -> Steps[None]:
    """The child has ended, and is not to be restarted."""
    if child.epoch != epoch or not child.listed:
        return
    yield from child.stop()
    if child.temporary:
        supervisor.unlist(child)
    if child.spec.significant and (
        supervisor.spec.auto_shutdown == "any_significant"
        or not any(c.spec.significant and c.intent is not Intent.DOWN for c in supervisor.children.values())
    ):
        text = f"{supervisor.name} shut down because its significant child {child.name} ended"
        supervisor.shared.emit(TreeEvent("shut_down", supervisor.name, text))
        supervisor.end(text, clean=True)


def restart(
    supervisor: SupervisorNode, child: ChildNode, epoch: int, cause: str, counted: bool
) -> Steps[None]:
    """The first attempt, which is immediate unless the child keeps ending soon after it starts."""
    if child.epoch != epoch:
        return
    chain = Chain(counted=int(counted))
    if counted and not _spend(supervisor, chain, f"{child.name}: {cause}"):
        return
    if child.retry is not None:  # its pool is backing off, and this replica joins the next attempt
        return
    child.streak, delay_s = (
        child.streak.extended(supervisor.spec, supervisor.shared.now) if counted else (child.streak, 0)
    )
    if delay_s:
        child.plan_retry(delay_s)
    else:
        yield from _attempt(supervisor, child, chain, cause)


def retry(supervisor: SupervisorNode, child: ChildNode, ticket: int) -> Steps[None]:
    """A later attempt, on behalf of the child that failed to start."""
    if child.retry == ticket:
        child.cancel_retry()
        cause = f"it failed to start: {child.last_error}" if child.chain.failures else child.last_error
        yield from _attempt(supervisor, child, child.chain, cause or "it ended normally")


def retry_after_boot(supervisor: SupervisorNode, child: ChildNode, failure: str) -> bool:
    """It ran under the supervisor process that died, so this is a restart. True if later children wait."""
    later = _group(supervisor, child) if supervisor.spec.strategy != "one_for_one" else []
    for member in [child, *(member for member in later if member.path > child.path)]:
        if member.intent is not Intent.DOWN:
            member.expect_start()
    back_off(supervisor, child, Chain(), failure)
    return bool(later)


def resume(supervisor: SupervisorNode, cancelled: ChildNode) -> Steps[None]:
    """Start the members of a group that were waiting behind a retry which will now never come."""
    if cancelled.retry is not None:  # another has taken its place
        return
    waiting = [
        child
        for child in supervisor.children.values()
        if child.path > cancelled.path and child.intent is Intent.AFRESH and child.down
    ]
    yield from _start_members(supervisor, waiting, Chain())


def _attempt(supervisor: SupervisorNode, child: ChildNode, chain: Chain, cause: str) -> Steps[None]:
    restarted = TreeEvent("restarted", child.name, cause)
    if (
        isinstance(child, WorkerNode)
        and supervisor.spec.strategy == "one_for_one"
        and child.intent is not Intent.AFRESH
    ):
        if child.owed:  # an earlier attempt may have started this replica along with its own
            supervisor.shared.emit(restarted)
            if failure := (yield from child.refill()):
                back_off(supervisor, child, chain, failure)
        return

    supervisor.shared.emit(restarted)
    group = _group(supervisor, child)
    for member in group:
        if member.temporary:
            member.hold_down(journal=False)
        else:
            member.expect_start()
    for member in reversed(group):
        yield from member.stop()
        if member.temporary:
            supervisor.unlist(member)
    yield from _start_members(supervisor, [member for member in group if not member.temporary], chain)


def _group(supervisor: SupervisorNode, child: ChildNode) -> list[ChildNode]:
    if supervisor.spec.strategy == "one_for_one":
        return [child]
    first = child.path if supervisor.spec.strategy == "rest_for_one" else ()
    return [member for member in supervisor.children.values() if member.path >= first and not member.newcomer]


def _start_members(supervisor: SupervisorNode, members: list[ChildNode], chain: Chain) -> Steps[None]:
    for member in members:
        if failure := (yield from member.start()):
            member.expect_start()
            back_off(supervisor, member, chain, failure)
            return


def back_off(supervisor: SupervisorNode, child: ChildNode, chain: Chain, failure: str) -> None:
    """Count the next attempt now, so as not to wait only to give up."""
    child.chain = chain.extended(child.chain)
    if not _spend(supervisor, child.chain, failure):
        return
    delay_s = max(backoff_s(supervisor.spec, child.chain.failures), supervisor.shared.least_backoff_s)
    ticket = child.plan_retry(delay_s)
    if not delay_s:
        supervisor.submit(retry(supervisor, child, ticket))


def _spend(supervisor: SupervisorNode, chain: Chain, error: str) -> bool:
    """Count one restart, or give up."""
    if supervisor.budget.try_spend(supervisor.shared.now, chain):
        return True
    spec = supervisor.spec
    text = (
        f"{spec.name} gave up: it needed more than max_restarts = {spec.max_restarts} "
        f"within period_s = {spec.period_s:g}, or in a row. Last error: {error}"
    )
    supervisor.last_error = text
    supervisor.shared.emit(TreeEvent("escalated", spec.name, text))
    supervisor.end(text, clean=False)
    return False
