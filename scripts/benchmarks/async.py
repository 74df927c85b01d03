"""Trained groups a minute at staleness 4, over those of the synchronous loop. Tools take from 0.1 to 20 s."""

import asyncio
import json
import math
import random
import tempfile
from pathlib import Path

import aiohttp

import agl_ray as agl
from tests.support.models import write_tiny_model
from tests.support.runs import read_lines

GROUPS, GROUP_SIZE, IN_FLIGHT = 16, 4, 64
STALENESS = 4


@agl.rollout
async def agent(task, llm):
    """A call, a tool, and another call."""
    messages = [{"role": "user", "content": str(task)}]
    async with aiohttp.ClientSession() as session:

        async def ask() -> str:
            body = {"model": llm.model, "messages": messages}
            async with session.post(f"{llm.endpoint}/chat/completions", json=body, raise_for_status=True) as response:
                messages.append((await response.json())["choices"][0]["message"])
            return messages[-1]["content"] or ""

        await ask()
        await asyncio.sleep(math.exp(random.uniform(math.log(0.1), math.log(20))))
        messages.append({"role": "user", "content": "The tool is done."})
        return sum(map(str.isalpha, await ask()))


def measure(model: Path, run: Path, staleness: int, steps: int) -> dict:
    config = {
        "model": {"name": str(model), "precision": "fp32"},
        "algorithm": {"group_size": GROUP_SIZE},
        "train": {"steps": steps, "batch_size": GROUPS, "max_staleness": staleness, "save_every": 0},
        "sampler": {"max_tokens": 6},
        "rollout": {"workers": 1, "concurrency": IN_FLIGHT},
        "run": {"dir": str(run)},
    }
    agl.Trainer(algorithm=agl.GRPO(config)).fit(agent, list(range(steps * GROUPS)))
    done = read_lines(run / "metrics.jsonl")
    return {
        "groups_a_minute": round(60 * GROUPS * steps / sum(step["time/step_s"] for step in done), 1),
        "stale_groups": sum(step.get("groups/stale", 0) for step in done),
        "most_staleness": max(step["staleness/max"] for step in done),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder, "model"))
        sync, overlapped = (
            measure(model, Path(folder, "sync"), 0, 6),
            measure(model, Path(folder, "async"), STALENESS, 30),
        )
    ratio = round(overlapped["groups_a_minute"] / sync["groups_a_minute"], 2)
    print(json.dumps({"ratio": ratio, "sync": sync, "async": overlapped}))


if __name__ == "__main__":
    main()
