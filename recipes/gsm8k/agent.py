import re
from decimal import Decimal

from openai import AsyncOpenAI

import agl_ray as agl

INSTRUCTION = "Work it out step by step. End with a line of the form `#### <number>`."


def final_number(text: str) -> Decimal | None:
    """The number after the last `####`, which is also how GSM8K marks its own answers."""
    numbers = re.findall(r"####\s*\$?(-?\d[\d,]*(?:\.\d+)?)", text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


@agl.rollout
async def solve(task: dict[str, str], llm: agl.LLM) -> float:
    expected = final_number(task["answer"])
    if expected is None:
        raise ValueError("The task's `answer` must end with `#### <number>`.")
    async with AsyncOpenAI(base_url=llm.endpoint, api_key="dummy") as client:
        response = await client.chat.completions.create(
            model=llm.model, messages=[{"role": "user", "content": f"{task['question']}\n\n{INSTRUCTION}"}]
        )
    return float(final_number(response.choices[0].message.content or "") == expected)
