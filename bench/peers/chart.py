"""Draws Pliant's speed against the fastest peers: python -m bench.peers.chart RESULTS.json..."""

import json
import sys
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from .contest import PLIANT
from .report import FIRST_CALL, MEMORY

WIDTH, LEFT, BARS, TOP, ROW = 960, 360, 330, 62, 22
INK, AHEAD, BEHIND = "#24292f", "#2f7ed8", "#d9822b"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def line(x1: float, y1: float, x2: float, y2: float, style: str = "") -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{INK}" {style}/>'


def draw(runs: Sequence[dict[str, Any]]) -> str:
    """A later run's contest replaces an earlier one of the same name."""
    contests = {contest["name"]: contest for run in runs for contest in run["contests"]}
    rows = [
        (f"{name}{verdict['subject'].removeprefix(PLIANT)}: {verdict['measure']}", verdict)
        for name, contest in contests.items()
        for verdict in contest["targets"]
        if verdict["subject"].startswith(PLIANT)
        and not verdict["sweep"]
        and verdict["measure"] not in (FIRST_CALL, MEMORY)
    ]
    scale = BARS / max([1, *(verdict["most"] for _, verdict in rows)])
    bottom, title = TOP + ROW * len(rows), "Pliant's speed, as a multiple of each peer's"
    setting = "{isa}, {threads} threads; medians and ranges over rounds".format(**runs[-1])
    parts = [text(16, 24, title, 'font-size="16" font-weight="bold"'), text(16, 44, setting)]
    for number, (label, verdict) in enumerate(rows):
        y, median = TOP + ROW * (number + 0.5), verdict["median"]
        least, most = (LEFT + scale * verdict[end] for end in ("least", "most"))
        bar = f'x="{LEFT}" y="{y - 7:.0f}" width="{scale * median:.1f}" height="14"'
        parts += [
            text(LEFT - 8, y + 4, label, 'text-anchor="end"'),
            f'<rect {bar} fill="{AHEAD if median >= 1 else BEHIND}"/>',
            line(least, y, most, y),
            text(max(most, LEFT + scale) + 8, y + 4, f"{median:.2f}× {verdict['rival']}"),
        ]
    parts.append(line(LEFT + scale, TOP, LEFT + scale, bottom, 'stroke-dasharray="3 3"'))
    parts.append(text(LEFT + scale, bottom + 14, "1×", 'text-anchor="middle"'))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 26}"'
            f' width="{WIDTH}" font-family="sans-serif" font-size="12" fill="{INK}">',
            f'<title>{escape(title)}</title><rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.stdout.write(draw([json.loads(Path(path).read_text()) for path in sys.argv[1:]]))
