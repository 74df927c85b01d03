"""A maths agent with a calculator. A task is {"question": ..., "answer": "... #### 42"}, as in GSM8K."""

import ast
import operator
import re
from fractions import Fraction

from openai import AsyncOpenAI

import agl_ray as agl

SYSTEM = "Solve the problem. To use a calculator, write <<12 * 3>> and wait for it. End with #### and the number."
MAX_TURNS = 6
NUMBER = r"-?\d[\d,]{0,30}(?:\.\d{1,30})?"
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


@agl.rollout
async def solve(task: dict[str, str], llm: agl.LLM) -> float:
    expected = final_number(str(task["answer"]))
    if expected is None:
        raise ValueError("The task's `answer` must end with a number.")
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task["question"]}]
    async with AsyncOpenAI(base_url=llm.endpoint, api_key="dummy") as client:
        for _ in range(MAX_TURNS):
            response = await client.chat.completions.create(model=llm.model, messages=messages, stop=[">>"])
            reply = response.choices[0].message.content or ""
            _, asked, expression = reply.rpartition("<<")
            if not asked or "####" in reply:
                return float(final_number(reply) == expected)
            messages.append({"role": "assistant", "content": f"{reply}>>"})
            messages.append({"role": "user", "content": calculate(expression.partition("=")[0])})
    return 0.0


def final_number(text: str) -> Fraction | None:
    """The number after the last `####`, or else the last number."""
    numbers = re.findall(rf"####\s*\$?({NUMBER})", text) or re.findall(NUMBER, text)
    return Fraction(numbers[-1].replace(",", "")) if numbers else None


def calculate(expression: str) -> str:
    """The model's text is parsed, never run."""

    def value(node: ast.expr) -> float:
        match node:
            case ast.Constant(value=int() | float() as number):
                return number
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -value(operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
                return OPERATORS[type(op)](value(left), value(right))
        raise ValueError

    try:
        if len(expression) > 200:
            raise ValueError
        return f"{value(ast.parse(re.sub('[$,]', '', expression).strip(), mode='eval').body):.12g}"
    except (SyntaxError, ValueError, ArithmeticError):
        return "Error: use only numbers, brackets and + - * /, and do not divide by 0."
