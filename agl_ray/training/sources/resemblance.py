"""Guesses whether an untried task's rewards will differ, from the tried tasks that share a feature with it."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from statistics import fmean
from typing import Any

_TEXTS_READ, _CHARACTERS_READ = 20, 2000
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
        """By about how many standard deviations such tasks differ more often than others do.

        Only its most telling feature counts. In a sum, the noise of many rare words would drown one true sign.
        While no tried task differs, the best guess is a task that is unlike them all.
        """
        features = sorted(features_of(task))
        if self._differing_in_all == len(self._labels):
            return 0.0
        if not self._differing_in_all:
            return -fmean(self._tried[feature] for feature in features) / len(self._labels)
        return max((self._evidence(each) for each in features if each in self._tried), key=abs, default=0.0)

    def _evidence(self, feature: str) -> float:
        """The signed root of the G statistic. Unlike a z-score, it stays small for a word that was seen only once."""
        tried, differing = self._tried[feature], self._differing[feature]
        expected = tried * self._differing_in_all / len(self._labels)
        cells = (differing, expected), (tried - differing, tried - expected)
        statistic = 2 * sum(count * math.log(count / by_chance) for count, by_chance in cells if count)
        return math.copysign(math.sqrt(max(statistic, 0.0)), differing - expected)


def features_of(task: Any) -> set[str]:
    """Its words, the lengths of its numbers, its rough size, and its short fields."""
    texts = list(_texts_in(task))
    start = " ".join(text[:_CHARACTERS_READ] for text in texts[:_TEXTS_READ]).lower()
    features = {*re.findall(r"[^\W\d]+", start), f"size {sum(map(len, texts)).bit_length()}"}
    features |= {f"{len(number)} digits" for number in re.findall(r"\d+", start)}
    if isinstance(task, dict):
        fields = {key: str(value) for key, value in task.items() if isinstance(value, str | int | float)}
        features |= {f"{key}={value}" for key, value in fields.items() if len(value) <= _LONGEST_LABEL}
    return features


def _texts_in(value: Any) -> Iterator[str]:
    """Those of images say nothing."""
    if isinstance(value, dict | list | tuple):
        for each in (value[key] for key in sorted(value, key=str)) if isinstance(value, dict) else value:
            yield from _texts_in(each)
    elif not (text := str(value)).startswith("data:"):
        yield text
