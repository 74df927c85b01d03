"""Draws the screenshots: a window with six buttons, of which the red one is the target."""

import base64
import io
import random
from typing import NamedTuple

from PIL import Image, ImageDraw

SIZE = 256
LABELS = ["Save", "Open", "Next", "Back", "Send", "Help"]
CENTRES = [(x, y) for y in (62, 138, 214) for x in (66, 190)]
OTHER_COLOURS = ["lightgray", "lightblue", "palegreen", "khaki"]


class Screen(NamedTuple):
    url: str  # a PNG file, as a data URL
    target: str  # the red button's label


def draw_screen(draws: random.Random) -> Screen:
    """The order, colours and exact places of the buttons vary, so no two screens are the same."""
    image = Image.new("RGB", (SIZE, SIZE), "white")
    pen, target = ImageDraw.Draw(image), draws.choice(LABELS)
    pen.rectangle((0, 0, SIZE, 20), "slategray")
    for centre, label in zip(CENTRES, draws.sample(LABELS, len(LABELS)), strict=True):
        x, y = (each + draws.randint(-8, 8) for each in centre)
        colour = "red" if label == target else draws.choice(OTHER_COLOURS)
        pen.rounded_rectangle((x - 46, y - 24, x + 46, y + 24), 6, colour)
        pen.text((x, y), label, "black", anchor="mm", font_size=22)
    image.save(file := io.BytesIO(), "PNG")
    return Screen(f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}", target)


def draw_screens(seed: int, count: int) -> list[Screen]:
    draws = random.Random(seed)
    return [draw_screen(draws) for _ in range(count)]
