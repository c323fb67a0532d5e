"""The sample: made-up consultations that cannot be solved without asking the right question.

Its diseases are model-written and simplified, and are no clinical guidance.
"""

import random
from dataclasses import dataclass
from itertools import product

from data_builders.consultation.examples import Consultations, Exchange
from data_builders.splits import assign
from data_builders.task import SampleRequest
from envs.consultation.case import ConsultationCase, Fact, Finding, Reference
from envs.consultation.patient import scripted_answer
from envs.consultation.replies import Question, Verdict, write_move

OPENINGS = ("{}.", "Doctor, {}.", "Hello. {}.", "{} again.", "{} today.", "Lately {}.", "{}, sadly.", "Help, {}.")
BACKGROUND = {
    "Do you smoke?": ("I smoke a little.", "I never smoke."),
    "How is your sleep?": ("My sleep is poor.", "My sleep is good."),
    "What is your job?": ("My job is teaching.", "My job is driving.", "My job is cooking."),
}
"""The patient can answer these questions, but the answers do not help the diagnosis."""
TESTS = {
    "respiratory": ("Chest X-ray", "Consolidation of one lobe.", "Clear, overinflated lungs."),
    "digestive": ("Abdominal ultrasound", "Echoes with shadows in the gallbladder.", "A normal gallbladder."),
    "neurological": ("Facial examination", "No tenderness.", "Tenderness over both cheeks."),
    "musculoskeletal": ("Joint aspiration", "Blood, and no crystals.", "Needle-shaped crystals."),
    "skin": ("Skin scraping", "Mites and eggs.", "No mites."),
    "general": ("Glucose", "Twice the upper limit.", "Normal."),
    "urinary": ("Urinalysis", "Red cells only.", "White cells and nitrites."),
    "cardiac": ("Stress ECG", "ST depression.", "No changes."),
}
"""Where tests can be ordered, each category has one that tells its two diseases apart, and its result in each."""

_CREDIT = "Synthetic and model-written. No real patient, and no clinical guidance."
_EASY_PRESENTATIONS = 3
_NOTHING_ELSE = "I have no other trouble."


@dataclass(frozen=True)
class Disease:
    name: str
    finding: str
    """The words in which the doctor sums up the answer that points to this disease."""
    answers: tuple[str, ...]
    advice: str


@dataclass(frozen=True)
class Presentation:
    """A complaint that fits two diseases, with the one question that tells them apart."""

    category: str
    complaints: tuple[str, ...]
    topic: str
    question: str
    diseases: tuple[Disease, Disease]


PRESENTATIONS = (
    Presentation(
        "respiratory",
        ("I have a cough", "I keep coughing", "I can't shake this cough", "My cough is bothering me"),
        "fever",
        "Do you have a fever?",
        (
            Disease("pneumonia", "High fever", ("I have a high fever.", "Yes, a high fever."), "Take antibiotics."),
            Disease("asthma", "No fever", ("I have no fever.", "No fever at all."), "Use an inhaler."),
        ),
    ),
    Presentation(
        "digestive",
        ("My stomach hurts", "I have stomach pain", "My stomach is sore", "I have an ache in my stomach"),
        "meals",
        "Do meals change it?",
        (
            Disease(
                "gallstones",
                "Worse with meals",
                ("Meals make it worse.", "It is worse after meals."),
                "Get an ultrasound.",
            ),
            Disease(
                "ulcer",
                "Better with meals",
                ("Meals make it better.", "It is better after meals."),
                "Take an acid blocker.",
            ),
        ),
    ),
    Presentation(
        "neurological",
        ("I have a headache", "My head hurts", "My head is pounding", "I have pain in my head"),
        "light",
        "Does light bother you?",
        (
            Disease("migraine", "Light hurts", ("Light hurts my eyes.", "Yes, light hurts."), "Rest in a dark room."),
            Disease(
                "sinusitis", "Light is fine", ("Light is fine.", "No, light is fine for me."), "Rinse with saline."
            ),
        ),
    ),
    Presentation(
        "musculoskeletal",
        ("My knee is swollen", "I have a painful knee", "My knee aches", "I can hardly bend my knee"),
        "injury",
        "Was there an injury?",
        (
            Disease(
                "sprain",
                "An injury",
                ("I had an injury at football.", "Yes, a twisting injury."),
                "Ice and elevate it.",
            ),
            Disease(
                "gout", "No injury", ("There was no injury.", "No injury that I recall."), "Take an anti-inflammatory."
            ),
        ),
    ),
    Presentation(
        "skin",
        ("I have an itchy rash", "My skin itches", "I keep scratching", "There are itchy spots on my wrists"),
        "household",
        "Is your household affected?",
        (
            Disease(
                "scabies",
                "Household has it",
                ("My whole household has it.", "Yes, the household has it too."),
                "Apply permethrin.",
            ),
            Disease(
                "eczema",
                "Household is well",
                ("My household is well.", "No, the household is well."),
                "Moisturise daily.",
            ),
        ),
    ),
    Presentation(
        "general",
        ("I am always tired", "I have no energy", "I feel worn out", "I am exhausted"),
        "thirst",
        "Is your thirst increased?",
        (
            Disease(
                "diabetes", "Great thirst", ("I have a great thirst.", "Yes, a great thirst."), "Check blood glucose."
            ),
            Disease("anemia", "Normal thirst", ("My thirst is normal.", "No, normal thirst."), "Take iron tablets."),
        ),
    ),
    Presentation(
        "urinary",
        (
            "My side hurts",
            "I have pain in my flank",
            "There is an ache below my ribs",
            "My lower back is sore on one side",
        ),
        "urine",
        "How does your urine look?",
        (
            Disease(
                "kidney stones", "Red urine", ("My urine is red.", "The urine looks red."), "Drink plenty of water."
            ),
            Disease(
                "pyelonephritis",
                "Cloudy urine",
                ("My urine is cloudy.", "The urine looks cloudy."),
                "Give a urine culture.",
            ),
        ),
    ),
    Presentation(
        "cardiac",
        ("My chest hurts", "I get chest pain", "My chest feels tight", "I have an ache in my chest"),
        "exercise",
        "Does exercise bring it on?",
        (
            Disease(
                "angina",
                "Exercise triggers it",
                ("Exercise triggers it.", "Yes, exercise triggers it."),
                "Have a heart tracing.",
            ),
            Disease(
                "reflux",
                "Exercise is harmless",
                ("Exercise is harmless.", "No, exercise is harmless."),
                "Avoid late suppers.",
            ),
        ),
    ),
)


def build(request: SampleRequest) -> Consultations:
    """Build the sample. `easy` keeps three complaints, and drops background facts and recommendations."""
    easy, shares, task_prompts = request.easy, request.shares, request.env.prompts
    data = Consultations("sample", "consultation", _CREDIT, synthetic=True, prompts=task_prompts)
    rng = random.Random(shares.seed)
    presentations = PRESENTATIONS[:_EASY_PRESENTATIONS] if easy else PRESENTATIONS
    # A wording of a complaint belongs to one split, so held-out cases are not training cases over again.
    wordings = {presentation: _wordings(presentation) for presentation in presentations}
    splits = {text: split for texts in wordings.values() for text, split in assign(texts, {}, shares).items()}
    ids = [f"sample-{number}" for number in range(request.cases)]
    for position, (case_id, split) in enumerate(sorted(assign(ids, {}, shares).items(), key=lambda item: item[1])):
        presentation = presentations[position // 2 % len(presentations)]
        disease = presentation.diseases[position % 2]
        complaint = rng.choice([text for text in wordings[presentation] if splits[text] == split])
        background = [] if easy else [rng.choice(answers) for answers in BACKGROUND.values()]
        facts, record = [rng.choice(disease.answers), *background], tuple[Finding, ...]()
        if task_prompts.tests:  # The patient can then tell nothing that decides it.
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
