"""Runs the agent on one question, with the model that `agl host` serves: ask.py DATABASE QUESTION"""

import sys

from agent import answer
from langchain_openai import ChatOpenAI

model = ChatOpenAI(base_url="http://127.0.0.1:8000/v1", api_key="any", model="any")
print(answer(model, *sys.argv[1:]))
