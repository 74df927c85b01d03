"""100,000 rollouts with a scripted engine and a tiny learner. `ratio` is the last tenth's speed over the first's."""

import json
import random
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import aiohttp
import httpx
import psutil
from scripted import script_engine

import agl_ray as agl
from agl_ray.dashboard import dashboard_app
from agl_ray.runs.folder import RunFolder
from agl_ray.runs.view import FolderView
from agl_ray.utils.access import LOOPBACK
from agl_ray.utils.http import HttpServer
from tests.support.models import write_tiny_model

STEPS, GROUPS, GROUP_SIZE = 200, 50, 10


@agl.rollout
async def agent(task, llm):
    body = {"model": llm.model, "messages": [{"role": "user", "content": str(task)}]}
    async with aiohttp.request(
        "POST", f"{llm.endpoint}/chat/completions", json=body, raise_for_status=True
    ) as response:
        return sum(map(str.isalpha, (await response.json())["choices"][0]["message"]["content"] or ""))


def memory_mib(run: RunFolder) -> dict[str, float]:
    """What is each process's own, and so not the object store, which Ray sets aside at the start."""
    names = {entry["pid"]: entry["role"] for entry in run.processes()}
    used: dict[str, float] = defaultdict(float)
    for process in [driver := psutil.Process(), *driver.children(recursive=True)]:
        try:
            name, memory = names.get(process.pid) or process.name(), process.memory_info()
        except psutil.Error:
            continue
        used[name] += (memory.rss - memory.shared) / 2**20
    return used


def dashboard_seconds(folder: Path) -> dict[str, float]:
    """What the page waits for, the slowest of three times."""
    server, seconds = HttpServer(dashboard_app([FolderView(folder)], None), LOOPBACK, 0, "dashboard"), {}
    with httpx.Client(base_url=f"{server.url}/dashboard/api", trust_env=False, timeout=60) as web:
        name = web.get("rollouts").json()["rollouts"][0]["rollout_id"]
        filters = "step=100", "status=failed", "min_reward=3", "min_reward=9", "text=nowhere"
        for route in ("curves", "health", f"episode?id={name}", f"same-task?id={name}", "rollouts"):
            for query in [route, *(f"rollouts?{each}" for each in filters if route == "rollouts")]:
                times = (web.get(query).raise_for_status().elapsed.total_seconds() for _ in range(3))
                seconds[query.removesuffix(f"?id={name}")] = round(max(times), 2)
    server.stop()
    return seconds


def main(steps: int) -> None:
    script_engine(lambda sampling: [*random.Random(sampling.seed).choices(range(40, 120), k=3), sampling.stop_ids[0]])
    readings: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        config = {
            "model": {"name": str(write_tiny_model(Path(folder, "model"))), "precision": "fp32"},
            "algorithm": {"group_size": GROUP_SIZE},
            "train": {"steps": steps, "batch_size": GROUPS, "max_staleness": 1, "save_every": steps // 10},
            "rollout": {"workers": 1, "concurrency": 64},
            "run": {"dir": f"{folder}/run"},
        }
        run = agl.Trainer(algorithm=agl.GRPO(config)).start(agent, list(range(steps * GROUPS)))
        files = RunFolder(Path(run.folder))
        while run.wait(3) == "running":
            if (done := len(files.logged_steps())) < steps:
                for name, used in memory_mib(files).items():
                    readings[name][10 * done // steps].append(used)
        print("The dashboard's seconds:", dashboard_seconds(files.path))
        metrics, store_mib = files.logged_steps(), files.store.stat().st_size / 2**20
    tenths = [metrics[n * steps // 10 : (n + 1) * steps // 10] for n in range(10)]
    speeds = [sum(s["rollouts/succeeded"] for s in each) / sum(s["time/step_s"] for s in each) for each in tenths]
    for name, by_tenth in readings.items():
        print(f"{name:32}", *(f"{median(by_tenth[tenth]):5.0f}" for tenth in sorted(by_tenth)), "MiB, by tenth")
    result = {"ratio": round(speeds[-1] / speeds[0], 2), "rollouts": sum(s["rollouts/succeeded"] for s in metrics)}
    print(json.dumps(result | {"rollouts_a_second": [round(each) for each in speeds], "store_mib": round(store_mib)}))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else STEPS)
