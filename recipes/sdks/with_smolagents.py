"""smolagents, which speaks chat completions. It forces a tool call in every turn, and ends with `final_answer`."""

from smolagents import LogLevel, OpenAIModel, ToolCallingAgent, tool

import agl_ray as agl


@tool
def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a + b


@agl.rollout
def solve(task: dict, llm: agl.LLM) -> float:
    model = OpenAIModel(llm.model, api_base=llm.endpoint, api_key=llm.api_key)
    with model.client:
        answer = ToolCallingAgent([add], model, max_steps=4, verbosity_level=LogLevel.OFF).run(task["question"])
    return float(task["answer"] in str(answer))
