"""The cases of patients' records of symptoms, with SFT dialogues that ask for symptoms, and the sample."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from data_builders.dataset import Dataset, Example, Turn
from data_builders.reader import Row
from data_builders.splits import Shares, draw_splits
from data_builders.task import SampleRequest
from envs.core.episode import derive_seed
from envs.symptoms.case import SEPARATOR, Answer, Symptom, SymptomCase
from envs.symptoms.env import SPOKEN, TaskPrompts
from envs.symptoms.replies import Diagnosis, Question
from envs.symptoms.strategies import NaiveBayes
from rewards.words import name_key

_SAMPLE_SYMPTOMS = {
    "Influenza": ("Cough", "Fever", "Aching muscles", "Headache"),
    "Asthma": ("Cough", "Wheezing", "Breathlessness", "Chest tightness"),
    "Migraine": ("Headache", "Nausea", "Sensitivity to light", "Blurred vision"),
    "Gastroenteritis": ("Nausea", "Diarrhoea", "Fever", "Stomach ache"),
    "Angina": ("Chest tightness", "Breathlessness", "Arm pain", "Sweating"),
    "Cystitis": ("Stomach ache", "Painful urination", "Frequent urination", "Fever"),
}
_CHANCE_OF_A_SYMPTOM = 0.6

Questions = Callable[[SymptomCase], list[tuple[str, bool]]]
"""A function that returns the symptoms that a case's dialogue asks about, each with whether the turn is trained on."""
Teacher = Callable[[Sequence[SymptomCase], int], Questions]
"""A function that chooses the questions of SFT dialogues. It learns from the training cases alone."""
_OWN_SHARE = 0.6
"""At most this share of a dialogue's questions is chosen from the case's own symptoms."""
_DRAWS_A_QUESTION = 10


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
    task_prompts: TaskPrompts,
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
        dialogues = [_dialogue(case, questions, task_prompts, max_questions)] if questions else []
        text = repr([sorted(map(repr, part)) for part in (case.explicit, case.implicit, [case.ground_truth])])
        prompt = task_prompts.opening(case, max_questions)
        data.examples.append(Example(case, prompt, dialogues, splits[case.patient], text=text))
    return data


def _dialogue(case: SymptomCase, questions: Questions, task_prompts: TaskPrompts, max_questions: int) -> list[Turn]:
    turns = [Turn.of(message) for message in task_prompts.opening(case, max_questions)]
    for number, (name, trained) in enumerate(questions(case), 1):
        heard = task_prompts.turn(SPOKEN[case.answer_to(name)], max_questions - number)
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


def sample(request: SampleRequest) -> Dataset:
    """Draw synthetic patients from a model-written table."""
    rng, records, env = random.Random(request.shares.seed), [], request.env
    every = sorted({name for names in _SAMPLE_SYMPTOMS.values() for name in names})
    for number in range(request.cases):
        disease, names = rng.choice(list(_SAMPLE_SYMPTOMS.items()))
        first, *others = rng.sample(names, len(names))
        implicit: dict[str, Answer] = {name: "yes" for name in others if rng.random() < _CHANCE_OF_A_SYMPTOM}
        implicit[rng.choice([name for name in every if name not in names])] = "no"
        own = f"symptoms-{number}"
        records.append(PatientRecord(own, own, {first: "yes"}, implicit, disease, own, None))
    data = Dataset("symptoms_sample", "symptoms", "Synthetic and model-written.", synthetic=True)
    return add_records(data, records, env.prompts, request.shares, env.config.max_questions, own_symptoms)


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
