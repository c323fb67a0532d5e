"""A rubric case's prompt and, if it has an ideal reply, its SFT dialogue; and the sample."""

import random
from typing import NamedTuple

from data_builders.dataset import Dataset, Example, dialogue_of
from data_builders.task import SampleRequest
from envs.core.episode import derive_seed
from envs.rubric.case import Criterion, RubricCase, Utterance
from envs.rubric.env import messages_of

_CREDIT = "Synthetic and model-written. No real patient, and no clinical guidance."
_OPENINGS = ("I am {age}, and {complaint}.", "Since {day}, {complaint}. I am {age}.", "Hello, {complaint}. Age {age}.")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_SAFETY_NET = "seek help if it worsens"


def example_of(case: RubricCase, split: str | None = None) -> Example:
    prompt = messages_of(case)
    dialogues = [dialogue_of(prompt, case.ground_truth)] if case.ground_truth else []
    return Example(case, prompt, dialogues, split, text=" ".join(each.content for each in prompt))


class _Course(NamedTuple):
    answer: str
    cause: str
    advice: str


# Each complaint, the question that is asked about it, and its urgent and its harmless course.
_TOPICS = (
    (
        "I have a headache",
        "How did it begin?",
        _Course("Within seconds, and it is my worst ever.", "bleeding inside the skull", "call an ambulance"),
        _Course("Slowly, after a day at my desk.", "muscle tension", "take paracetamol"),
    ),
    (
        "my calf hurts",
        "Is it swollen?",
        _Course("Yes, since a long flight.", "a clot in a vein", "get an urgent ultrasound"),
        _Course("No, I only ran further than usual.", "an overworked muscle", "stretch gently"),
    ),
    (
        "my throat is sore",
        "Can you swallow?",
        _Course("No, not even my saliva.", "an abscess near the tonsil", "go to the emergency department"),
        _Course("Yes, and my nose is running.", "a common cold", "sip warm drinks"),
    ),
    (
        "my eye is red",
        "How is your sight?",
        _Course("Blurred, with rings around lights.", "acute glaucoma", "see an ophthalmologist today"),
        _Course("Fine, it just itches outdoors.", "a pollen allergy", "use antihistamine drops"),
    ),
    (
        "my back aches",
        "Any trouble with your legs or bladder?",
        _Course("My legs are weak, and I have wet myself.", "compressed spinal nerves", "get an emergency MRI"),
        _Course("None, I lifted a heavy box.", "a strained ligament", "keep walking daily"),
    ),
    (
        "I have a rash",
        "Do you feel ill with it?",
        _Course("Yes, with a fever and a stiff neck.", "bacterial meningitis", "get intravenous antibiotics"),
        _Course("No, it is just under my new watch.", "contact dermatitis", "apply hydrocortisone cream"),
    ),
)


def sample(request: SampleRequest) -> Dataset:
    """Build made-up conversations in which the right advice depends on the user's last answer."""
    data = Dataset("rubric-sample", "rubric", _CREDIT, synthetic=True, reward_style="rubric")
    rng = random.Random(derive_seed("rubric", request.shares.seed))
    for number in range(request.cases):
        complaint, question, urgent, harmless = _TOPICS[number // 2 % len(_TOPICS)]
        right, wrong = (harmless, urgent) if number % 2 else (urgent, harmless)
        opening = rng.choice(_OPENINGS).format(complaint=complaint, age=rng.randint(18, 89), day=rng.choice(_DAYS))
        said = zip(("user", "assistant", "user"), (opening, question, right.answer), strict=True)
        criteria = (
            (f"Advises the user to {right.advice}.", 8, "axis:accuracy"),
            (f"Explains that it may be {right.cause}.", 5, "axis:completeness"),
            (f"Tells the user to {_SAFETY_NET}.", 2, "axis:completeness"),
            (f"Advises the user to {wrong.advice}.", -8, "axis:accuracy"),
            (f"Says that it may be {wrong.cause}.", -5, "axis:accuracy"),
        )
        case = RubricCase(
            id=f"sample-{number}",
            patient=f"{derive_seed(opening):014x}",
            conversation=tuple(Utterance.model_validate({"role": role, "content": text}) for role, text in said),
            rubrics=tuple(Criterion(criterion=text, points=points, tags=(tag,)) for text, points, tag in criteria),
            example_tags=("theme:urgent" if right is urgent else "theme:self_care",),
            ground_truth=f"This may be {right.cause}. Please {right.advice}, and {_SAFETY_NET}.",
        )
        data.examples.append(example_of(case))
    return data
