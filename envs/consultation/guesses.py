"""Fit verdicts that need no consultation on the training cases, for the scripted doctors."""

import heapq
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

from envs.consultation.case import ConsultationCase
from envs.consultation.moves import Verdict
from envs.consultation.verdicts import Overlap
from envs.core import perturbations
from rewards.diagnosis import PHRASING
from rewards.names import name_words
from rewards.words import content_words

_MAX_CASES, _MAX_CANDIDATES, _MAX_GENERIC_WORDS, _NEIGHBOURS, _LISTED = 600, 100, 40, 5, 8


class _References:
    """This holds some cases' reference diagnoses or recommendations, and finds the answers that score best on them."""

    def __init__(self, texts: Iterable[str], overlap: Overlap) -> None:
        self.counts, self._overlap = Counter(filter(None, texts)), overlap

    def most_typical(self) -> str:
        return self._best(text for text, _ in self.counts.most_common(_MAX_CANDIDATES))

    def commonest_words(self) -> str:
        counts = Counter(word for text in self.counts.elements() for word in sorted(content_words(text)))
        common = [word for word, _ in counts.most_common(_MAX_GENERIC_WORDS)]
        return self._best(" ".join(common[:size]) for size in range(1, len(common) + 1))

    def _best(self, candidates: Iterable[str]) -> str:
        def earned(answer: str) -> float:
            return sum(count * self._overlap(answer, text) for text, count in self.counts.items())

        return max(candidates, key=earned, default="")


class Guesses:
    def __init__(self, train: Sequence[ConsultationCase], of_diagnosis: Overlap, of_recommendation: Overlap) -> None:
        self._cases = random.Random(0).sample(list(train), min(len(train), _MAX_CASES))
        self._complaints = [content_words(case.complaint) for case in self._cases]
        self._overlaps = of_diagnosis, of_recommendation

    @cached_property
    def blind(self) -> Verdict:
        """Return the training cases' diagnosis and recommendation that score best over all those cases."""
        return Verdict(*(part.most_typical() for part in self._references(self._cases)))

    @cached_property
    def generic(self) -> Verdict:
        """Return a verdict made of the references' commonest words, as many of them as score best."""
        return Verdict(*(part.commonest_words() for part in self._references(self._cases)))

    def by_complaint(self, case: ConsultationCase) -> Verdict:
        """Return the verdict that is typical of the other patients with the most similar complaints."""
        diagnosis, recommendation = (part.most_typical() for part in self._references(self._nearest(case)))
        return Verdict(diagnosis or self.blind.diagnosis, recommendation or self.blind.recommendation)

    @cached_property
    def commonest_diagnoses(self) -> list[str]:
        """Return the commonest diagnoses, no two of which have the same words and signs."""
        diagnoses = [case.ground_truth.diagnosis for case in self._cases]
        by_words = {name_words(text): text for text in diagnoses}
        return [by_words[words] for words, _ in Counter(map(name_words, diagnoses)).most_common(_LISTED)]

    def most_alike(self, case: ConsultationCase) -> str | None:
        """Return the other diagnosis that is spelt most like the case's. A sentence must share no telling word."""
        truth, others = case.ground_truth.diagnosis, {each.ground_truth.diagnosis for each in self._cases}
        if not case.named:
            others = {each for each in others if content_words(each).isdisjoint(content_words(truth) - PHRASING)}
        return perturbations.most_alike(truth, others)

    def _nearest(self, case: ConsultationCase) -> list[ConsultationCase]:
        words = content_words(case.complaint)
        likeness = [
            (shared / (len(words) + len(theirs) - shared), index)
            for index, theirs in enumerate(self._complaints)
            if (shared := len(words & theirs)) and self._cases[index].patient != case.patient
        ]
        return [self._cases[index] for _, index in heapq.nlargest(_NEIGHBOURS, likeness)]

    def _references(self, cases: Sequence[ConsultationCase]) -> tuple[_References, _References]:
        return (
            _References((case.ground_truth.diagnosis for case in cases), self._overlaps[0]),
            _References((case.ground_truth.recommendation for case in cases), self._overlaps[1]),
        )
