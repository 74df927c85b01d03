"""Draws where the time of each run's first step went."""

import argparse
import json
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


def first_step(argument: str) -> tuple[str, dict]:
    title, _, folder = argument.rpartition("=")
    try:
        steps = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return title or folder, next(step for step in steps if "time/step_s" in step)
    except (OSError, ValueError, StopIteration):
        raise argparse.ArgumentTypeError(f"{folder} is not the folder of a run that has done a step") from None


def picture(runs: list[tuple[str, dict]]) -> str:
    shapes, left, bottom = [], 10, ROW * len(runs)
    for row, (title, step) in enumerate(runs):
        shapes += bar(f"{title}, step 1", step, ROW * row)
    for key, colour in COLOURS.items():
        shapes.append(f'<rect x="{left}" y="{bottom + 4}" width="12" height="12" fill="{colour}"/>')
        shapes.append(f'<text x="{left + 16}" y="{bottom + 15}">{(name := NAMES.get(key, key))}</text>')
        left += 36 + 7 * len(name)
    size = f'width="{WIDTH}" height="{bottom + 28}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=f"{__doc__} Prints the picture as SVG.")
    parser.add_argument("runs", nargs="+", type=first_step, metavar="[TITLE=]RUN")
    print(picture(parser.parse_args().runs))
