"""Run the same work on bulkheads and its peers, interleaved, and print the results as Markdown.

The exit status is 1 if a measurement failed or lost a message. A missed target is only shown.
"""

from __future__ import annotations

import argparse
import json
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import chart
import isolate
import report
from measure import OURS, SYSTEMS
from rows import ROWS, Round

ONCE = ("pending", "steady")
"""Long measurements that are compared with no other. Only the first round takes them."""


def _some_of(valid: Iterable[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(valid):
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(valid)}")
        return [name for name in valid if name in text.split(",")]

    return names


def _options() -> argparse.Namespace:
    names = list(dict.fromkeys(row.name for row in ROWS))
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", type=_some_of(names), default=names, metavar="ROW[,ROW]", help=", ".join(names))
    add(
        "--systems",
        type=_some_of(SYSTEMS),
        default=[*SYSTEMS],
        metavar="NAME[,NAME]",
        help=", ".join(SYSTEMS),
    )
    add("--rounds", type=int, metavar="N", help="3 by default, or 1 with --quick")
    add("--quick", action="store_true", help="shorter runs and a twentieth of each size: not for publishing")
    add("--dir", type=Path, default=Path("/var/tmp"), help="where journals go: a short path on a real disk")
    add("--chart", type=Path, metavar="PATH", help="write an SVG chart")
    add("--json", type=Path, metavar="PATH", help="write each round's figures")
    options = parser.parse_args()
    if "erlang" in options.systems and not (shutil.which("erl") and shutil.which("erlc")):
        options.systems.remove("erlang")
        print("Erlang is left out, since erl and erlc are not on the PATH.", file=sys.stderr)
    options.rows = [row for row in ROWS if row.name in options.only]
    if options.rounds is None:
        options.rounds = 1 if options.quick else 3
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not options.dir.is_dir() or report.file_system(options.dir) in ("tmpfs", "ramfs"):
        parser.error(f"{options.dir} is not a directory on a disk. Name one with --dir.")
    if options.chart and not any(row.peers for row in options.rows):
        parser.error("--chart needs a row that compares systems")
    for path in (options.chart, options.json):
        if path and not path.parent.is_dir():
            parser.error(f"{path.parent} is not a directory")
    return options


def _round(number: int, options: argparse.Namespace, failures: list[str]) -> Round:
    figures = [figure for row in options.rows for figure in row.figures if figure.system in options.systems]
    jobs = list(dict.fromkeys((figure.measure, figure.system) for figure in figures))
    jobs = [job for job in jobs if number == 1 or job[0] not in ONCE]
    results: Round = {}
    # Every other round runs backwards, so that a drifting machine favours nobody.
    for measure, system in jobs if number % 2 else reversed(jobs):
        began, timeout_s = time.monotonic(), 240 if measure in OURS and not options.quick else 60
        try:
            found = isolate.run(
                system, measure, directory=options.dir, quick=options.quick, timeout_s=timeout_s
            )
        except isolate.Failed as failure:
            failures.append(f"{measure} on {system} in round {number}")
            shown = f"FAILED: {failure}"
        else:
            results.setdefault(measure, {})[system] = found
            shown = "  ".join(f"{key} {report.number(value)}" for key, value in found.items())
        place = f"{number}/{options.rounds} {measure:<13} {system:<15} {time.monotonic() - began:4.1f} s"
        print(f"{place}  {shown}", file=sys.stderr)
    return results


def main() -> int:
    options, began = _options(), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the measurement is ended too
    isolate.adopt_orphans()
    failures: list[str] = []
    rounds = [_round(number + 1, options, failures) for number in range(options.rounds)]
    about = report.machine(options.dir)
    about["Rounds"] = (
        f"{len(rounds)}, in {time.monotonic() - began:.0f} s. "
        "A figure is the median of the rounds, and a ratio is the median of each round's ratio."
    )
    if options.quick:
        about["Quick run"] = "the numbers of actors and of stored messages are a twentieth of those named."
    if failures:
        about["**Failed**"] = "; ".join(failures)
    print(report.markdown(options.rows, options.systems, rounds, about))
    if options.json:
        options.json.write_text(json.dumps({"about": about, "rounds": rounds}, indent=2) + "\n")
    if options.chart:
        options.chart.write_text(chart.svg(options.rows, rounds), encoding="utf-8")
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
