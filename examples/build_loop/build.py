"""Have a team of agents change a copy of a small repository, in work/."""

import argparse
import concurrent.futures
import contextlib
import shutil
import sys
from pathlib import Path

import offline
from loop import SUBSETS, TREE
from team import COPY, HERE

from bulkheads import BulkheadsError, Node, start

TASKS = {
    "full": "Add the option --max-length, which shortens a slug.",
    "bug_fix": "The title Café gives caf. It should give cafe.",
    "deploy": "The first release.",
}


def sign_off(node: Node, message_id: str) -> None:
    for asked in node.approvals():
        if asked.message_id == message_id:
            print("".join(c for c in asked.details["stdout"] if c.isprintable() or c in "\n\t"))
            is_yes = input(f"{asked.question} [y/N] ").strip().lower() in ("y", "yes")
            node.approve(asked.id) if is_yes else node.reject(asked.id)


def build(subset: str, task: str, state_dir: Path) -> None:
    if not COPY.exists():
        shutil.copytree(HERE / "repo", COPY, ignore=shutil.ignore_patterns("__pycache__"))
    with start(TREE, state_dir=state_dir) as node:
        for letter in node.dead_letters(recipient="loop"):
            if (letter.kind, letter.payload) == (subset, task):
                node.retry_dead_letter(letter.id)
        # With this key, a run that was interrupted is rejoined, and one that finished is not paid for again.
        reply = node.ref("loop").submit(subset, task, idempotency_key=f"{subset}: {task}")
        print(f"See how it goes: bulkheads --state-dir {state_dir} trace {reply.message_id}", flush=True)
        while not concurrent.futures.wait([reply], timeout=0.2).done:
            sign_off(node, reply.message_id)
        print(reply.result().get("summary", "Released slugs.pyz."))
        for change in node.ref("observer").call("changes"):
            print("Observer, {status}: {setting} from {old} to {new}, since {reason}.".format(**change))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subset", nargs="?", default="full", choices=SUBSETS)
    parser.add_argument("task", nargs="?", help="what to build or mend, or a name for the release")
    parser.add_argument("--offline", action="store_true", help="use a scripted model, and no key")
    args = parser.parse_args()
    if args.offline and args.task and args.subset != "deploy":
        parser.error("the scripted model knows only the default tasks")
    state_dir = Path(".bulkheads", "offline" if args.offline else "live")
    try:
        with offline.model() if args.offline else contextlib.nullcontext():
            build(args.subset, args.task or TASKS[args.subset], state_dir)
    except (BulkheadsError, OSError) as error:
        sys.exit(f"Error: {error}")
    except (KeyboardInterrupt, EOFError):
        sys.exit("\nStopped. Run it again to go on from here.")
