"""Choose the questions of the symptoms task's SFT dialogues. A teacher learns from the training cases alone."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence

from envs.core.episode import derive_seed
from envs.symptoms.case import SymptomCase
from envs.symptoms.classifiers import NaiveBayes

Questions = Callable[[SymptomCase], list[tuple[str, bool]]]
"""This function returns the symptoms that a case's dialogue asks about, each with whether the turn is trained on."""
Teacher = Callable[[Sequence[SymptomCase], int], Questions]

_OWN_SHARE = 0.6
"""At most this share of a dialogue's questions is chosen from the case's own symptoms."""
_DRAWS_A_QUESTION = 10


def own_symptoms(train: Sequence[SymptomCase], count: int) -> Questions:
    """Ask for the case's own implicit symptoms, and for those of training patients with a like complaint.

    The latter are not trained on, but without them the doctor would never hear "I don't know" before RL.
    """
    companions = defaultdict[str, list[str]](list)
    for case in train:
        for name in ("", *(each.name for each in case.explicit)):
            companions[name] += [each.name for each in case.implicit]

    def questions(case: SymptomCase) -> list[tuple[str, bool]]:
        rng, explicit = random.Random(derive_seed(case.id)), [each.name for each in case.explicit]
        own = rng.sample([each.name for each in case.implicit], min(len(case.implicit), math.ceil(_OWN_SHARE * count)))
        pools = [companions[name] for name in explicit if companions.get(name)] or [companions.get("", [])]
        drawn = (rng.choice(rng.choice(pools)) for _ in range(_DRAWS_A_QUESTION * count if pools[0] else 0))
        names = [name for name in dict.fromkeys([*own, *drawn]) if name not in explicit][:count]
        rng.shuffle(names)
        return [(name, name in own) for name in names]

    return questions


def best_questions(train: Sequence[SymptomCase], count: int) -> Questions:
    """Ask as the baseline of this name does: what a naive Bayes model expects to learn most from."""
    bayes = NaiveBayes(train)
    return lambda case: [(each.name, True) for each in bayes.consult(case, count)]
