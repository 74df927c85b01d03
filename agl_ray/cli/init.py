"""`agl init`."""

import json
import os
import shlex
from pathlib import Path

from agl_ray.types import InputError

_STARTER = Path(__file__).with_name("starter")


def start_project(folder: Path) -> None:
    run_dir = json.dumps(f"runs/{folder.resolve().name}".replace("${", "\\${"), ensure_ascii=False)
    files = {
        "agent.py": (_STARTER / "agent.py").read_text(),
        "config.yaml": (_STARTER / "config.yaml").read_text().replace("runs/starter", run_dir),
        "train.jsonl": _tasks(range(1000)),
        "val.jsonl": _tasks(range(1000, 1024)),
    }
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise InputError(f"{folder} already has {', '.join(taken)}. Nothing was written. Name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror}. Name another folder.") from None
    config = shlex.quote(str(folder / "config.yaml"))
    print(f"Wrote {', '.join(files)} in {folder}. Next:")
    print(f"  agl dev {config}      # a few rollouts, in full\n  agl train {config}")


def _tasks(numbers: range) -> str:
    return "".join(json.dumps({"name": str(number)}) + "\n" for number in numbers)
