"""Define scripted doctors: the oracle and its rewordings, the baselines, and reward hacks."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

from envs.core import SILENCE, Cue, Strategy, perturbations, where_possible
from envs.symptoms.case import SEPARATOR, Symptom, SymptomCase
from envs.symptoms.classifiers import LogisticRegression, NaiveBayes
from envs.symptoms.replies import Diagnosis, Question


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
