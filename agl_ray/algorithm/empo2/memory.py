"""Tips to recall, and the states seen so far.

Only the loop changes it, once a step, from that step's stored rollouts. So an attempt that failed leaves nothing in it,
and a step that is replayed arrives at the same memory.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel, AutoTokenizer
from transformers.utils import logging

from agl_ray.algorithm.empo2.tips import TipsConfig, TipsQuery, tips_of
from agl_ray.model.files import model_folder
from agl_ray.types import InputError
from agl_ray.types.training import Metrics, Outcome

FORMAT_VERSION = 1
_MAX_TOKENS = 256  # what all-MiniLM-L6-v2 was trained on
_BATCH = 32


class Memory:
    """The tips and the visited states of each bucket."""

    def __init__(self, config: TipsConfig, saved: Path | None = None) -> None:
        self._config, self._encoder = config, Encoder(config.encoder)
        state: Any = json.loads(saved.read_bytes()) if saved else {"format": FORMAT_VERSION}
        if state["format"] != FORMAT_VERSION:
            raise InputError(f"{saved} has format {state['format']}; this release reads {FORMAT_VERSION}. Upgrade.")
        # By bucket, oldest first.
        self._tips: dict[str, dict[str, tuple[str, float]]] = defaultdict(dict, state.get("tips", {}))
        self._visits: dict[str, dict[str, int]] = defaultdict(dict, state.get("visits", {}))
        self._step, self._answer = state.get("step", 0), state.get("answer")

    def recall(self, bucket: str, situation: str) -> list[str]:
        """The tips of like situations, those of the best episodes first, and among those the closest."""
        tips = self._tips.get(bucket, {})
        (cosines,) = self._encoder.cosines([situation], [where for where, _ in tips.values()])
        found = [(tips[tip][1], cosine, tip) for tip, cosine in zip(tips, cosines, strict=True)]
        ranked = sorted((each for each in found if each[1] > self._config.similarity), reverse=True)
        return [tip for *_, tip in ranked[: self._config.count]]

    def tips(self, query: TipsQuery) -> dict[str, list[str]]:
        return {"tips": self.recall(query.bucket, query.situation)}

    def absorb(self, step: int, groups: Sequence[Sequence[Outcome]]) -> tuple[list[list[float]], Metrics]:
        """Takes in a step's rollouts. Returns the novelty of what each of their calls saw. Safe to repeat."""
        if step != self._step:
            buckets = zip(groups, map(_bucket, groups), strict=True)
            rollouts = [(outcome, bucket) for group, bucket in buckets for outcome in group]
            novelty = [self._novelty(*each) for each in rollouts]  # before any is added, so that order does not matter
            for outcome, bucket in rollouts:
                self._add(outcome, bucket)
            evicted = sum(map(self._evict, self._tips.values())) + sum(map(self._evict, self._visits.values()))
            metrics = {"tips/stored": sum(map(len, self._tips.values())), "tips/evicted": evicted}
            self._step, self._answer = step, (novelty, metrics)
            situations = {where for tips in self._tips.values() for where, _ in tips.values()}
            self._encoder.keep_only(situations.union(*self._visits.values()))
        return self._answer

    def dumps(self) -> str:
        state = {"step": self._step, "answer": self._answer, "tips": self._tips, "visits": self._visits}
        return json.dumps({"format": FORMAT_VERSION, **state})

    def _novelty(self, outcome: Outcome, bucket: str) -> list[float]:
        """1/n, where n counts this visit, like ones in earlier steps, and like ones earlier in this rollout."""
        states, visits = [turn.observation for turn in outcome.turns], self._visits[bucket]
        earlier = self._encoder.cosines(states, list(visits)) > self._config.novelty_similarity
        own = np.tril(self._encoder.cosines(states, states) > self._config.novelty_similarity, -1)
        return (1 / (1 + earlier @ np.array(list(visits.values())) + own.sum(1))).tolist()

    def _add(self, outcome: Outcome, bucket: str) -> None:
        visits = self._visits[bucket]
        for state, count in Counter(turn.observation for turn in outcome.turns).items():
            visits[state] = visits.pop(state, 0) + count
        if left := tips_of(outcome):
            for situation, tip in left.entries:
                self._tips[left.bucket].setdefault(tip, (situation, outcome.reward or 0.0))

    def _evict(self, bucket: dict[str, Any]) -> int:
        oldest = list(bucket)[: -self._config.capacity]
        for key in oldest:
            del bucket[key]
        return len(oldest)


def _bucket(group: Sequence[Outcome]) -> str:
    """Where its visits count. It is one for all, or leaving no tips would make a rollout's states look new."""
    return next((left.bucket for left in map(tips_of, group) if left), "")


class Encoder:
    """Embeds texts as sentence-transformers does: the mean over their tokens, scaled to length 1."""

    def __init__(self, name: str) -> None:
        logging.disable_progress_bar()
        folder = model_folder(name)
        self._tokenizer, self._model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder).eval()
        self._known: dict[str, NDArray[np.float32]] = {}

    def cosines(self, texts: Sequence[str], others: Sequence[str]) -> NDArray[np.float32]:
        """[texts, others]"""
        return self._embed(texts) @ self._embed(others).T if texts and others else np.zeros((len(texts), 0), np.float32)

    def keep_only(self, texts: Collection[str]) -> None:
        self._known = {text: vector for text, vector in self._known.items() if text in texts}

    @torch.no_grad()
    def _embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        new = sorted(set(texts) - self._known.keys(), key=lambda text: (len(text), text))
        for start in range(0, len(new), _BATCH):
            batch = new[start : start + _BATCH]
            inputs = self._tokenizer(batch, padding=True, truncation=True, max_length=_MAX_TOKENS, return_tensors="pt")
            summed = (self._model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
            self._known |= zip(batch, torch.nn.functional.normalize(summed.float()).numpy(), strict=True)
        return np.stack([self._known[text] for text in texts])
