"""The peer: TRL's `rollout_func`, generating as its own tool loop does, and training on one row an episode."""

import math
import sys
from pathlib import Path

from episodes import TURNS, briefing, observation, reward
from peer_trl import train

from tests.support.configs import load_config


def play(prompts, trainer):
    tokenizer, count = trainer.processing_class, len(prompts)
    starts = [tokenizer.apply_chat_template(each, add_generation_prompt=True, return_dict=False) for each in prompts]
    rests, sampled, replies = ([[] for _ in prompts] for _ in range(3))
    for turn in range(TURNS):
        rows = [start + rest for start, rest in zip(starts, rests, strict=True)]
        for row, ids in enumerate(trainer._generate_single_turn(rows, None, {}, count)[0]):
            replies[row].append(tokenizer.decode(ids, skip_special_tokens=True))
            closing = "" if ids[-1] == tokenizer.eos_token_id else "<|im_end|>"
            text = f"{closing}\n<|im_start|>user\n{observation(0, turn)}<|im_end|>\n<|im_start|>assistant\n"
            seen = tokenizer.encode(text, add_special_tokens=False) if turn < TURNS - 1 else []
            rests[row] += ids + seen
            sampled[row] += [1] * len(ids) + [0] * len(seen)
    return {"prompt_ids": starts, "completion_ids": rests, "logprobs": None, "env_mask": sampled, "replies": replies}


if __name__ == "__main__":
    file, seed, result = sys.argv[1:]
    rows = [{"prompt": [{"role": "user", "content": briefing(0)}]}]
    config = load_config(file, [f"run.seed={seed}"])
    train(config, rows, lambda replies, **_: list(map(reward, replies)), 1, math.inf, Path(result), rollout_func=play)
