"""Have a team of agents write, test and review small Python modules."""

import argparse
import contextlib
import sys
from pathlib import Path

import offline
from team import Orchestrator

from bulkheads import BulkheadsError, Child, Supervisor, start
from bulkheads.agents import Budget, usage

GOAL = "Text helpers: turn a title into a URL slug, and count the words in a text."


def build(goal: str, out: Path, state_dir: Path) -> None:
    budget = Child("budget", Budget)
    with start(
        Supervisor("team", [budget, Child("orchestrator", Orchestrator)]), state_dir=state_dir
    ) as node:
        for letter in node.dead_letters(recipient="orchestrator"):
            if letter.payload == goal:
                node.retry_dead_letter(letter.id)
        # With this key, a run that was interrupted is rejoined, and one that finished is not paid for again.
        reply = node.ref("orchestrator").submit(Orchestrator.build, goal, idempotency_key=goal)
        drafts = reply.result()
        out.mkdir(parents=True, exist_ok=True)
        for draft in drafts:
            draft.save(out)
            print(f"Wrote {out / draft.feature.module}.py and its tests.")
        for agent, used in usage(node.history, trace_id=reply.message_id).items():
            print(f"{agent:45} requests: {used.requests}, ${used.known_cost_usd:.4f}")
        print(f"See how it went: bulkheads --state-dir {state_dir} trace {reply.message_id}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("goal", nargs="?", default=GOAL)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the modules")
    parser.add_argument("--offline", action="store_true", help="use a scripted model, and no key")
    args = parser.parse_args()
    if args.offline and args.goal != GOAL:
        parser.error("the scripted model knows only the default goal")
    try:
        with offline.model() if args.offline else contextlib.nullcontext():
            build(args.goal, args.out, Path(".bulkheads", "offline" if args.offline else "live"))
    except (BulkheadsError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run it again to resume.")
