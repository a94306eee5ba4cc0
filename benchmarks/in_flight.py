"""Work that mostly waits, on bulkheads and on plain asyncio in turns. It prints the medians as Markdown."""

from __future__ import annotations

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).resolve().with_name("waiting")
SYSTEMS = ("asyncio", "bulkheads")
TARGETS = {
    "fetches": {"total_s": 1.25, "memory_mb": 3},
    "chats": {"p95_first_token_s": 1.5, "memory_mb": 3, "total_s": None},
    "sleepers": {"in_flight": None, "kb_each": None},
}
"""The most that each figure may be, as a multiple of asyncio's."""


def measure(work: str, system: str, directory: Path) -> dict[str, float]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, FOLDER / "servers.py"], **pipes) as servers,  # type: ignore[call-overload]
        tempfile.TemporaryDirectory(prefix="bench-", dir=directory) as state_dir,
    ):
        url = f"http://127.0.0.1:{int(servers.stdout.readline())}"
        command = [sys.executable, str(FOLDER / "work.py"), f"{work}_on_{system}", url, state_dir]
        figures: dict[str, float] = json.loads(subprocess.check_output(command, timeout=120))
    print(work, system, {name: round(value, 2) for name, value in figures.items()}, file=sys.stderr)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TARGETS, action="append")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="where journals go")
    options = parser.parse_args()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 16_384), hard))
    lines = ["| Work | Figure | asyncio | bulkheads | Ratio | Target |", "|---|---|--:|--:|--:|---|"]
    for work in options.only or TARGETS:
        rounds = [[measure(work, system, options.dir) for system in SYSTEMS] for _ in range(options.rounds)]
        for figure, most in TARGETS[work].items():
            theirs, ours = (statistics.median(pair[side][figure] for pair in rounds) for side in (0, 1))
            ratio = statistics.median(pair[1][figure] / pair[0][figure] for pair in rounds)
            verdict = f"{most:g}: {'met' if ratio <= most else 'missed'}" if most else ""
            lines.append(f"| {work} | {figure} | {theirs:,.2f} | {ours:,.2f} | {ratio:.2f} | {verdict} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
