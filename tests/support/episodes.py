"""One attempt on the real proxy and store, with the stock clients."""

from contextlib import asynccontextmanager

import anthropic
import openai

from agl_ray.config.schema import SamplerConfig
from agl_ray.llm_proxy.recorder import Recorder
from agl_ray.llm_proxy.routes import Endpoint, proxy_app
from agl_ray.model.chat import ChatCodec
from agl_ray.types import RolloutConfig
from agl_ray.types.calls import Reply
from tests.support.local import generate_with, local_replica, serving
from tests.support.models import END

HELLO = [{"role": "user", "content": "hello there"}]


class Episode:
    """One attempt, and a client for it."""

    def __init__(self, store, rollout, url):
        self.store, self.ids = store, (rollout.rollout_id, rollout.attempt.attempt_id)
        self.root, self.url = url, "{}/rollout/{}/attempt/{}/v1".format(url, *self.ids)
        self.client = openai.AsyncOpenAI(base_url=self.url, api_key="dummy", max_retries=0)
        self.anthropic = anthropic.AsyncAnthropic(base_url=self.url, api_key="dummy", max_retries=0)

    async def chat(self, messages=HELLO, **options):
        return await self.client.chat.completions.create(model="any", messages=messages, **options)

    async def converse(self, *questions, edit=lambda text: text):
        messages, sent = [], []
        for question in questions:
            messages.append({"role": "user", "content": question})
            sent.append(list(messages))
            text = (await self.chat(messages)).choices[0].message.content
            messages.append({"role": "assistant", "content": edit(text)})
        return sent

    async def calls(self):
        return await self.store.get_calls(*self.ids)

    async def notices(self):
        return {notice.code: notice.count for notice in await self.store.get_notices("run", 1, "train")}


@asynccontextmanager
async def start_episode(store, folder, generate=None, timeout=None, roles=None, image_hosts=(), **settings):
    config = SamplerConfig(**{"max_tokens": 10} | settings)
    codec = ChatCodec(folder, config.max_context)
    recorder = Recorder(store, "run", codec, generate or generate_with(local_replica(folder)), config, "tiny", roles)
    await store.open_batch("run", 1, "train", ["task"], 1, RolloutConfig(timeout_seconds=timeout), 0)
    async with serving(proxy_app(Endpoint(recorder, image_hosts=image_hosts), config.max_calls)) as url:
        episode = Episode(store, await store.dequeue_rollout(), url)
        async with episode.client, episode.anthropic:
            yield episode


def scripted(*replies):
    queue = list(replies)

    async def generate(prompt, sampling, weights, group, on_tokens=None):
        ids = queue.pop(0)
        reply = Reply(ids, [-1.0] * len(ids), "stop" if ids[-1] == END else "length")
        if on_tokens:
            for place, token in enumerate(ids, 1):
                on_tokens(Reply([token], [-1.0], reply.finish_reason if place == len(ids) else "length"))
        return reply, 0

    return generate


def saying(tokenizer, *texts):
    """An engine that says each text in turn, and ends its turn."""
    return scripted(*([*tokenizer.encode(text, add_special_tokens=False), END] for text in texts))


def whole(record):
    return [*record.call.prompt_ids, *record.call.output_ids]
