"""An agent for the curriculum's benchmark. Three of four training tasks are far too hard, and none in validation."""

from reasoning_gym import create_dataset

from agl_ray.config.sources import FIRST_HELD_OUT_SEED
from agl_ray.contrib import ReasoningGymAgent

PROMPT = {"system_prompt": "Reply with the answer alone."}


class MostlyHopeless(ReasoningGymAgent):
    def __init__(self):
        super().__init__({"name": "word_sorting", "options": {"min_words": 2, "max_words": 2}} | PROMPT)
        self.hopeless = ReasoningGymAgent({"name": "products", "options": {"min_digits": 4}} | PROMPT)

    async def rollout_async(self, task, resources, rollout):
        return await (self.hopeless if is_hopeless(task["seed"]) else super()).rollout_async(task, resources, rollout)

    def question(self, seed):
        config = (self.hopeless if is_hopeless(seed) else self).config
        return create_dataset(config.name, size=1, seed=seed, **config.options)[0]["question"]


def is_hopeless(seed):
    return seed % 4 and seed < FIRST_HELD_OUT_SEED


agent = MostlyHopeless()
