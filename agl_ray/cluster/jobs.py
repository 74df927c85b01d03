"""Where a run lives when it was started by `ray job submit` or over `ray://`."""

import os
from pathlib import Path

HOSTED = "AGL_RAY_HOSTED"  # set in the actor that drives a client's run


def lasting_folder(run_dir: str) -> Path:
    """`run.dir` as an absolute path. In a job it goes under HOME, since the uploaded folder is deleted."""
    uploaded = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and "working_dir_files" in Path.cwd().parts
    base = Path.home() / "agl-ray" if uploaded or HOSTED in os.environ else Path.cwd()
    return (base / os.path.expanduser(run_dir)).resolve()  # noqa: PTH111 (never raises)
