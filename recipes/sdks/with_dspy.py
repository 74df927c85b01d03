"""DSPy, which speaks chat completions. Its ReAct describes the tools in the prompt, and reads calls from the text."""

import dspy

import agl_ray as agl


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


@agl.rollout
def solve(task: dict, llm: agl.LLM) -> float:
    # With its cache on, the rollouts of a group would all get one reply, and only the first would be recorded.
    model = dspy.LM(f"openai/{llm.model}", api_base=llm.endpoint, api_key=llm.api_key, cache=False)
    with dspy.context(lm=model):  # not dspy.configure: rollouts share a process, and each has its own endpoint
        result = dspy.ReAct("question -> answer", tools=[add], max_iters=4)(question=task["question"])
    return float(task["answer"] in result.answer)
