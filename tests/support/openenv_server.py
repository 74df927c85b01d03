"""A real OpenEnv server with one session: .venv-openenv/bin/python openenv_server.py PORT text|json"""

import sys
from typing import Literal

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Words(Action):
    text: str


class Move(Action):
    way: Literal["up", "down"]


class Seen(Observation):
    prompt: str
    left: int


class TwoSteps(Environment):
    """A step earns the length of the action's value."""

    state = State()

    def reset(self, seed=None, **options):
        self.left = 2
        return Seen(prompt=f"seed {seed}", left=self.left, metadata={"solution": "hidden"})

    def step(self, action, **options):
        self.left -= 1
        reward = len(action.text if isinstance(action, Words) else action.way)
        return Seen(prompt="again", left=self.left, reward=reward, done=not self.left)


app = create_fastapi_app(TwoSteps, {"text": Words, "json": Move}[sys.argv[2]], Seen)
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
