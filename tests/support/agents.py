"""Agents for the tiny model."""

import functools
import json
import os
import random
import re
import signal
import subprocess
import time
from pathlib import Path

from openai import AsyncOpenAI, OpenAI

import agl_ray as agl


@functools.cache
def _client():
    return OpenAI(api_key="dummy")


def ask(llm, text, image=None):
    client = _client().with_options(base_url=llm.endpoint)
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": text}] if image else str(text)
    reply = client.chat.completions.create(model=llm.model, messages=[{"role": "user", "content": content}])
    return reply.choices[0].message.content


def share_of_letters(text):
    return sum(char.isascii() and char.isalpha() for char in text) / max(len(text), 1)


@agl.rollout
def letters(task, llm):
    return share_of_letters(ask(llm, task))


class TwoTurns(agl.LitAgent):
    async def rollout_async(self, task, resources, rollout):
        llm, self.messages = resources["main_llm"], [{"role": "user", "content": str(task)}]
        async with AsyncOpenAI(base_url=llm.endpoint, api_key="dummy") as client:
            for _ in range(2):
                reply = await client.chat.completions.create(model=llm.model, messages=self.messages)
                self.messages += [reply.choices[0].message, {"role": "user", "content": "Go on."}]
        agl.emit_reward(share_of_letters(self.messages[1].content + self.messages[3].content))


@agl.rollout
def broken(task, llm):
    return {"known": 1.0}["misspelt"]


@agl.rollout
def with_mishaps(task, llm, rollout):
    """On its first attempt at these tasks, it takes its own worker down or never returns."""
    reward = letters(task, llm)
    if rollout.attempt.sequence_id == 1 and task == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if rollout.attempt.sequence_id == 1 and task == "hang":
        time.sleep(3600)
    return reward


@agl.rollout
def waits_with_a_child(task, llm, rollout):
    """While the file that `task` names exists, a training rollout starts a process, notes its pid there and waits."""
    if rollout.mode == "train" and Path(task).exists():
        child = subprocess.Popen(["sleep", "3600"])
        with Path(task).open("a") as file:
            print(child.pid, file=file)
        child.wait()
    return letters("hello", llm)


@agl.rollout
def witness(task, llm, rollout):
    return _witness(task, llm, rollout, [None, None])


@agl.rollout
def seeing_witness(task, llm, rollout):
    from recipes.screen.screens import draw_screens

    return _witness(task, llm, rollout, [{"url": screen.url} for screen in draw_screens(task["number"], 2)])


def _witness(task, llm, rollout, images):
    """Two turns. It notes each reply that it reads in the file `task["notes"]`, apart from anything of the run's."""
    replies = []
    for turn, image in enumerate(images):
        replies.append(ask(llm, f"{task['number']} {turn}", image))
        with Path(task["notes"]).open("a") as file:
            file.write(json.dumps([rollout.rollout_id, rollout.attempt.attempt_id, replies[-1]]) + "\n")
        time.sleep(random.Random(f"{task['number']}/{turn}").random() ** 4)
    return share_of_letters("".join(replies))


@agl.rollout
def with_a_customer(task, llm):
    reward = letters(task, llm)
    ask(llm.model_copy(update={"model": "customer"}), task)
    return reward


@agl.rollout
def strict_parser(task, llm):
    """Has no code for a wrong reply: whatever it cannot parse raises."""
    reply = ask(llm, f"Let's play a game. Say you are {task}.").lower()
    name = re.search(r"i(?: am|'m) (.+)", reply)[1]
    return float(name.startswith(task))
