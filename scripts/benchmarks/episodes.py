"""A many-turn task for benchmarks: a briefing of its own for each task, then one question a turn."""

import json
import random
from pathlib import Path

from openai import AsyncOpenAI

import agl_ray as agl

TURNS, GROUP_SIZE, REPLY_TOKENS, BRIEFING_TOKENS = 8, 8, 24, 600
_THINGS = ("lamp", "key", "rope", "map", "coin", "knife", "book", "cup", "bell", "flute", "ring", "candle")
_COLOURS = ("red", "green", "blue", "black", "white", "yellow")
_TOKENS_A_FACT = 10


def briefing(task: int, tokens: int = BRIEFING_TOKENS) -> str:
    chance = random.Random(task)
    facts = (
        f"Room {chance.randrange(100, 1000)} holds a {chance.choice(_COLOURS)} {chance.choice(_THINGS)}."
        for _ in range(tokens // _TOKENS_A_FACT)
    )
    return " ".join(facts) + " Guide me through this house. Where do I start?"


def observation(task: int, turn: int) -> str:
    return f"I now look for the {random.Random(f'{task} {turn}').choice(_THINGS)}. Where do I go?"


def reward(replies: list[str]) -> float:
    """It differs within nearly every group, so that no rollout is skipped for its zero advantage."""
    text = "".join(replies)
    return sum(map(str.isdigit, text)) / 100 + len(text) / 1e5


@agl.rollout
async def guide(task: dict, llm: agl.LLM) -> float:
    number, replies = task["number"], []
    messages = [{"role": "user", "content": briefing(number, task["briefing"])}]
    async with AsyncOpenAI(base_url=llm.endpoint, api_key=llm.api_key, timeout=3600) as client:
        for turn in range(task["turns"]):
            response = await client.chat.completions.create(model=llm.model, messages=messages)
            replies.append(response.choices[0].message.content or "")
            messages.append({"role": "assistant", "content": replies[-1]})
            messages.append({"role": "user", "content": observation(number, turn)})
    return reward(replies)


def write_config(folder: Path, groups: int, turns: int = TURNS, briefing: int = BRIEFING_TOKENS) -> str:
    """For one step."""
    tasks = [{"number": number, "turns": turns, "briefing": briefing} for number in range(groups)]
    (folder / "tasks.json").write_text(json.dumps(tasks))
    config = {
        "agent": f"{__file__}:guide",
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"train": "tasks.json"},
        "algorithm": {"group_size": GROUP_SIZE},
        "train": {"steps": 1, "batch_size": groups, "lr": 1e-5},
        "sampler": {"max_tokens": REPLY_TOKENS},
        "rollout": {"workers": 1, "concurrency": groups * GROUP_SIZE},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return str(folder / "config.yaml")
