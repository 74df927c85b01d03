"""Chat calls a second with an instant engine: our proxy, recording on disk, beside Agent Lightning 1.0's gateway."""

import asyncio
import itertools
import json
import resource
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import aiohttp
from proxy_servers import MODEL
from servers import server

from agl_ray.runs.view import FolderView
from agl_ray.swarm import SwarmClient

EPISODES, IN_FLIGHT, ROUNDS, SECONDS = 1000, 64, 3, 5
CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "Let's play a game. Say you are 42."}]}
Target = tuple[str, dict[str, str]]  # a base URL and headers


async def load(targets: list[Target], in_flight: int, seconds: float) -> tuple[int, float]:
    """The calls answered, and the time taken. Each caller makes at least one, and any refusal is an error."""
    turns, began = itertools.cycle(targets), time.perf_counter()

    async def caller(session: aiohttp.ClientSession) -> int:
        for count in itertools.count(1):
            url, headers = next(turns)
            async with session.post(f"{url}/chat/completions", json=CHAT, headers=headers) as response:
                assert (await response.json())["choices"][0]["message"]["content"]
            if time.perf_counter() - began > seconds:
                return count

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as session:
        answered = sum(await asyncio.gather(*(caller(session) for _ in range(in_flight))))
    return answered, time.perf_counter() - began


async def open_peers_rollouts(url: str, engine: str) -> list[Target]:
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        await session.post("/api/models", json=[{"model": MODEL, "endpoint": f"{engine}/v1"}])
        rollouts = await (await session.post("/api/rollouts", json=[{"input": 1}] * EPISODES)).json()
    return [(f"{url}/proxy/rollout/{each['rollout_id']}/attempt/0/mode/train/openai/v1", {}) for each in rollouts]


def query(run: Path, sql: str) -> list:
    with closing(sqlite3.connect(f"file:{run}/store.db?mode=ro", uri=True)) as db:
        return db.execute(sql).fetchall()


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    servers = [sys.executable, Path(__file__).absolute().with_name("proxy_servers.py")]
    gateway = [Path(".venv-agl-1/bin/python").absolute(), "-m", "agentlightning.server", "host=127.0.0.1"]
    with tempfile.TemporaryDirectory(dir=".") as folder, ExitStack() as stack:  # here, since /tmp may be in memory
        run = Path(folder, "run").absolute()
        ours = stack.enter_context(server(lambda port: [*servers, "ours", port, run]))
        engine = stack.enter_context(server(lambda port: [*servers, "engine", port]))
        quiet = [f"default_proxy.model_name={MODEL}", "hydra/job_logging=none"]
        peer = stack.enter_context(server(lambda port: [*gateway, *quiet, f"port={port}"], cwd=folder))

        client = SwarmClient(ours)
        episodes = [client.begin_episode()[1] for _ in range(EPISODES)]
        attempts, proxy = (
            query(run, "SELECT rollout_id, attempt_id FROM attempts"),
            FolderView(run).status()["proxy_url"],
        )
        sides = {
            "ours": [(f"{proxy}/rollout/{rollout}/attempt/{attempt}/v1", {}) for rollout, attempt in attempts],
            "swarm": [(each.base_url, {"Authorization": f"Bearer {each.api_key}"}) for each in episodes],
            "peer": asyncio.run(open_peers_rollouts(peer, engine)),
        }
        answered, _ = asyncio.run(load(sides["swarm"], EPISODES, 0))  # all at once
        rates: dict[str, list[float]] = {name: [] for name in sides}
        for _ in range(ROUNDS):
            for name, targets in sides.items():
                calls, seconds = asyncio.run(load(targets, IN_FLIGHT, SECONDS))
                rates[name].append(calls / seconds)
                answered += calls * (name != "peer")
            print(*(f"{name} {each[-1]:.0f}/s" for name, each in rates.items()), sep="  ", flush=True)
        ((recorded, with_calls),) = query(run, "SELECT count(*), count(DISTINCT rollout_id) FROM calls WHERE received")
    figures = {f"{name}_per_s": statistics.median(each) for name, each in rates.items()}
    figures |= {"open_episodes": with_calls, "calls": answered, "lost_calls": answered - recorded}
    ratios = {
        key: figures[f"{side}_per_s"] / figures["peer_per_s"]
        for key, side in (("ratio", "ours"), ("swarm_ratio", "swarm"))
    }
    print(json.dumps({name: round(value, 2) for name, value in (ratios | figures).items()}))
    sys.exit(answered != recorded)


if __name__ == "__main__":
    main()
