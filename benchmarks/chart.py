"""The compared rows as an SVG of bar charts. Its colours have contrast on both white and black."""

from __future__ import annotations

from collections.abc import Iterator
from xml.sax.saxutils import escape

from report import number
from rows import Round, Row

OURS, PEER, TEXT = "#2f81f7", "#9198a1", "#737d89"
COLUMNS, PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, LINE = 3, 320, 112, 130, 20


def _panel(row: Row, rounds: list[Round]) -> Iterator[str]:
    more_is_better = row.unit == "msg/s"
    medians = {figure.system: figure.median(rounds) for figure in (row.ours, *row.peers)}
    bars = sorted(((value, name) for name, value in medians.items() if value), reverse=more_is_better)
    yield f'<text y="14" font-size="14" font-weight="600">{escape(row.title)}</text>'
    yield f'<text y="31">{escape(row.unit)}, {"higher" if more_is_better else "lower"} is better</text>'
    for place, (value, name) in enumerate(bars):
        y, width = 42 + place * LINE, max(1.5, BAR_WIDTH * value / max(bars)[0])
        colour, style = (OURS, f' fill="{OURS}" font-weight="600"') if name == "bulkheads" else (PEER, "")
        yield f'<text x="{LABEL_WIDTH - 8}" y="{y + 11}" text-anchor="end"{style}>{name}</text>'
        yield f'<rect x="{LABEL_WIDTH}" y="{y}" width="{width:.1f}" height="14" rx="2" fill="{colour}"/>'
        yield f'<text x="{LABEL_WIDTH + width + 6:.1f}" y="{y + 11}"{style}>{number(value)}</text>'


def svg(rows: list[Row], rounds: list[Round]) -> str:
    compared = [row for row in rows if row.peers]
    panel_height = 62 + LINE * max(1 + len(row.peers) for row in compared)
    width = PANEL_WIDTH * min(COLUMNS, len(compared)) + 10
    height = panel_height * -(-len(compared) // COLUMNS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'height="{height}" role="img" fill="{TEXT}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="12">',
        "<title>bulkheads and its peers on the same work</title>",
    ]
    for place, row in enumerate(compared):
        x, y = 10 + place % COLUMNS * PANEL_WIDTH, 8 + place // COLUMNS * panel_height
        parts += [f'<g transform="translate({x} {y})">', *_panel(row, rounds), "</g>"]
    return "\n".join([*parts, "</svg>\n"])
