"""The maths recipe's agent."""

import pytest

import agl_ray as agl
from recipes.gsm8k.agent import calculate, final_number, solve
from tests.support.upstream import upstream


@pytest.mark.parametrize(
    ("text", "number"),
    [("2+2=4\n#### 4, not 5", 4), ("#### 1\n#### $1,200.00.", 1200), ("It is -3.5 now.", -3.5), ("No idea.", None)],
)
def test_the_final_number(text, number):
    assert final_number(text) == number


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        (" (1,000 - 2) / -4", "-249.5"),
        ("0.1 + 0.2", "0.3"),
        ("9**9**9", "Error"),
        ("1/0", "Error"),
        ("exit()", "Error"),
    ],
)
def test_the_calculator(expression, result):
    assert calculate(expression).partition(":")[0] == result


@pytest.mark.anyio
async def test_the_calculators_result_goes_back_to_the_model():
    def reply(body):
        return "So <<6 * 7" if len(body["messages"]) == 2 else f"#### {body['messages'][-1]['content']}"

    with upstream(reply=reply) as server:
        llm = agl.LLM(endpoint=server.url, model="m")
        assert [await solve({"question": "?", "answer": f"#### {n}"}, llm) for n in (42, 41)] == [1, 0]
