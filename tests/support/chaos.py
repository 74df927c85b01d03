"""Kills parts of real runs at seeded random moments, and audits each run: scripts/chaos [KILLS] [SEED]"""

import itertools
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from agl_ray.runs.folder import RunFolder
from tests.support.audit import acknowledged, audit
from tests.support.models import write_tiny_model
from tests.support.runs import AGL, is_running, started, wait_until, write_project

ROLES = ("worker", "proxy", "sampler", "store", "learner", "driver", "cluster")
SHAPES = (
    [],
    ["train.max_staleness=2", "rollout.workers=2"],
    ["learner.ranks=2"],
    ["train.max_staleness=1", "sampler.replicas=2"],
)
BATCH = 2


class Ordeal:
    """One run, and every process that it has had."""

    def __init__(self, folder, model, steps, overrides):
        self.run, self._log, self._notes = RunFolder(folder / "run"), folder / "log", folder / "notes.jsonl"
        self._tasks = [{"number": number, "notes": str(self._notes)} for number in range(steps * BATCH)]
        config = write_project(folder, model, "witness", self._tasks, val=[self._tasks[0]])
        usual = [f"train.steps={steps}", f"train.batch_size={BATCH}", "train.lr=1e-4", "train.save_every=3"]
        self._command = [*AGL, "train", config, *usual, "rollout.max_attempts=6", *overrides]
        self._stack, self._seen, self._accepted = ExitStack(), set(), set()

    def __enter__(self):
        self.launch()
        return self

    def __exit__(self, *error):
        self._stack.close()
        for process in filter(is_running, self._seen):
            with suppress(psutil.Error):
                process.kill()

    def launch(self):
        self.driver = self._stack.enter_context(started(self._command, self._log))

    def steps(self):
        return len(self.run.logged_steps())

    def output(self):
        return self._log.read_text()

    def wait(self, condition, timeout=300):
        """False if the run has finished first."""

        def holds():
            with suppress(psutil.Error):
                self._seen.update(self.driver.children(recursive=True))
            return condition() or not is_running(self.driver) or time.sleep(0.2)

        wait_until(holds, timeout)
        if is_running(self.driver):
            return True
        assert self.driver.wait() == 0, self.output()
        return False

    def parts(self, role):
        return [entry for entry in self.run.processes() if entry["role"] == role]

    def kill(self, role, chance):
        """Returns what says whether the part is back, or None if there is none to kill just now."""
        self._accepted |= acknowledged(self.run.path)
        if role in ("driver", "cluster"):
            self._seen.update(family := self.driver.children(recursive=True))
            for process in [self.driver, *(family if role == "cluster" else ())]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.driver.wait()
            self.launch()
            return lambda: True
        ours = {process.pid: process for process in self.driver.children(recursive=True) if is_running(process)}
        if not (alive := [entry for entry in self.parts(role) if entry["pid"] in ours]):
            return None
        victim = chance.choice(alive)
        ours[victim["pid"]].kill()
        return lambda: self.is_replaced(victim)

    def is_replaced(self, victim):
        return any(
            entry["index"] == victim["index"] and entry["pid"] != victim["pid"]
            and not str(entry["progress"]).startswith(("starting", "0/0"))
            for entry in self.parts(victim["role"])
        )  # fmt: skip

    def recover(self, is_back):
        """Until the part is back, and a further step is done."""
        if not self.wait(is_back):
            return False
        done = self.steps()
        return self.wait(lambda: self.steps() > done)

    def finish(self):
        self.wait(lambda: False, timeout=600)
        wait_until(lambda: not any(map(is_running, self._seen)), timeout=30)
        audit(self.run.path, self._tasks, self._accepted, self._notes)


def main(kills=56, seed=0):
    chance, times, done = random.Random(seed), defaultdict(list), defaultdict(int)
    roles = (role for _ in itertools.count() for role in chance.sample(ROLES, len(ROLES)))
    for runs, shape in enumerate(itertools.cycle(SHAPES), 1):
        folder = Path(tempfile.mkdtemp(prefix="agl-chaos-"))
        print(f"Run {runs}, in {folder}: {' '.join(shape)}", flush=True)
        with Ordeal(folder, write_tiny_model(folder / "model"), 60, shape) as ordeal:
            ordeal.wait(lambda: ordeal.steps() > 0)
            for _ in range(min(2 * len(ROLES), kills - sum(done.values()))):
                moment = time.monotonic() + chance.uniform(0, 2)
                if not ordeal.wait(lambda moment=moment: time.monotonic() > moment) or ordeal.steps() > 54:
                    break
                role, began = next(roles), time.monotonic()
                if not (is_back := ordeal.kill(role, chance)):
                    continue
                done[role] += 1
                if chance.random() < 0.15:  # the next comes during the recovery
                    print(f"  {role}", flush=True)
                elif ordeal.recover(is_back):
                    times[role].append(time.monotonic() - began)
                    print(f"  {role}: {times[role][-1]:.1f} s", flush=True)
            ordeal.finish()
        shutil.rmtree(folder)
        if sum(done.values()) >= kills:
            break
    seconds = {role: [round(pick(each), 1) for pick in (statistics.median, max)] for role, each in times.items()}
    print(json.dumps({"runs": runs, "kills": done, "recovery_s_median_and_max": seconds}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
