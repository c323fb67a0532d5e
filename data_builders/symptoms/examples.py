"""Turn patients' records of symptoms into cases, with SFT dialogues that ask for symptoms."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from data_builders.dataset import Dataset, Example, Turn
from data_builders.reader import Row
from data_builders.splits import Shares, draw_splits
from data_builders.symptoms.teachers import Questions, Teacher
from envs.symptoms.case import SEPARATOR, Answer, Symptom, SymptomCase
from envs.symptoms.replies import Diagnosis, Question
from envs.symptoms.wording import SPOKEN, Wording
from rewards.names import name_key


@dataclass
class PatientRecord:
    place: str
    id: str
    explicit: Mapping[str, Answer]
    implicit: Mapping[str, Answer]
    disease: str
    patient: str
    split: str | None


def add_records(
    data: Dataset,
    records: Sequence[PatientRecord],
    wording: Wording,
    shares: Shares,
    max_questions: int,
    teacher: Teacher,
) -> Dataset:
    cases, splits = _cases(records, data), draw_splits(records, shares)
    data.texts_recur = True
    train = [case for case in cases if splits[case.patient] == "train"]
    if (questions := teacher(train, max_questions) if train else None) is None:
        data.notes.append("No SFT files are written: their teacher learns from the training split, which has no case.")
    for case in cases:
        dialogues = [_dialogue(case, questions, wording, max_questions)] if questions else []
        text = repr([sorted(map(repr, part)) for part in (case.explicit, case.implicit, [case.ground_truth])])
        prompt = wording.opening(case, max_questions)
        data.examples.append(Example(case, prompt, dialogues, splits[case.patient], text=text))
    return data


def _dialogue(case: SymptomCase, questions: Questions, wording: Wording, max_questions: int) -> list[Turn]:
    turns = [Turn.of(message) for message in wording.opening(case, max_questions)]
    for number, (name, trained) in enumerate(questions(case), 1):
        heard = wording.turn(SPOKEN[case.answer_to(name)], max_questions - number)
        turns += [Turn("assistant", str(Question(name)), train=trained), Turn("user", heard)]
    return [*turns, Turn("assistant", str(Diagnosis(case.ground_truth)), train=True)]


def _listed(names: Iterable[str]) -> dict[str, str]:
    """Return the first form of each name, by its key. A comma replaces the character that separates names."""
    found: dict[str, str] = {}
    for name in dict.fromkeys(names):
        found.setdefault(name_key(name), " ".join(name.replace(SEPARATOR.strip(), ",").split()))
    return found


def _cases(records: Sequence[PatientRecord], data: Dataset) -> list[SymptomCase]:
    diseases = _listed(record.disease for record in records)
    listed = _listed(name for record in records for name in (*record.explicit, *record.implicit))
    # These leave every case. If they left only the cases of their own disease, their absence would give it away.
    if giveaways := [listed.pop(key) for key in diseases if key in listed]:
        data.notes.append(f"These symptoms are also diagnoses, and are left out: {SEPARATOR.join(giveaways)}.")
    all_diseases, all_symptoms = (SEPARATOR.join(sorted(names.values())) for names in (diseases, listed))

    def kept(answers: Mapping[str, Answer]) -> dict[str, Symptom]:
        found = {listed.get(name_key(name), ""): answer for name, answer in answers.items()}
        data.counts["symptoms dropped for naming a diagnosis"] += found.pop("", None) is not None
        return {name: Symptom(name=name, answer=answer) for name, answer in found.items()}

    cases = []
    for record in records:
        explicit, implicit = kept(record.explicit), kept(record.implicit)
        explicit = {name: each for name, each in explicit.items() if each.answer != "unknown"}
        data.counts["implicit symptoms dropped for being explicit too"] += len(explicit.keys() & implicit.keys())
        with Row(record.place, {}).parsing():
            disease = diseases[name_key(record.disease)]
            case = SymptomCase(
                id=record.id,
                patient=record.patient,
                group=disease,
                explicit=tuple(explicit.values()),
                implicit=tuple(each for name, each in implicit.items() if name not in explicit),
                ground_truth=disease,
                all_diseases=all_diseases,
                all_symptoms=all_symptoms,
            )
        cases.append(case)
    return cases
