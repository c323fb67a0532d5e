"""Gather statistics and sample examples of a data set while it is written."""

import random
from array import array
from collections import Counter, defaultdict
from itertools import combinations

import numpy as np

from data_builders.dataset import Example
from data_builders.splits import SPLITS

_SAMPLED = 2000
_MAX_GROUPS = 1000
OTHER_GROUPS = "(others)"


class Overview:
    def __init__(self) -> None:
        self.groups: dict[str, Counter[str]] = defaultdict(Counter)
        """This counts the cases by group and split."""
        self.sample: list[Example] = []
        """This is a uniform random sample of all the examples."""
        self.first: Example | None = None
        self.cases, self._rng = 0, random.Random(0)
        self._hashes: dict[str, dict[str, array[int]]] = {"patients": {}, "texts": {}}

    def add(self, example: Example, split: str) -> None:
        case = example.case
        if case.group is not None:
            known = case.group in self.groups or len(self.groups) < _MAX_GROUPS
            self.groups[case.group if known else OTHER_GROUPS][split] += 1
        for kind, name in (("patients", case.patient), ("texts", example.plain_text)):
            if name:
                self._hashes[kind].setdefault(split, array("q")).append(hash(name))
        self.cases += 1
        if self.first is None and split == "train":
            self.first = example
        if len(self.sample) < _SAMPLED:
            self.sample.append(example)
        elif (place := self._rng.randrange(self.cases)) < _SAMPLED:
            self.sample[place] = example

    def shared(self) -> dict[str, dict[str, int]]:
        """Return how many distinct patients, and how many texts, each pair of splits has in common."""
        return {
            kind: {
                f"{one} and {other}": count
                for one, other in combinations(sorted(by_split, key=SPLITS.index), 2)
                if (count := len(np.intersect1d(by_split[one], by_split[other])))
            }
            for kind, by_split in self._hashes.items()
        }
