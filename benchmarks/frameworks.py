"""What durability adds to each call of a 20-turn run, beside DBOS. It prints the medians as Markdown."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from durability.runs import CALLS, FRAMEWORKS, TURNS

from bulkheads.agents.testing import ModelServer, Request, Response, say, use

RUNS = Path(__file__).resolve().with_name("durability") / "runs.py"


def script(request: Request) -> Response:
    return use("double", number=request.turn) if request.turn < TURNS - 1 else say("done")


def measure(framework: str, directory: Path) -> dict[str, float]:
    """The time of a run on each system, in ms."""
    with tempfile.TemporaryDirectory(prefix="bench-", dir=directory) as state_dir:
        lines = subprocess.check_output([sys.executable, RUNS, framework, state_dir], text=True, timeout=300)
    return {system: float(ms) for system, ms in map(str.split, lines.splitlines())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=FRAMEWORKS, action="append")
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="where journals go")
    options = parser.parse_args()
    os.environ.update(PYDANTIC_AI_NO_BANNER="1", PYDANTIC_AI_NO_VERSION_CHECK="1", LANGSMITH_TRACING="false")
    print(
        "| Framework | Under | Bare run (ms) | Durable run (ms) | Added to each call (ms) |",
        "|---|---|--:|--:|--:|",
        sep="\n",
    )
    with ModelServer(script, max_records=1) as server, server.sealed():
        for framework in options.only or FRAMEWORKS:
            times = measure(framework, options.dir)
            bare = times.pop("bare")
            for system, ms in times.items():
                print(
                    f"| {framework} | {system} | {bare:,.0f} | {ms:,.0f} | {(ms - bare) / CALLS:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
