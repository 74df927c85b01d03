"""Draws docs/step.svg, from the first trained step of each run: budget.py 'A title=RUN/metrics.jsonl' ..."""

import json
import sys
from html import escape
from pathlib import Path

COLOURS = {
    "agents": "#9aa5b1",
    "prefill": "#f4b183",
    "decode": "#e07b39",
    "forward_backward": "#2f6fd6",
    "optimizer": "#8fb4f0",
    "publish": "#3aa37c",
    "the rest": "#d5dae1",
}
NAMES = {"forward_backward": "forward and backward", "optimizer": "optimiser", "publish": "weight sync"}
WIDTH, ROW = 760, 62


def bar(title: str, step: dict, top: int) -> list[str]:
    whole, seconds = step["time/step_s"], {key: step.get(f"time/{key}_s", 0) for key in COLOURS}
    seconds["the rest"] = max(0, whole - sum(seconds.values()))
    shapes, left = [f'<text x="10" y="{top + 16}">{escape(title)}: {whole:.0f} s</text>'], 10.0
    for key, each in seconds.items():
        width = (WIDTH - 20) * each / whole
        shapes.append(f'<rect x="{left:.1f}" y="{top + 24}" width="{width:.1f}" height="26" fill="{COLOURS[key]}"/>')
        if width > 30:
            place = f'x="{left + width / 2:.1f}" y="{top + 42}" text-anchor="middle"'
            shapes.append(f'<text {place} fill="{"white" if "_" in key else "black"}">{each / whole:.0%}</text>')
        left += width
    return shapes


def main(runs: list[str]) -> None:
    shapes, left, bottom = [], 10, ROW * len(runs)
    for row, (title, _, file) in enumerate(run.rpartition("=") for run in runs):
        steps = map(json.loads, Path(file).read_text().splitlines())
        shapes += bar(title, next(step for step in steps if "time/step_s" in step), ROW * row)
    for key, colour in COLOURS.items():
        shapes.append(f'<rect x="{left}" y="{bottom + 4}" width="12" height="12" fill="{colour}"/>')
        shapes.append(f'<text x="{left + 16}" y="{bottom + 15}">{(name := NAMES.get(key, key))}</text>')
        left += 36 + 7 * len(name)
    size = f'width="{WIDTH}" height="{bottom + 28}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    Path("docs/step.svg").write_text("\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"]))


if __name__ == "__main__":
    main(sys.argv[1:])
