"""Latency against offered load, as text and as SVG. The scale is logarithmic, so that overload fits."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from html import escape

from ..common import safe
from .display import number
from .trial import TrialResult

_SERIES = {"p50": ("o", "#2f81f7"), "p99": ("x", "#d9730d")}
_INK = "#737d89"  # legible on both white and black
_COLUMNS, _ROWS = 60, 13
_WIDTH, _HEIGHT, _LEFT, _TOP, _INNER_WIDTH, _INNER_HEIGHT = 640, 340, 70, 44, 530, 240


class Curve:
    """The fixed-rate runs of one scenario. Positions are fractions of each axis."""

    def __init__(self, label: str, outcomes: list[TrialResult]) -> None:
        self.title = f"{safe(label)}: latency in ms against messages offered a second"
        self._series = {
            name: sorted((run.plan.rate or 0, run.latency_ms[name] or 1e-3) for run in outcomes)
            for name in _SERIES
        }
        points = list(itertools.chain(*self._series.values()))
        self.max_rate = max(rate for rate, _ in points)
        self._low = math.floor(math.log10(min(ms for _, ms in points)))
        self._high = max(self._low + 1, math.ceil(math.log10(max(ms for _, ms in points))))

    def _height(self, ms: float) -> float:
        return (math.log10(ms) - self._low) / (self._high - self._low)

    def points(self, name: str) -> list[tuple[float, float]]:
        return [(rate / self.max_rate, self._height(ms)) for rate, ms in self._series[name]]

    def ticks(self) -> list[tuple[float, str]]:
        return [(self._height(10**power), number(10**power)) for power in range(self._low, self._high + 1)]


def curves(outcomes: list[TrialResult]) -> list[Curve]:
    groups: dict[str, list[TrialResult]] = {}
    for outcome in outcomes:
        if outcome.plan.rate and outcome.arrived:
            groups.setdefault(outcome.plan.label, []).append(outcome)
    return [Curve(label, group) for label, group in groups.items() if len(group) > 1]


def as_text(curve: Curve) -> str:
    grid = [[" "] * _COLUMNS for _ in range(_ROWS)]
    for name, (mark, _) in _SERIES.items():
        for x, y in curve.points(name):
            row, column = grid[round(y * (_ROWS - 1))], round(x * (_COLUMNS - 1))
            row[column] = mark if row[column] in (" ", mark) else "*"
    labels = {round(y * (_ROWS - 1)): text for y, text in curve.ticks()}
    lines = [f"{labels.get(n, ''):>8} |{''.join(grid[n])}".rstrip() for n in reversed(range(_ROWS))]
    half = _COLUMNS // 2
    scale = f"{'0':>10}{number(curve.max_rate / 2):>{half + 2}}{number(curve.max_rate):>{half - 2}}"
    return "\n".join(
        [curve.title, *lines, f"{'+':>10}{'-' * _COLUMNS}", scale, f"{'':9}o p50   x p99   * both"]
    )


def _panel(curve: Curve) -> Iterator[str]:
    def place(x: float, y: float) -> tuple[float, float]:
        return round(_LEFT + x * _INNER_WIDTH, 1), round(_TOP + (1 - y) * _INNER_HEIGHT, 1)

    yield f'<text x="{_LEFT}" y="24" font-size="14" font-weight="600">{escape(curve.title)}</text>'
    for height, text in curve.ticks():
        x, y = place(0, height)
        yield f'<path d="M{x} {y}h{_INNER_WIDTH}" stroke="{_INK}" stroke-opacity="0.35"/>'
        yield f'<text x="{x - 8}" y="{y + 4}" text-anchor="end">{text}</text>'
    for quarter in range(5):
        x, y = place(quarter / 4, 0)
        yield f'<text x="{x}" y="{y + 20}" text-anchor="middle">{number(curve.max_rate * quarter / 4)}</text>'
    for index, (name, (_, colour)) in enumerate(_SERIES.items()):
        points = [place(*point) for point in curve.points(name)]
        path = " ".join(f"{x},{y}" for x, y in points)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield from (f'<circle cx="{x}" cy="{y}" r="3.5" fill="{colour}"/>' for x, y in points)
        yield f'<text x="{_LEFT + 50 * index}" y="{_HEIGHT - 12}" fill="{colour}">&#9679; {name}</text>'


def as_svg(drawn: list[Curve]) -> str:
    height = _HEIGHT * len(drawn)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" '
        f'height="{height}" font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{_INK}">'
    ]
    for index, curve in enumerate(drawn):
        parts += [f'<g transform="translate(0 {index * _HEIGHT})">', *_panel(curve), "</g>"]
    return "\n".join([*parts, "</svg>\n"])
