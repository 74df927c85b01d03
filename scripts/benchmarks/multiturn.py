"""One step on a group of eight episodes of eight turns, with a briefing of 600 tokens, beside TRL."""

import json
import sys
import tempfile
from pathlib import Path

from episodes import write_config
from figures import SEEDS, precision, report, run_watched, spread
from training import command, steps_of


def main() -> None:
    ours, trl = [], []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as name:
            config = write_config(folder := Path(name), groups=1)
            run_watched(command(config, folder / "run", f"run.seed={seed}"), folder / "log")
            (step,) = steps_of(folder / "run")
            peer = Path(__file__).with_name("multiturn_trl.py")
            run_watched([sys.executable, str(peer), config, str(seed), str(folder / "trl.json")], folder / "log")
            ours.append(step["time/step_s"])
            trl += json.loads((folder / "trl.json").read_text())["seconds"]
        print(f"seed {seed}: TRL {trl[-1]:.1f} s; ours", json.dumps(step), flush=True)
    own, peer = spread(ours), spread(trl)
    report(peer["median"] / own["median"], precision=precision(), ours_s=own, trl_s=peer)


if __name__ == "__main__":
    main()
