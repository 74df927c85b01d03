"""One run that is killed at each boundary of a checkpoint in turn: python -m tests.support.boundaries MODEL FOLDER"""

import asyncio
import os
import shutil
import signal
import sys
from pathlib import Path

import torch.distributed.checkpoint as dcp
import transformers.models.llama.modeling_llama  # noqa: F401 (once, and not in every child)

from agl_ray.runs.checkpoints import Checkpoints
from agl_ray.training.step import Step
from tests.support import agents
from tests.support.fitting import fitter
from tests.support.local import LocalBackend

TASKS = list(range(18))
SETTINGS = ["train.steps=9", "train.batch_size=2", "train.save_every=1", "train.keep_checkpoints=1", "train.lr=1e-4"]
# The process dies as this is called, once `holds` for the arguments and a new checkpoint has been made.
BOUNDARIES = {
    "before the save": (LocalBackend, "save", None),
    "between model and optimiser": (dcp, "save", None),
    "before the weights are published": (LocalBackend, "publish", None),
    "before the step is committed": (Step, "commit", None),
    "before the manifest": (Checkpoints, "promote", None),
    "before the rename": (Checkpoints, "adopt", None),
    "before the old one is removed": (Checkpoints, "prune", None),
    "while it is removed": (shutil, "rmtree", lambda path, **_: Path(path, "checkpoint.json").exists()),
}


def die_at(owner, name, holds, checkpoints):
    real, began_at = getattr(owner, name), checkpoints.newest_step()

    def dying(*arguments, **options):
        if checkpoints.newest_step() > began_at and (holds is None or holds(*arguments, **options)):
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments, **options)

    setattr(owner, name, dying)


if __name__ == "__main__":
    model, folder = sys.argv[1], Path(sys.argv[2])
    for name, boundary in [*BOUNDARIES.items(), ("never", None)]:
        if not (child := os.fork()):
            if boundary:
                die_at(*boundary, Checkpoints(folder / "run/checkpoints"))
            asyncio.run(fitter(lambda: model, folder)(agents.letters, *SETTINGS, "train.max_staleness=1", tasks=TASKS))
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (-9 if boundary else 0), name
