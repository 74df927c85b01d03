"""A learner's step on 8 episodes of 6 screenshots, with SmolVLM: as trees, and as one row a call.

As in any group, the episodes begin on the same screen, and here all their later ones differ. `ratio` is against rows
that each encode their own images. `cached_ratio` is against rows that share our cache of features. `apart_ratio` is
`ratio` for episodes with no screen in common, which cost the rows the same.
"""

import json
import time
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from agl_ray.model.files import model_folder
from agl_ray.training.learner.pack_images import PackImages
from agl_ray.training.learner.sharding import Rank
from agl_ray.types.calls import Call
from agl_ray.types.training import Credit, Trajectory
from recipes.screen.screens import Screen, draw_screens
from tests.support.configs import learner_of, load_config
from tests.support.seeing import Prompts

CONFIG, EPISODES, TURNS = "configs/screen.yaml", 8, 6
REQUEST = "Click the red button. What is its label?<end_of_utterance>\nAssistant:"


def episode(prompts: Prompts, screens: list[Screen]) -> list[Call]:
    calls, before = [], prompts.ids("<|im_start|>")
    for screen in screens:
        prompt = np.concatenate([before, prompts.ids("User:", screen.url, REQUEST)])
        reply = prompts.ids(f" {screen.target}.<end_of_utterance>")
        calls.append(Call(prompt, reply, np.full(len(reply), -1, np.float32), 1.0, 0, "stop"))
        before = np.concatenate([prompt, reply, prompts.ids("\n")])
    return calls


def timed_step(prompts: Prompts, rollouts: list[list[Call]], packing: str) -> dict[str, float]:
    learner = learner_of(load_config(CONFIG, [f"learner.packing={packing}"]), Rank())
    trajectories = {
        str(number): Trajectory(str(number), calls, images=prompts.by_id(calls[-1].prompt_ids))
        for number, calls in enumerate(rollouts)
    }
    learner.learn(
        {"0": replace(trajectories["0"], calls=rollouts[0][:1])}, [{"0": Credit(1.0, 1.0)}]
    )  # the first step is slower
    began = time.perf_counter()
    metrics = learner.learn(trajectories, [dict.fromkeys(trajectories, Credit(1.0, 1.0))])
    return {"s": time.perf_counter() - began, "tokens": metrics["tokens/computed"], "images": metrics["images/encoded"]}


def without_cache(images: PackImages, pack, own_part, decoder_inputs=PackImages.decoder_inputs):
    """Encodes the images of each row, before the pass uses them."""
    for sample in pack.targets.samples:
        for image_id, url in sample.images.items():
            images.frozen_features.pop(image_id, None)
            images._frozen(image_id, url)
    return decoder_inputs(images, pack, own_part)


def main() -> None:
    config = load_config(CONFIG)
    prompts = Prompts(model_folder(config.model.name), **config.images.processor)
    screens = [draw_screens(seed, TURNS) for seed in range(EPISODES)]
    group = [episode(prompts, [screens[0][0], *own[1:]]) for own in screens]
    rows = [[call] for calls in group for call in calls]  # turns merge only within a rollout
    ways = {
        "tree": timed_step(prompts, group, "tree"),
        "apart": timed_step(prompts, [episode(prompts, own) for own in screens], "tree"),
        "cached_rows": timed_step(prompts, rows, "flat"),
    }
    with patch.object(PackImages, "decoder_inputs", without_cache):
        ways["rows"] = timed_step(prompts, rows, "flat")
    pairs = {"ratio": ("rows", "tree"), "cached_ratio": ("cached_rows", "tree"), "apart_ratio": ("rows", "apart")}
    ratios = {key: ways[theirs]["s"] / ways[ours]["s"] for key, (theirs, ours) in pairs.items()}
    figures = {f"{way}_{name}": value for way, each in ways.items() for name, value in each.items()}
    print(json.dumps({name: round(value, 2) for name, value in (ratios | figures).items()}))


if __name__ == "__main__":
    main()
