"""Build the built-in sample: synthetic notes, half of them with one value that does not fit the illness."""

import random

from data_builders.selfplay.examples import NO_ERROR, Notes
from envs.core.episode import derive_seed
from envs.selfplay.case import Label, NoteCase
from envs.selfplay.notes import as_text
from envs.selfplay.replies import verdict_word
from envs.selfplay.sample_language import BACKGROUND, ILLNESSES, MISFITS, PHRASINGS, Statement
from envs.selfplay.wording import Wording

CREDIT = "Synthetic notes, made from model-written facts and phrasings. They describe nobody."


def build(cases: int, seed: int, wording: Wording) -> Notes:
    data = Notes("selfplay-sample", "selfplay", CREDIT, synthetic=True, wording=wording)
    rng = random.Random(derive_seed("selfplay", seed))
    for number in range(cases):
        statements = _statements(rng)
        sentences, truth, group = list(map(str, statements)), Label(has_error=False), NO_ERROR
        patient = f"{derive_seed(as_text(sentences)):014x}"
        if number % 2:
            group = rng.choice(list(MISFITS))
            place = list(PHRASINGS).index(group)
            truth = Label(has_error=True, sentence=place, correction=sentences[place])
            statements[place] = rng.choice(list(statements[place].falsified()))
        shown = tuple(map(str, statements))
        case = NoteCase(id=f"sample-{number}", patient=patient, group=group, sentences=shown, ground_truth=truth)
        data.add(case, thought=_checklist(statements, truth.sentence))
    return data


def _checklist(statements: list[Statement], wrong: int | None) -> str:
    """Write the assessor's reasoning: whether each value fits the symptom, up to the first that does not."""
    marks = [f"{each.value} ok" for each in statements[:wrong] if each.topic in MISFITS]
    marks += [] if wrong is None else [f"{statements[wrong].value} wrong"]
    return f"For {statements[0].value}: {', '.join(marks)}: {verdict_word(wrong is not None)}"


def _statements(rng: random.Random) -> list[Statement]:
    illness, (person, pronoun) = rng.choice(ILLNESSES), rng.choice([("woman", "She"), ("man", "He")])
    patient = f"{rng.randint(20, 79)}-year-old {person}"
    return [
        Statement(
            topic,
            rng.choice(phrasings),
            rng.choice(BACKGROUND[topic]) if topic in BACKGROUND else getattr(illness, topic),
            patient if topic == "symptom" else pronoun,
        )
        for topic, phrasings in PHRASINGS.items()
    ]
