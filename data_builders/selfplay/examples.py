"""A note's prompt and its SFT dialogues for both roles, and the sample."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from data_builders.dataset import Dataset, Example, dialogue_of
from data_builders.spool import Spool
from data_builders.task import SampleRequest
from envs.core.episode import derive_seed
from envs.selfplay import known_edits
from envs.selfplay.case import Edit, Label, NoteCase, as_text
from envs.selfplay.env import FilterSettings
from envs.selfplay.known_edits import BACKGROUND, ILLNESSES, MISFITS, PHRASINGS, Statement
from envs.selfplay.replies import TaskPrompts, Verdict, verdict_word, write_edit, write_verdict
from envs.selfplay.vcf import Filter

NO_ERROR, UNTYPED_ERROR = "no error", "error"
"""The groups of notes for which the source names no type of error."""

_FILTERS = {name: Filter(FilterSettings.model_validate({"preset": name})) for name in ("published", "lenient")}

_SAMPLE_CREDIT = "Synthetic notes, made from model-written facts and phrasings. They describe nobody."


@dataclass
class Notes(Dataset):
    examples: Spool[Example] = field(default_factory=Spool)
    prompts: TaskPrompts = field(default_factory=TaskPrompts)

    def add(self, case: NoteCase, split: str | None = None, thought: str = "", twins: str = "") -> None:
        """Add a note. SFT teaches the assessor its label, and the injector its labelled edit or a rule-made one."""
        rng = random.Random(derive_seed(case.id))
        wants_error = case.ground_truth.has_error if case.labelled else rng.random() < 0.5
        edit = _demonstration(case, wants_error, rng)
        shown, verdict = case.sentences, Verdict(**case.ground_truth.model_dump())
        dialogues = []
        if edit and case.clean:
            dialogues.append(dialogue_of(self.prompts.to_injector(case.clean, wants_error), write_edit(edit)))
            if not case.labelled:
                shown = edit.applied_to(case.sentences)
                verdict = Verdict(True, edit.sentence, case.sentences[edit.sentence]) if wants_error else verdict
        self.counts["SFT dialogues of the injector"] += len(dialogues)
        dialogues.append(dialogue_of(self.prompts.to_assessor(shown), write_verdict(verdict, thought)))
        prompt = self.prompts.to_assessor(case.sentences)
        text = as_text(case.clean or case.sentences)
        self.examples.append(Example(case, prompt, dialogues, split, text=text, twins=twins))
        self._count(case)

    def _count(self, case: NoteCase) -> None:
        self.counts["SFT dialogues of the assessor"] += 1
        if not case.labelled:
            self.counts["notes without a label, taken as correct"] += 1
        elif case.ground_truth.has_error:
            self.counts["notes with an error"] += 1
            self.counts[f"errors of type {case.group}"] += case.group != UNTYPED_ERROR
            self.counts["errors without a correction, which the injector cannot edit"] += case.clean is None
        else:
            self.counts["notes without an error"] += 1
        for name, vcf in _FILTERS.items():
            if case.error:
                passes = _passes(vcf, case.clean or (), case.error)
                self.counts[f"labelled errors that the {name} filter would pass"] += passes


def _passes(vcf: Filter, note: Sequence[str], edit: Edit) -> bool:
    return vcf.check(as_text(note), as_text(edit.applied_to(note))).reason is None


def _demonstration(case: NoteCase, wants_error: bool, rng: random.Random) -> Edit | None:
    """Return an edit for the injector to imitate, or None if no candidate passes the default filter."""
    if labelled := case.error if wants_error else case.rewording:
        edits = [labelled]
    else:
        made = known_edits.errors(case) if wants_error else known_edits.rewordings(case)
        edits = rng.sample(made, min(len(made), 8))
    return next((edit for edit in edits if _passes(_FILTERS["published"], case.clean or (), edit)), None)


def sample(request: SampleRequest) -> Notes:
    """Build synthetic notes, half of them with one value that does not fit the illness."""
    data = Notes("selfplay-sample", "selfplay", _SAMPLE_CREDIT, synthetic=True, prompts=request.env.prompts)
    rng = random.Random(derive_seed("selfplay", request.shares.seed))
    for number in range(request.cases):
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
