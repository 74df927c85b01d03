"""Writes one-step problems that a 135M model sometimes solves: python recipes/gsm8k/easy_problems.py FOLDER"""

import json
import random
import sys
from pathlib import Path

NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Femi")
THINGS = ("apples", "books", "coins", "pens", "shells")
VALIDATION = 200


def problem(kind: str, a: int, b: int, name: str, things: str) -> dict[str, str]:
    question, answer = {
        "more": (f"{name} has {a} {things} and gets {b} more. How many {things} does {name} have now?", a + b),
        "fewer": (f"{name} has {a + b} {things} and gives away {b}. How many {things} are left?", a),
        "times": (f"{name} has {a} boxes with {b} {things} in each. How many {things} is that?", a * b),
    }[kind]
    return {"question": question, "answer": f"#### {answer}"}


if __name__ == "__main__":
    folder, choose = Path(sys.argv[1]), random.Random(0)
    # Each sum appears once, so no validation problem is a training problem in other words.
    sums = [(kind, a, b) for kind in ("more", "fewer", "times") for a in range(2, 21) for b in range(2, 10)]
    choose.shuffle(sums)
    lines = [json.dumps(problem(*each, choose.choice(NAMES), choose.choice(THINGS))) + "\n" for each in sums]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "val.jsonl").write_text("".join(lines[:VALIDATION]))
    (folder / "train.jsonl").write_text("".join(lines[VALIDATION:]))
