"""Draws each speed-up as a bar, from the JSON of one or more runs of `bench`.

qwen25-omni bench COMPILED --against transformers --json > bench.json
python perf_test/chart.py bench.json
"""

import argparse
import json
from html import escape
from pathlib import Path
from typing import Any

WIDTH, LEFT, RIGHT, TOP, PITCH, BAR = 760, 200, 190, 72, 34, 18
INK, GREY, BLUE = "#1f2328", "#656d76", "#4c8ed9"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(words)}</text>'


def bar(row: dict[str, Any], y: int, scale: float) -> list[str]:
    width = row["ratio"] * scale
    share = f"{row['share']:.0%} of CPU limit" if row["share"] else ""
    return [
        text(LEFT - 12, y + 14, row["work"], 'text-anchor="end"'),
        f'<rect x="{LEFT}" y="{y}" width="{width:.1f}" height="{BAR}" rx="2" fill="{BLUE}"/>',
        text(LEFT + width + 8, y + 14, f"{row['ratio']:.2f}x", 'font-weight="600"'),
        text(LEFT + width + 60, y + 14, share, f'fill="{GREY}" font-size="11"'),
    ]


def chart(rows: list[dict[str, Any]], machine: dict[str, Any]) -> str:
    scale = (WIDTH - LEFT - RIGHT) / max(1, *(row["ratio"] for row in rows))
    height = TOP + PITCH * len(rows) + 30
    title = f"Times as fast as transformers, on the {machine.get('gpu') or 'CPU'}"
    legend = "The dashed line is 1x. Four requests and two vocoders are set against one of ours."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" role="img" '
        f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{INK}">',
        f"<title>{title}</title>",
        f'<rect width="{WIDTH}" height="{height}" rx="6" fill="white"/>',
        text(20, 30, title, 'font-size="16" font-weight="600"'),
        text(20, 50, f"{machine['cpu']}, threads: {machine['threads']}", f'fill="{GREY}"'),
        *(part for index, row in enumerate(rows) for part in bar(row, TOP + PITCH * index, scale)),
        f'<path d="M{LEFT + scale:.1f} {TOP - 8}v{PITCH * len(rows)}" stroke="{GREY}" stroke-dasharray="3"/>',
        text(20, height - 14, legend, f'fill="{GREY}" font-size="11"'),
        "</svg>",
    ]
    return "\n".join(parts) + "\n"


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("reports", nargs="+", type=Path, help="a later file's row replaces an earlier one's")
parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "performance.svg")
arguments = parser.parse_args()

reports = [json.loads(path.read_text()) for path in arguments.reports]
measured = {row["work"]: row for report in reports for row in report["rows"] if row["ratio"]}
if not measured:
    parser.error("These reports have no ratios. Run bench with --against transformers.")
if len({tuple(map(report["machine"].get, ("cpu", "threads", "gpu"))) for report in reports}) > 1:
    parser.error("These reports differ in their CPU, threads or GPU. Draw one chart for each.")
arguments.out.write_text(chart(list(measured.values()), reports[0]["machine"]))
print(arguments.out)
