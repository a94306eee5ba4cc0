"""Turn a folder of invoices into JSON lines, within a rate limit and a spend cap."""

import argparse
import concurrent.futures
import contextlib
import hashlib
import json
import sys
from collections.abc import Collection
from pathlib import Path

import offline
from pydantic import BaseModel
from rich.progress import MofNCompleteColumn, Progress

from bulkheads import BulkheadsError, Child, Node, Reply, Supervisor, handler, start
from bulkheads.agents import Agent, Budget

PAUSED = 3  # the exit code at the cap


class Invoice(BaseModel):
    number: str
    vendor: str
    total: float
    currency: str


class Extractor(Agent):
    system = "You extract the facts of an invoice. The currency is a three-letter code."
    max_tokens = 2_000

    @handler
    async def extract(self, text: str) -> Invoice:
        return await self.aask(text, output=Invoice)


def submit(node: Node, path: Path) -> Reply[Invoice]:
    """With this key, a later run gets the first one's result, or joins its work."""
    data = path.read_bytes()
    key = hashlib.sha256(bytes(path.resolve()) + data).hexdigest()
    return node.ref("extractor").submit(Extractor.extract, data.decode(errors="replace"), idempotency_key=key)


def watch(node: Node, replies: Collection[Reply[Invoice]]) -> None:
    """Until each has ended, or is parked at the cap."""
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as bar:
        task, waiting = bar.add_task("Extracting", total=len(replies)), set(replies)
        while waiting:
            waiting = concurrent.futures.wait(waiting, timeout=0.2).not_done
            bar.update(task, completed=len(replies) - len(waiting))
            pool = node.status()["extractor"]
            if not pool.running and pool.queued == pool.parked >= len(waiting):
                return


def main(args: argparse.Namespace, paths: list[Path]) -> int:
    limits = {"requests_per_minute": args.rpm, "max_spend_usd": args.cap}
    pool = Child("extractor", Extractor, concurrency=args.concurrency)
    tree = Supervisor("extraction", [Child("budget", Budget, args=limits), pool])
    with start(tree, state_dir=Path(".bulkheads", "offline" if args.offline else "live")) as node:
        for letter in node.dead_letters(recipient="extractor", limit=None):
            node.retry_dead_letter(letter.id)
        replies = {path: submit(node, path) for path in paths}
        watch(node, replies.values())
        ended = {path: reply for path, reply in replies.items() if reply.done()}
        spent = node.ref("budget").call(Budget.report)

    failed = 0
    with args.out.open("w") as out:
        for path, reply in ended.items():
            if error := reply.exception():
                failed += 1
                print(f"{path.name!r} failed: {str(error).splitlines()[0]!r}", file=sys.stderr)
            else:
                print(json.dumps({"file": path.name, **reply.result().model_dump()}), file=out)
    print(f"{len(ended) - failed} of {len(paths)} are in {args.out}.")
    print(f"All runs so far: {spent['requests']} requests, ${spent['spent_usd']:.4f}.")
    if left := len(paths) - len(ended):
        print(f"Paused at the spend cap of ${args.cap:g}, with {left} to go. Run again with a higher --cap.")
    return PAUSED if left else 1 if failed else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent / "invoices")
    parser.add_argument("--out", type=Path, default=Path("invoices.jsonl"))
    parser.add_argument("--cap", type=float, default=1.0, help="dollars, for all runs together")
    parser.add_argument("--rpm", type=int, default=50, help="requests a minute")
    parser.add_argument("--concurrency", type=int, default=50, help="files at once")
    parser.add_argument("--offline", action="store_true", help="use a scripted model, and no key")
    args = parser.parse_args()
    if not (paths := sorted(args.folder.glob("*.txt"))):
        parser.error(f"there are no .txt files in {args.folder}")
    try:
        with offline.model() if args.offline else contextlib.nullcontext():
            sys.exit(main(args, paths))
    except (BulkheadsError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run it again to resume.")
