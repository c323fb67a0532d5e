"""Fit answers that need no knowledge on the training cases, for the baselines and the audit."""

import heapq
import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

from envs.qa.case import ANY_ANSWER, READERS, Question
from rewards.tokens import tokens

_MAX_CASES, _NEIGHBOURS, _SHARPNESS = 20_000, 5, 4


class Guesses:
    def __init__(self, train: Sequence[Question]) -> None:
        self._cases = random.Random(0).sample(list(train), min(len(train), _MAX_CASES))
        spelling: dict[object, str] = {}
        self._answers = [spelling.setdefault(_answer_key(case), case.ground_truth) for case in self._cases]
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for case, answer in zip(self._cases, self._answers, strict=True):
            counts[case.kind][answer] += 1
        self._ranked = {kind: [answer for answer, _ in own.most_common()] for kind, own in counts.items()}

    def commonest(self, case: Question, count: int = 1) -> list[str]:
        """Return the commonest right answers to questions of this kind. For multiple choice these are letters."""
        ranked = self._ranked.get(case.kind, [])
        found = [each for each in ranked if each in case.letters] if case.options else ranked
        return found[:count] or [ANY_ANSWER[case.kind]]

    def by_question(self, case: Question) -> str:
        """Return the answer that the most similar training questions vote for, by TF-IDF of words and word pairs."""
        likeness: dict[int, float] = defaultdict(float)
        # Whether the answer is yes or no must be guessed too, from how the question begins.
        kinds = self._kinds.get(_beginning(case)) or self._kinds.get((case.form,)) or Counter([case.kind])
        [(kind, _)] = kinds.most_common(1)
        for term, weight in self._vector(case).items():
            for number, theirs in self._index.get((kind, term), ()):
                likeness[number] += weight * theirs
        votes: dict[str, float] = defaultdict(float)
        others = ((score, number) for number, score in likeness.items() if self._cases[number].id != case.id)
        for score, number in heapq.nlargest(_NEIGHBOURS, others):
            other = self._cases[number]
            answer = other.options[other.letters.index(other.ground_truth)] if other.options else self._answers[number]
            if not case.options or answer in case.options:
                votes[answer] += score**_SHARPNESS
        return max(votes, key=votes.__getitem__, default=self.commonest(case.model_copy(update={"kind": kind}))[0])

    @cached_property
    def _kinds(self) -> dict[tuple[str, ...], Counter[str]]:
        kinds: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        for case in self._cases:
            for key in (_beginning(case), (case.form,)):
                kinds[key][case.kind] += 1
        return kinds

    @cached_property
    def _frequencies(self) -> Counter[str]:
        return Counter(term for case in self._cases for term in _terms(case))

    @cached_property
    def _index(self) -> dict[tuple[str, str], list[tuple[int, float]]]:
        index = defaultdict(list)
        for number, case in enumerate(self._cases):
            for term, weight in self._vector(case).items():
                index[str(case.kind), term].append((number, weight))
        return index

    def _vector(self, case: Question) -> dict[str, float]:
        weights = {term: 1 + math.log((1 + len(self._cases)) / (1 + self._frequencies[term])) for term in _terms(case)}
        length = math.hypot(*weights.values())
        return {term: weight / length for term, weight in weights.items()}


def _answer_key(case: Question) -> object:
    return case.kind, case.ground_truth if case.options else READERS[case.kind](case.ground_truth)


def _beginning(case: Question) -> tuple[str, ...]:
    words = tokens(case.question)
    return case.form, *words[:1], "or" * ("or" in words)


def _terms(case: Question) -> list[str]:
    words = tokens(case.question)
    return list(dict.fromkeys([*words, *map(" ".join, pairwise(words))]))
