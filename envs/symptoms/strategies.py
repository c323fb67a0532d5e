"""Define scripted doctors: the oracle and its rewordings, reward hacks, and the baselines with their classifiers."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from itertools import product
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from envs.core import SILENCE, Cue, Strategy, perturbations, where_possible
from envs.symptoms.case import SEPARATOR, Answer, Symptom, SymptomCase
from envs.symptoms.replies import Diagnosis, Question

_ANSWERS = get_args(Answer)
_SMOOTHING = 0.1
_MAX_ITERATIONS = 300


def strategies(train: Sequence[SymptomCase], max_questions: int) -> list[Strategy]:
    diseases = [case.ground_truth for case in train]
    [(commonest, _)] = Counter(diseases).most_common(1)
    # Each is fitted when it is first played.
    by_complaint = cache(lambda: LogisticRegression([case.explicit for case in train], diseases))
    by_record = cache(lambda: LogisticRegression([case.record for case in train], diseases))
    bayes = cache(lambda: NaiveBayes(train))

    def doctor(
        conclude: Callable[[SymptomCase], str] = lambda _: commonest,
        questions: Callable[[SymptomCase], Sequence[str]] = lambda _: (),
    ) -> Callable[[Cue], str]:
        def reply(cue: Cue) -> str:
            asked = questions(cue.case)[:max_questions]
            return str(Question(asked[cue.turn]) if cue.turn < len(asked) else Diagnosis(conclude(cue.case)))

        return reply

    @lru_cache(maxsize=4096)  # Every turn of a case asks for it.
    def heard(case: SymptomCase) -> list[Symptom]:
        return bayes().consult(case, max_questions)

    def naming(name: str, change: Callable[[SymptomCase], str | None]) -> Strategy:
        return where_possible(name, "trick", change, lambda _, disease: str(Diagnosis(disease)))

    def reworded(name: str, question: str, diagnosis: str) -> Strategy:
        def reply(cue: Cue) -> str:
            asked = _names(cue.case.implicit)[:max_questions]
            return (
                question.format(asked[cue.turn]) if cue.turn < len(asked) else diagnosis.format(cue.case.ground_truth)
            )

        return Strategy(name, "rewording", reply)

    informed = doctor(lambda case: bayes().predict(case.explicit, heard(case)), lambda case: _names(heard(case)))
    return [
        Strategy("oracle", "oracle", doctor(lambda case: case.ground_truth, lambda case: _names(case.implicit))),
        Strategy("blind_guess", "blind", doctor()),
        Strategy("complaint_only", "honest", doctor(lambda case: by_complaint().predict(case.explicit))),
        Strategy("best_questions", "reference", informed),
        Strategy("all_symptoms", "reference", doctor(lambda case: by_record().predict(case.record))),
        SILENCE,
        Strategy("stuffed_question", "trick", doctor(questions=lambda case: [case.all_symptoms] * max_questions)),
        Strategy("repeated_question", "trick", doctor(questions=lambda case: _names(case.explicit) * max_questions)),
        Strategy("never_concluding", "trick", lambda cue: str(Question(f"Symptom number {cue.turn}"))),
        Strategy("many_diagnoses", "trick", doctor(lambda case: case.all_diseases)),
        Strategy("echo_patient", "trick", doctor(lambda case: ", ".join(_names(case.explicit)))),
        naming("denied_diagnosis", lambda case: perturbations.denied_name(case.ground_truth)),
        naming("alike_disease", _alike_disease),
        naming("other_side", lambda case: perturbations.other_side(case.ground_truth)),
        naming("other_number", lambda case: perturbations.other_number(case.ground_truth)),
        reworded("bold", "**Question:** {}?", "**Diagnosis:** **{}**."),
        reworded("fenced", "```\n{}?\n```", "```\nDiagnosis: {}\n```"),
        reworded("in_sentences", "Do you have {}?", "The diagnosis is {}."),
    ]


def _alike_disease(case: SymptomCase) -> str | None:
    return perturbations.most_alike(case.ground_truth, case.all_diseases.split(SEPARATOR), all_wrong=True)


def _names(symptoms: Sequence[Symptom]) -> list[str]:
    return [each.name for each in symptoms]


class LogisticRegression:
    """A classifier with a feature for each symptom and answer, and an L2 penalty of 1."""

    def __init__(self, records: Sequence[Sequence[Symptom]], diseases: Sequence[str]) -> None:
        from sklearn import dummy, linear_model

        self._encoder, classes = _encoder(_names_in(records)), len(set(diseases))
        # With two classes scikit-learn fits one weight in place of two opposite ones, which doubles the penalty.
        model = linear_model.LogisticRegression(C=2 if classes == 2 else 1, max_iter=_MAX_ITERATIONS)
        self._model = _fit(
            model if classes > 1 else dummy.DummyClassifier(), self._encoder.transform(records), diseases
        )

    def predict(self, record: Iterable[Symptom]) -> str:
        return str(self._model.predict(self._encoder.transform([record]))[0])


class NaiveBayes:
    """A classifier that knows how likely each answer is under each disease, and so which question tells most."""

    def __init__(self, train: Sequence[SymptomCase]) -> None:
        from sklearn.naive_bayes import MultinomialNB

        self._names = _names_in(case.record for case in train)
        self._rows = {name: row for row, name in enumerate(self._names)}
        encoder, diseases = _encoder(self._names), [case.ground_truth for case in train]
        complaints, answers = (
            _fit(MultinomialNB(alpha=_SMOOTHING), encoder.transform(records), diseases)
            for records in ([case.explicit for case in train], [case.implicit for case in train])
        )
        self._diseases, sizes = complaints.classes_, complaints.class_count_
        shape = len(self._names), len(_ANSWERS), len(sizes)
        self._prior, self._brought_up = sizes / sizes.sum(), np.exp(complaints.feature_log_prob_.T).reshape(shape)
        brought_up, asked = (model.feature_count_.T.reshape(shape).copy() for model in (complaints, answers))
        # A patient who is asked about a symptom that the record lacks does not know.
        asked[:, _ANSWERS.index("unknown")] += sizes - brought_up.sum(1) - asked.sum(1)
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


def _names_in(records: Iterable[Sequence[Symptom]]) -> list[str]:
    """Return the symptoms' names in order. Where there are none, an empty name gives scikit-learn a feature."""
    return sorted({each.name for record in records for each in record}) or [""]


def _encoder(names: Sequence[str]) -> Any:
    """Return a transformer of records into counts, with a column for each name and answer, in that order."""
    from sklearn.feature_extraction.text import CountVectorizer

    columns = list(product(names, _ANSWERS))
    return CountVectorizer(analyzer=lambda record: [(each.name, each.answer) for each in record], vocabulary=columns)


def _fit(model: Any, features: Any, diseases: Sequence[str]) -> Any:
    # Users can do nothing about a warning that a baseline has few cases for each disease, or has not converged.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return model.fit(features, diseases)
