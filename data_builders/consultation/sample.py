"""Build the built-in sample: made-up consultations that cannot be solved without asking the right question."""

import random
from itertools import product

from data_builders.consultation.examples import Consultations, Exchange
from data_builders.consultation.sample_content import BACKGROUND, OPENINGS, PRESENTATIONS, TESTS, Presentation
from data_builders.splits import Shares, assign
from envs.consultation.case import ConsultationCase, Fact, Finding, Reference
from envs.consultation.moves import Question, Verdict, write_move
from envs.consultation.patient import scripted_answer
from envs.consultation.wording import Wording

CREDIT = "Synthetic and model-written. No real patient, and no clinical guidance."
_EASY_PRESENTATIONS = 3
_NOTHING_ELSE = "I have no other trouble."


def build(cases: int, easy: bool, shares: Shares, wording: Wording) -> Consultations:
    """Build `cases` consultations. `easy` keeps three complaints, and drops background facts and recommendations."""
    data = Consultations("sample", "consultation", CREDIT, synthetic=True, wording=wording)
    rng = random.Random(shares.seed)
    presentations = PRESENTATIONS[:_EASY_PRESENTATIONS] if easy else PRESENTATIONS
    # A wording of a complaint belongs to one split, so held-out cases are not training cases over again.
    wordings = {presentation: _wordings(presentation) for presentation in presentations}
    splits = {text: split for texts in wordings.values() for text, split in assign(texts, {}, shares).items()}
    ids = [f"sample-{number}" for number in range(cases)]
    for position, (case_id, split) in enumerate(sorted(assign(ids, {}, shares).items(), key=lambda item: item[1])):
        presentation = presentations[position // 2 % len(presentations)]
        disease = presentation.diseases[position % 2]
        complaint = rng.choice([text for text in wordings[presentation] if splits[text] == split])
        background = [] if easy else [rng.choice(answers) for answers in BACKGROUND.values()]
        facts, record = [rng.choice(disease.answers), *background], tuple[Finding, ...]()
        if wording.tests:  # The patient can then tell nothing that decides it.
            facts[0], record = _NOTHING_ELSE, _record(presentation, position % 2)
        case = ConsultationCase(
            id=case_id,
            patient=case_id,
            group=presentation.category,
            complaint=complaint,
            facts=tuple(Fact(text=text) for text in facts),
            ground_truth=Reference(diagnosis=disease.name, recommendation="" if easy else disease.advice),
            named=True,
            record=record,
        )
        data.add(case, _demonstration(data, case, presentation, rng.choice(presentations)), split)
    return data


def _record(presentation: Presentation, disease: int) -> tuple[Finding, ...]:
    name, *results = TESTS[presentation.category]
    return Finding(headings=("Vital signs",), result="Normal."), Finding(headings=(name,), result=results[disease])


def _wordings(presentation: Presentation) -> list[str]:
    def worded(opening: str, complaint: str) -> str:
        starts_sentence = opening.startswith("{") or ". {" in opening
        return opening.format(complaint if starts_sentence else complaint.replace("My", "my").replace("There", "there"))

    return [worded(*pair) for pair in product(OPENINGS, presentation.complaints)]


def _demonstration(
    data: Consultations, case: ConsultationCase, actual: Presentation, asked: Presentation
) -> list[Exchange]:
    """Return an SFT dialogue that asks a random question and reads the answer rightly. RL must learn what to ask."""
    if asked is actual:
        disease = next(disease for disease in actual.diseases if disease.name == case.ground_truth.diagnosis)
        thought = "The result settles it." if case.record else f"{disease.finding}."
    else:
        # The guess is fixed: a random one would be noise that drowns out the dialogues which read an answer.
        disease, thought = actual.diseases[0], "I must guess."
    verdict = Verdict(disease.name, disease.advice if case.ground_truth.recommendation else "")
    if case.record:
        return [data.order(case, TESTS[asked.category][0], "A test will tell."), Exchange(write_move(thought, verdict))]
    return [
        Exchange(write_move(f"Check {asked.topic}.", Question(asked.question)), scripted_answer(asked.question, case)),
        Exchange(write_move(thought, verdict)),
    ]
