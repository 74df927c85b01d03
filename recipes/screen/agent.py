"""Clicks the red button on each of three screens. Every turn carries all the earlier screenshots."""

from openai import AsyncOpenAI
from screens import Screen, draw_screens

import agl_ray as agl

TURNS = 3
REQUEST = "Click the red button. What is its label?"


async def play(screens: list[Screen], llm: agl.LLM) -> float:
    """Returns the share of clicks that hit the target."""
    messages, hits = [], 0
    async with AsyncOpenAI(base_url=llm.endpoint, api_key=llm.api_key) as client:
        for screen in screens:
            screenshot = {"type": "image_url", "image_url": {"url": screen.url}}
            messages.append({"role": "user", "content": [screenshot, {"type": "text", "text": REQUEST}]})
            response = await client.chat.completions.create(model=llm.model, messages=messages)
            reply = response.choices[0].message.content or ""
            messages.append({"role": "assistant", "content": reply})
            hits += reply.strip(" .").lower() == screen.target.lower()
    return hits / len(screens)


@agl.rollout
async def click(task: dict, llm: agl.LLM) -> float:
    return await play(draw_screens(task["seed"], TURNS), llm)


@agl.rollout
async def click_on_shuffled(task: dict, llm: agl.LLM) -> float:
    """The same targets with the screenshots of another task. A model that really looks falls to chance."""
    own, others = draw_screens(task["seed"], TURNS), draw_screens(task["seed"] + 1, TURNS)
    return await play([Screen(other.url, screen.target) for screen, other in zip(own, others, strict=True)], llm)
