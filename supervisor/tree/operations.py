"""A supervisor's jobs on request. None is counted or stops a sibling."""

from collections.abc import Callable

from . import restarts
from .child import ChildNode, Intent, Steps
from .policy import Chain
from .supervisor import SupervisorNode

Answer = tuple[str | None, str]
Action = Callable[[SupervisorNode, ChildNode], Steps[Answer]]

OK: Answer = (None, "")


def not_found(name: str) -> Answer:
    return "not_found", f"No child named {name!r} is listed. See status for those that are."


def if_listed(action: Action, supervisor: SupervisorNode, child: ChildNode) -> Steps[Answer]:
    """The child may have left the list while the job was queued."""
    if not child.listed:
        return not_found(child.name)
    return (yield from action(supervisor, child))


def start(supervisor: SupervisorNode, child: ChildNode) -> Steps[Answer]:
    child.newcomer = False
    if failure := (yield from child.start()):
        supervisor.unlist(child)
        return "start_failed", f"{failure}\nIt was not added. Mend that, then call start_child again."
    return OK


def terminate(supervisor: SupervisorNode, child: ChildNode) -> Steps[Answer]:
    if child.temporary:
        return (yield from remove(supervisor, child))
    child.hold_down()
    yield from _stop(supervisor, child)
    return OK


def remove(supervisor: SupervisorNode, child: ChildNode) -> Steps[Answer]:
    child.hold_down(journal=False)
    yield from _stop(supervisor, child)
    supervisor.unlist(child)
    return OK


def restart(supervisor: SupervisorNode, child: ChildNode) -> Steps[Answer]:
    return _unless_stopped(child) or (yield from recycle(supervisor, child))


def delete(supervisor: SupervisorNode, child: ChildNode) -> Steps[Answer]:
    return _unless_stopped(child) or (yield from remove(supervisor, child))


def recycle(supervisor: SupervisorNode, child: ChildNode) -> Steps[Answer]:
    # A limit on restarts is not spent on a child that was well until somebody asked for this.
    may_retry = child.retry is not None or supervisor.spec.max_restarts == "auto"
    retries = may_retry and child.intent is not Intent.DOWN and not child.temporary
    child.expect_start()
    yield from _stop(supervisor, child)
    if not (failure := (yield from child.start())):
        return OK
    if retries:
        child.expect_start()
        restarts.back_off(supervisor, child, Chain(), failure)
        return "start_failed", f"{failure}\nIts supervisor goes on trying. Status shows the next try."
    child.hold_down()
    return "start_failed", f"{failure}\nIt stays stopped. Mend that, then restart it."


def _stop(supervisor: SupervisorNode, child: ChildNode) -> Steps[None]:
    if child.retry is not None and supervisor.spec.strategy != "one_for_one":
        supervisor.submit(restarts.resume(supervisor, child), first=True)
    yield from child.stop()


def _unless_stopped(child: ChildNode) -> Answer | None:
    if child.intent is Intent.DOWN:
        return None
    if child.running:
        return "running", f"{child.name!r} is running. Stop it first with terminate_child."
    return "restarting", f"{child.name!r} is being restarted. Wait, or stop it with terminate_child."
