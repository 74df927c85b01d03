"""Guesses whether an untried task's rewards will differ, from the tried tasks that share a feature with it."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

_TEXTS_READ, _CHARACTERS_READ = 20, 2000
_LONGEST_LABEL = 40  # a field as short as this may be a level or a topic


class Resemblance:
    """Counts the tried tasks that have each feature, and those of them whose rewards differ."""

    def __init__(self) -> None:
        self._labels: dict[int, bool] = {}  # by the task's index
        self._tried, self._differing = Counter[str](), Counter[str]()
        self._differing_in_all = 0
        self._by_frequency: list[tuple[str, int]] = []  # `_tried`, sorted when it is next needed

    def record(self, index: int, task: Any, differs: bool) -> None:
        """It replaces what was known of that task."""
        features, change = features_of(task), differs - self._labels.get(index, False)
        if index not in self._labels:
            self._tried.update(features)
            self._by_frequency = []
        self._differing.update(dict.fromkeys(features, change))
        self._differing_in_all += change
        self._labels[index] = differs

    def promise(self, task: Any) -> float:
        """By about how many standard deviations such tasks differ more often than others do.

        Only its most telling feature counts. In a sum, the noise of many rare words would drown one true sign.
        While no tried task differs, the best guess is a task that is unlike them all.
        """
        if self._differing_in_all == len(self._labels):
            return 0.0
        features = features_of(task)
        if not self._differing_in_all:
            return self._unlikeness(features)
        known = sorted(feature for feature in features if feature in self._tried)
        return max(map(self._evidence, known), key=abs, default=0.0)

    def _unlikeness(self, features: set[str]) -> float:
        """The share of tried tasks that have the commonest feature that it lacks. A mean would favour wordy tasks."""
        self._by_frequency = self._by_frequency or self._tried.most_common()
        return next((count for feature, count in self._by_frequency if feature not in features), 0) / len(self._labels)

    def _evidence(self, feature: str) -> float:
        """The signed root of the G statistic. Unlike a z-score, it stays small for a word that was seen only once."""
        tried, differing = self._tried[feature], self._differing[feature]
        expected = tried * self._differing_in_all / len(self._labels)
        cells = (differing, expected), (tried - differing, tried - expected)
        statistic = 2 * sum(count * math.log(count / by_chance) for count, by_chance in cells if count)
        return math.copysign(math.sqrt(max(statistic, 0.0)), differing - expected)


def features_of(task: Any) -> set[str]:
    """Its words, the lengths of its numbers, its rough size, and its short fields."""
    fields = sorted(_fields_of(task), key=lambda field: (-len(field[1]), field))
    start = " ".join(text[:_CHARACTERS_READ] for _, text in fields[:_TEXTS_READ]).lower()
    features = {*re.findall(r"[^\W\d]+", start), f"size {sum(len(text) for _, text in fields).bit_length()}"}
    features |= {f"{len(number)} digits" for number in re.findall(r"\d+", start)}
    return features | {f"{key}={text}" for key, text in fields if key and len(text) <= _LONGEST_LABEL}


def _fields_of(value: Any, key: str | None = "") -> Iterator[tuple[str, str]]:
    """Each text, with a key such as `.meta.level`. What is in a list has no key, and images are left out."""
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _fields_of(each, None if key is None else f"{key}.{name}")
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _fields_of(each, None)
    elif not (text := str(value)).startswith("data:image/"):
        yield key or "", text
