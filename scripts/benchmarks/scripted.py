"""Puts an engine that answers at once into the replicas of this process's runs. All else is real."""

import asyncio
import sys
from collections import deque
from collections.abc import Callable

import torch
from ray import cloudpickle

from agl_ray.model import broadcast
from agl_ray.training.backends.ray import sampler
from agl_ray.training.sampler import Replica
from agl_ray.types.calls import Channel, Reply, Sampling


def script_engine(reply_ids: Callable[[Sampling], list[int]]) -> None:
    class InstantEngine:
        def __init__(self, settings):
            self.notices, self.seconds = [], {}

        async def generate(self, prompt, sampling, on_tokens=None):
            ids = reply_ids(sampling)
            reply = Reply(ids, [-1.0] * len(ids), "stop")
            if on_tokens:
                on_tokens(reply)
            return reply

        async def load(self, source, version=0):
            if isinstance(source, Channel):  # the learner waits until its weights are taken
                await asyncio.to_thread(deque, broadcast.receive(source, torch.device("cpu")), 0)

        async def sleep(self, keep_weights=False):
            pass

        def check_health(self):
            pass

    sampler.start_replica = lambda settings, fetch, ask: Replica(
        InstantEngine(settings), settings.model, fetch, ask_for_weights=ask
    )
    for module in (sampler, sys.modules[__name__]):  # so that a replica's process gets the replacement
        cloudpickle.register_pickle_by_value(module)
