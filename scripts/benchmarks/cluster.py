"""A large cluster's load on the store, the proxy and the planner, beside a tenth of it.

A real run samples one batch of long episodes from a scripted engine. `ratio` is the store's calls a second at full size
over those at a tenth. With an argument, that is the number of episodes at full size.
"""

import asyncio
import json
import multiprocessing
import pickle
import random
import resource
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import aiohttp
import psutil
from figures import report

import agl_ray as agl
from agl_ray.runs.folder import RunFolder

EPISODES, GROUP_SIZE, TURNS, CONTEXT, REPLY_TOKENS, RANKS = 2000, 8, 30, 32768, 256, 64
WORDS = ["the", "of", "and", "to", "in", "that", "is", "for", "it", "with", "as", "was", "on", "be", "by", "at"]
OBSERVATION_TOKENS = CONTEXT // TURNS - REPLY_TOKENS - 16  # less the template's own


@agl.rollout
async def agent(task, llm):
    messages, chance = [], random.Random(task)  # the first observation is the group's
    async with aiohttp.ClientSession(raise_for_status=True, timeout=aiohttp.ClientTimeout()) as session:
        for _ in range(TURNS):
            messages.append({"role": "user", "content": " ".join(chance.choices(WORDS, k=OBSERVATION_TOKENS))})
            body = {"model": llm.model, "messages": messages}
            async with session.post(f"{llm.endpoint}/chat/completions", json=body) as response:
                messages.append((await response.json())["choices"][0]["message"])
            chance.seed(messages[-1]["content"])
    return 0.0  # so that the run's own learner has nothing to compute


def write_model(folder: Path) -> list[int]:
    """A tiny one with a real tokenizer. Returns the ids of some words."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    from agl_ray.model.files import model_folder

    tokenizer = AutoTokenizer.from_pretrained(model_folder("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=CONTEXT, eos_token_id=2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer.encode("".join(f" {word}" for word in WORDS))


def watch_memory(run: RunFolder, peaks: dict[str, float], is_over: threading.Event) -> None:
    while not is_over.wait(2):
        for entry in (each for each in run.processes() if each["role"] in ("store", "proxy")):
            with suppress(psutil.Error):
                memory, key = psutil.Process(entry["pid"]).memory_info(), f"{entry['role']}_gib"
                peaks[key] = max(peaks.get(key, 0), (memory.rss - memory.shared) / 2**30)


def sample(folder: Path, episodes: int) -> dict[str, float]:
    config = {
        "model": {"name": str(folder.with_name("model")), "precision": "fp32"},
        "algorithm": {"group_size": GROUP_SIZE},
        "train": {"steps": 1, "batch_size": episodes // GROUP_SIZE},
        "rollout": {"workers": 2, "concurrency": episodes // 2, "timeout_s": 7200},
        "run": {"dir": str(folder)},
    }
    run, peaks, is_over = RunFolder(folder), {}, threading.Event()
    threading.Thread(target=watch_memory, args=(run, peaks, is_over), daemon=True).start()
    agl.Trainer(algorithm=agl.GRPO(config)).fit(agent, list(range(episodes // GROUP_SIZE)))
    is_over.set()
    (step,), calls = run.logged_steps(), episodes * TURNS
    assert (step["rollouts/succeeded"], step["rollouts/retried"]) == (episodes, 0), step
    return {"store_calls_s": calls / step["time/store_s"], "all_calls_s": calls / step["time/sample_s"], **peaks}


def save_batch(folder: Path) -> None:
    """As the workers would hand it to the learner."""
    from agl_ray.store import SqliteLightningStore

    with closing(SqliteLightningStore(folder / "store.db")) as store:
        names = [each.rollout_id for each in asyncio.run(store.query_rollouts())]
        (folder / "batch").write_bytes(pickle.dumps(asyncio.run(store.get_trajectories(names))))


def plan(folder: Path) -> dict[str, float]:
    """What rank 0 does: it plans for all, and builds its own packs. It has a fresh process, to measure its peak."""
    from agl_ray.training.rl.planning import Planner
    from agl_ray.training.rl.samples import samples_of
    from agl_ray.types.training import Credit

    with (folder / "batch").open("rb") as file:
        trajectories, began = pickle.load(file), time.perf_counter()
    samples = samples_of(trajectories, dict.fromkeys(trajectories, Credit(1.0, 1.0)))
    planner = Planner(samples, tree=True)
    plans = [planner.plan(size * CONTEXT, RANKS) for size in (1, 2, 4)][0]  # noqa: RUF015 (it compares three sizes)
    for each in plans[0]:
        each.build(samples)
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return {
        "planning_s": time.perf_counter() - began,
        "planning_gib": int(peak.split()[1]) / 2**20,
        "longest_call": max(each.length for each in samples),
        "tokens": sum(each.nodes for of_rank in plans for each in of_rank),
    }


def main(episodes: int) -> None:
    from scripted import script_engine

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    figures = {}
    with tempfile.TemporaryDirectory(dir=".") as name:  # here, since /tmp may be in memory
        ids = write_model(Path(name, "model").absolute())
        script_engine(lambda each: [*random.Random(each.seed).choices(ids, k=REPLY_TOKENS - 1), each.stop_ids[0]])
        for size, count in (("tenth", episodes // 10), ("full", episodes)):
            measured = sample(folder := Path(name, size).absolute(), count)
            save_batch(folder)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                measured |= fresh.submit(plan, folder).result()
            figures[size] = {key: round(value, 2) for key, value in measured.items()}
            print(size, json.dumps(figures[size]), flush=True)
    report(figures["full"]["store_calls_s"] / figures["tenth"]["store_calls_s"], **figures)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else EPISODES)
