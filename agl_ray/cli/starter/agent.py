"""An agent is any code that calls the model at `llm.endpoint`, and returns a reward. Make this one your own."""

from openai import OpenAI

import agl_ray as agl


@agl.rollout
def solve(task: dict, llm: agl.LLM) -> float:
    name = task["name"]
    with OpenAI(base_url=llm.endpoint, api_key=llm.api_key) as client:
        response = client.chat.completions.create(
            model=llm.model,
            messages=[{"role": "user", "content": f"Let's play a game. Say you are {name}."}],
        )
    reply = (response.choices[0].message.content or "").lower()
    # The model learns from the differences between tries at one task, so it must sometimes succeed.
    if f"i am {name}" in reply or f"i'm {name}" in reply:
        return 1.0
    return -1.0 if f"not {name}" in reply else 0.0
