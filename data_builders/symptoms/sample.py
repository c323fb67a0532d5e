"""Draw the symptoms task's sample: synthetic patients, from a model-written table."""

import random

from data_builders.dataset import Dataset
from data_builders.splits import Shares
from data_builders.symptoms.examples import PatientRecord, add_records
from data_builders.symptoms.teachers import own_symptoms
from envs.symptoms.case import Answer
from envs.symptoms.wording import Wording

_SYMPTOMS = {
    "Influenza": ("Cough", "Fever", "Aching muscles", "Headache"),
    "Asthma": ("Cough", "Wheezing", "Breathlessness", "Chest tightness"),
    "Migraine": ("Headache", "Nausea", "Sensitivity to light", "Blurred vision"),
    "Gastroenteritis": ("Nausea", "Diarrhoea", "Fever", "Stomach ache"),
    "Angina": ("Chest tightness", "Breathlessness", "Arm pain", "Sweating"),
    "Cystitis": ("Stomach ache", "Painful urination", "Frequent urination", "Fever"),
}
_CHANCE_OF_A_SYMPTOM = 0.6


def build(cases: int, shares: Shares, wording: Wording, max_questions: int) -> Dataset:
    rng, records = random.Random(shares.seed), []
    every = sorted({name for names in _SYMPTOMS.values() for name in names})
    for number in range(cases):
        disease, names = rng.choice(list(_SYMPTOMS.items()))
        first, *others = rng.sample(names, len(names))
        implicit: dict[str, Answer] = {name: "yes" for name in others if rng.random() < _CHANCE_OF_A_SYMPTOM}
        implicit[rng.choice([name for name in every if name not in names])] = "no"
        own = f"symptoms-{number}"
        records.append(PatientRecord(own, own, {first: "yes"}, implicit, disease, own, None))
    data = Dataset("symptoms_sample", "symptoms", "Synthetic and model-written.", synthetic=True)
    return add_records(data, records, wording, shares, max_questions, own_symptoms)
