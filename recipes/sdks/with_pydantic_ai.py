"""Pydantic AI, here with its model for chat completions."""

from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import agl_ray as agl


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


@agl.rollout
async def solve(task: dict, llm: agl.LLM) -> float:
    async with AsyncOpenAI(base_url=llm.endpoint, api_key=llm.api_key) as client:
        model = OpenAIChatModel(llm.model, provider=OpenAIProvider(openai_client=client))
        result = await Agent(model, tools=[add]).run(task["question"])
    return float(task["answer"] in result.output)
