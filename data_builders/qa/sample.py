"""Build the built-in samples: made-up questions whose answer lies in a short note, or in a phantom."""

import random
from datetime import date, timedelta
from typing import Any

from data_builders.dataset import Dataset
from data_builders.images import phantoms
from data_builders.images.store import ImageStore
from data_builders.qa.examples import example_of
from envs.core.episode import derive_seed
from envs.qa.case import LETTERS, ImageQuestion, Question
from envs.qa.wording import Wording

_CREDIT = "Synthetic and model-written. No real patient, and no clinical guidance."
_DRUGS = {
    "metformin": "diabetes",
    "levothyroxine": "an underactive thyroid",
    "salbutamol": "asthma",
    "allopurinol": "gout",
    "omeprazole": "reflux",
    "amlodipine": "high blood pressure",
    "sumatriptan": "migraine",
    "sertraline": "depression",
}
_FEVER = 38.0


def build(cases: int, wording: Wording, seed: int, image_store: ImageStore | None) -> Dataset:
    """Build `cases` questions. With an image store they are about phantoms."""
    credit = phantoms.CREDIT if image_store else _CREDIT
    data = Dataset("qa-sample", "qa", credit, synthetic=True, image_store=image_store)
    rng = random.Random(derive_seed("qa", seed))
    for number in range(cases):
        fields = _about_a_phantom(number, rng, image_store) if image_store else _about_a_note(number, rng)
        names = {"id": f"sample-{number}", "patient": f"sample-{number}", "group": fields["kind"]}
        case = (ImageQuestion if image_store else Question).model_validate(fields | names)
        data.examples.append(example_of(case, wording, None))
    return data


def _asking(kind: str, question: str, answer: object, **more: Any) -> dict[str, Any]:
    return {"kind": kind, "question": question, "ground_truth": str(answer), **more}


def _about_a_note(number: int, rng: random.Random) -> dict[str, Any]:
    drugs, weight, dose = rng.sample(sorted(_DRUGS), 4), rng.randint(50, 99), rng.randint(2, 9)
    taken, temperature = rng.choice(drugs), _FEVER + rng.choice((-1, 1)) * rng.randint(5, 15) / 10
    seen, days = date(2020, 1, 1) + timedelta(rng.randrange(1500)), rng.randint(2, 14)
    note = (
        f"A patient of {rng.randint(18, 89)} years, seen on {seen:%m/%d/%Y}, weighs {weight} kg, has a temperature of "
        f"{temperature:.1f} °C, and takes {taken}."
    )
    total, conditions = weight * dose, [_DRUGS[drug] for drug in drugs]
    questions = [
        _asking("choice", "What is the patient treated for?", LETTERS[drugs.index(taken)], options=conditions),
        _asking("yes_no", f"Is the temperature above {_FEVER:.0f} °C?", "yes" if temperature > _FEVER else "no"),
        _asking("number", f"How many mg is a dose of {dose} mg/kg?", total, lower=0.95 * total, upper=1.05 * total),
        _asking("date", f"The next visit is {days} days later. On which date?", f"{seen + timedelta(days):%m/%d/%Y}"),
        _asking("text", "Which drug does the patient take?", taken),
    ]
    return questions[number % len(questions)] | {"context": note}


def _about_a_phantom(number: int, rng: random.Random, image_store: ImageStore) -> dict[str, Any]:
    spiculated = None if number % 3 == 0 and rng.random() < 0.5 else rng.random() < 0.5
    image, box = phantoms.phantom(rng, spiculated)
    while number % 3 == 2 and box and box[1] < 0.45 and box[3] > 0.55:  # It would lie in both halves.
        image, box = phantoms.phantom(rng, spiculated)
    margins = ("smooth", "spiculated")
    questions = [
        _asking("yes_no", "Is there a lesion?", "yes" if box else "no"),
        _asking("choice", "What is the lesion's margin like?", LETTERS[bool(spiculated)], options=margins),
        _asking("text", "Is the lesion at the top or the bottom?", "top" if box and box[1] < 0.45 else "bottom"),
    ]
    return questions[number % 3] | {"images": [image_store.add(image)]}
