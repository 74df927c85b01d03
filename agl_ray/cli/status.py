"""`agl status`. It reads only the run folder, so it needs no Ray."""

from pathlib import Path
from typing import Any

from agl_ray.loop.run_folder import RunFolder, read_json


def read_status(path: Path) -> dict[str, Any]:
    run = RunFolder.existing(path)
    live, summary = run.is_live(), read_json(run.summary)
    state = summary.get("state", "running")
    processes = run.processes() if live else []
    return {
        "state": "running" if live else "interrupted" if state == "running" else state,  # the last if it was killed
        "step": summary.get("steps", 0),
        "proxy_url": run.url_of("proxy") if live else None,
        "store_url": run.store_url() or (run.url_of("store") if live else None),
        "processes": [{key: process[key] for key in ("role", "pid", "node")} for process in processes],
    }


def describe(status: dict[str, Any]) -> str:
    lines = [f"{key:<10} {value}" for key, value in status.items() if key != "processes" and value is not None]
    return "\n".join(lines + ["{role:<10} pid {pid} on {node}".format(**process) for process in status["processes"]])
