"""Fit the two simple classifiers that the symptoms task's baselines use."""

from collections.abc import Iterable, Sequence
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from envs.symptoms.case import Answer, Symptom, SymptomCase

_ANSWERS = get_args(Answer)
_SMOOTHING = 0.1
_MAX_ITERATIONS = 300


class LogisticRegression:
    """This classifier has a feature for each symptom and answer, and an L2 penalty of 1."""

    def __init__(self, records: Sequence[Sequence[Symptom]], diseases: Sequence[str]) -> None:
        from scipy import optimize, sparse, special

        self._diseases, truth = np.unique(diseases, return_inverse=True)
        self._columns = {each: column for column, each in enumerate(dict.fromkeys(s for r in records for s in r))}
        cells = [(row, column) for row, record in enumerate(records) for column in self._features(record)]
        shape = len(self._columns) + 1, len(self._diseases)
        features = sparse.csr_array((np.ones(len(cells)), tuple(zip(*cells, strict=True))), (len(records), shape[0]))
        rows, penalised = np.arange(len(records)), (np.arange(shape[0]) < len(self._columns))[:, None]

        def loss(flat: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
            weights = flat.reshape(shape)
            log_probs = special.log_softmax(features @ weights, axis=1)
            errors = np.exp(log_probs)
            errors[rows, truth] -= 1
            value = (penalised * weights**2).sum() / 2 - log_probs[rows, truth].sum()
            return value, (features.T @ errors + penalised * weights).ravel()

        options = {"maxiter": _MAX_ITERATIONS}
        fitted = optimize.minimize(loss, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B", options=options)
        self._weights = fitted.x.reshape(shape)

    def _features(self, record: Iterable[Symptom]) -> list[int]:
        """Return the columns that are 1 for a record. The last is the intercept's."""
        return [*(self._columns[each] for each in record if each in self._columns), len(self._columns)]

    def predict(self, record: Iterable[Symptom]) -> str:
        return str(self._diseases[self._weights[self._features(record)].sum(0).argmax()])


class NaiveBayes:
    """This classifier knows how likely each answer is under each disease, and so which question tells most."""

    def __init__(self, train: Sequence[SymptomCase]) -> None:
        self._diseases, truth, sizes = np.unique(
            [c.ground_truth for c in train], return_inverse=True, return_counts=True
        )
        self._names = sorted({each.name for case in train for each in case.record})
        self._rows = {name: row for row, name in enumerate(self._names)}
        # The counts are by symptom, answer and disease.
        brought_up, asked = np.zeros((2, len(self._names), len(_ANSWERS), len(sizes)))
        for case, disease in zip(train, truth, strict=True):
            for counts, symptoms in ((brought_up, case.explicit), (asked, case.implicit)):
                for each in symptoms:
                    counts[self._rows[each.name], _ANSWERS.index(each.answer), disease] += 1
        asked[:, _ANSWERS.index("unknown")] += sizes - brought_up.sum(1) - asked.sum(1)
        self._prior = sizes / sizes.sum()
        self._brought_up = (brought_up + _SMOOTHING) / (brought_up + _SMOOTHING).sum((0, 1))
        self._asked = (asked + _SMOOTHING) / (asked + _SMOOTHING).sum(1, keepdims=True)

    def _posterior(self, complaint: Iterable[Symptom], heard: Iterable[Symptom]) -> NDArray[np.float64]:
        belief = self._prior
        for likelihoods, symptoms in ((self._brought_up, complaint), (self._asked, heard)):
            for each in (each for each in symptoms if each.name in self._rows):
                belief = belief * likelihoods[self._rows[each.name], _ANSWERS.index(each.answer)]
                belief = belief / belief.sum()
        return belief

    def predict(self, complaint: Sequence[Symptom], heard: Sequence[Symptom]) -> str:
        return str(self._diseases[self._posterior(complaint, heard).argmax()])

    def consult(self, case: SymptomCase, max_questions: int) -> list[Symptom]:
        """Return the most informative questions with their answers. Each is chosen by the earlier answers alone."""
        heard: list[Symptom] = []
        while len(heard) < max_questions and (name := self.best_question(case.explicit, heard)):
            heard.append(Symptom(name=name, answer=case.answer_to(name)))
        return heard

    def best_question(self, complaint: Sequence[Symptom], heard: Sequence[Symptom]) -> str | None:
        """Return the symptom, not known yet, whose answer leaves the least expected entropy."""
        joint = self._asked * self._posterior(complaint, heard) + 1e-300
        entropy = -(joint * np.log(joint / joint.sum(2, keepdims=True))).sum((1, 2))
        known = {each.name for each in (*complaint, *heard)}
        return next((self._names[row] for row in entropy.argsort(kind="stable") if self._names[row] not in known), None)
