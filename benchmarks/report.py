"""The results as Markdown, and the machine that they came from."""

from __future__ import annotations

import contextlib
import os
import platform
import sqlite3
import statistics
from importlib import metadata
from pathlib import Path

import psutil
from rows import Round, Row, Target

PACKAGES = ("bulkheads", "pyzmq", "msgpack", "pydantic", "anthropic", "xoscar", "uvloop", "huey", "nats-py")


def number(value: float | None) -> str:
    """To three significant figures."""
    if value is None:
        return ""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def file_system(directory: Path) -> str:
    mounts = [m for m in psutil.disk_partitions(all=True) if directory.resolve().is_relative_to(m.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else "unknown"


def machine(directory: Path) -> dict[str, str]:
    cpu = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    versions = [f"Python {platform.python_version()}", f"SQLite {sqlite3.sqlite_version}"]
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return {
        "Hardware": f"{cpu}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()} {platform.release()}, state on {file_system(directory)}",
        "Versions": ", ".join(versions),
    }


def _table(header: list[str], lines: list[list[str]], right: range) -> str:
    widths = [max(3, *(len(cell) for cell in column)) for column in zip(header, *lines, strict=True)]
    rule = ["-" * (width - 1) + (":" if n in right else "-") for n, width in enumerate(widths)]

    def draw(cells: list[str]) -> str:
        padded = (
            cell.rjust(widths[n]) if n in right else cell.ljust(widths[n]) for n, cell in enumerate(cells)
        )
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(draw, [header, rule, *lines]))


def _verdict(row: Row, target: Target, rounds: list[Round]) -> list[str]:
    values = target.values(row.ours, rounds)
    unit = "x" if target.base else f" {row.unit}"
    reached = number(statistics.median(values)) + unit if values else ""
    spread = f"{number(min(values))} to {number(max(values))}" if len(values) > 1 else ""
    base = f"{target.base_name} {number(target.base.median(rounds))}" if target.base else ""
    result = "not measured" if not values else "pass" if target.is_met(values) else "**miss**"
    return [base, f"{target.test} {target.bound:g}{unit}", reached, spread, result]


def markdown(rows: list[Row], systems: list[str], rounds: list[Round], about: dict[str, str]) -> str:
    compared, held = [], []
    for row in rows:
        label = f"{row.title} ({row.unit})"
        if row.peers:
            medians = {figure.system: figure.median(rounds) for figure in (row.ours, *row.peers)}
            compared.append([label, *(number(medians.get(system)) for system in systems)])
        verdicts = [_verdict(row, target, rounds) for target in row.targets]
        if verdicts or not row.peers:
            held += [[label, number(row.ours.median(rounds)), *cells] for cells in verdicts or [[""] * 5]]
    parts = [_table(["", *systems], compared, range(1, len(systems) + 1))] if compared else []
    parts.append(
        _table(["", "bulkheads", "against", "target", "reached", "range", "result"], held, range(1, 2))
    )
    parts.append("\n".join(f"- {name}: {text}" for name, text in about.items()))
    return "\n\n".join(parts)
