"""Guesses whether an untried task's rewards will differ, from the tried tasks that share a feature with it."""

import json
import math
import re
from collections import Counter
from typing import Any

_CHARACTERS_READ = 2000
_LONGEST_LABEL = 40  # a field as short as this may be a level or a topic


class Resemblance:
    """Counts the tried tasks that have each feature, and those of them whose rewards differ."""

    def __init__(self) -> None:
        self._labels: dict[int, bool] = {}  # by the task's index
        self._tried, self._differing = Counter[str](), Counter[str]()
        self._differing_in_all = 0

    def record(self, index: int, task: Any, differs: bool) -> None:
        """It replaces what was known of that task."""
        features, change = features_of(task), differs - self._labels.get(index, False)
        if index not in self._labels:
            self._tried.update(features)
        self._differing.update(dict.fromkeys(features, change))
        self._differing_in_all += change
        self._labels[index] = differs

    def promise(self, task: Any) -> float:
        """By how many standard deviations such tasks differ more often than others do.

        Only its most telling feature counts. In a sum, the noise of many rare words would drown one true sign.
        """
        known = sorted(feature for feature in features_of(task) if feature in self._tried)
        return max(map(self._evidence, known), key=abs, default=0.0)

    def _evidence(self, feature: str) -> float:
        """The differing tasks beyond those that chance would give, in standard deviations."""
        share, tried = self._differing_in_all / len(self._labels), self._tried[feature]
        deviation = math.sqrt(tried * share * (1 - share))
        return (self._differing[feature] - tried * share) / deviation if deviation else 0.0


def features_of(task: Any) -> set[str]:
    """Its words, the lengths of its numbers, its rough size, and its short fields."""
    text = json.dumps(task, sort_keys=True, ensure_ascii=False)
    start = text[:_CHARACTERS_READ].lower()
    features = {*re.findall(r"[^\W\d]+", start), f"size {len(text).bit_length()}"}
    features |= {f"{len(number)} digits" for number in re.findall(r"\d+", start)}
    if isinstance(task, dict):
        fields = {key: json.dumps(value, sort_keys=True) for key, value in task.items()}
        features |= {f"{key}={value}" for key, value in fields.items() if len(value) <= _LONGEST_LABEL}
    return features
