"""MTMedDialog's three files: SFT turns, RL cases and test cases. Their prompts are left behind."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_builders.consultation.examples import Consultations, Exchange
from data_builders.consultation.table import split_facts
from data_builders.reader import Reader, Row, as_text
from envs.consultation.case import ConsultationCase, Fact, Reference
from envs.consultation.moves import Question, Verdict, parse_move
from envs.consultation.wording import Wording
from envs.core.episode import derive_seed
from envs.core.errors import UserError

CREDIT = (
    "MTMedDialog: the DoctorAgent-RL authors, github.com/JarvisUSTC/DoctorAgent-RL (Apache-2.0); "
    "translated from IMCS21, CHIP-MDCFNPC and MedDG."
)
_COMPLAINT = re.compile(r"Patient['’]s description:(.*?)Decide next action:", re.DOTALL)
_COLUMNS = [
    *("prompt", "response", "reward_model"),
    *("self_report", "dialogue", "diagnosis", "recommendation", "enhanced_description", "category"),
]


@dataclass
class _Story:
    """One case, gathered from every row and file in which it occurs."""

    row: Row
    complaint: str
    truth: Reference
    facts: dict[Fact, None] = field(default_factory=dict)
    spoken: list[dict[str, str]] = field(default_factory=list)
    category: str | None = None
    in_test: bool = False


def build(path: Path, reader: Reader, wording: Wording) -> Consultations:
    """`path` is one file, or a folder of them."""
    files = sorted(file for file in path.iterdir() if file.suffix in (".parquet", ".json")) if path.is_dir() else [path]
    if not files:
        raise UserError(f"{path} holds no .parquet or .json file.")
    stories: dict[str, _Story] = {}
    for row in (row for file in files for row in reader.rows(file, [], _COLUMNS)):
        with row.parsing():
            _gather(row, stories)

    data = Consultations("mtmeddialog", "consultation", CREDIT, files, wording=wording)
    for key, story in stories.items():
        if not story.facts:
            data.counts["cases dropped for having no facts"] += 1
            continue
        with story.row.parsing():
            case = ConsultationCase(
                id=key,
                patient=key,
                group=story.category,
                complaint=story.complaint,
                facts=tuple(story.facts),
                ground_truth=story.truth,
                named=False,
            )
        data.add(case, _exchanges(story.spoken, data), "test" if story.in_test else None)
    return data


def _gather(row: Row, stories: dict[str, _Story]) -> None:
    in_test = row.get("self_report") is not None
    if in_test:
        complaint, pairs, description = row.text("self_report"), row.get("dialogue"), row.get("enhanced_description")
        truth = Reference(diagnosis=row.text("diagnosis"), recommendation=row.text("recommendation"))
    elif row.get("prompt") is not None and row.get("reward_model") is not None:
        found = _COMPLAINT.search("\n".join(message["content"] for message in row.get("prompt")))
        if found is None:
            raise UserError(f'{row.place}: its prompt has no complaint after "Patient\'s description:".')
        known = row.get("reward_model")
        complaint, pairs, description = (
            found[1].strip(),
            known.get("patient_information"),
            known.get("enhanced_description"),
        )
        truth = Reference(**{name: as_text(known["ground_truth"][name]) for name in ("diagnosis", "recommendation")})
    else:
        raise UserError(f"{row.place}: not MTMedDialog, whose rows have `prompt` and `reward_model`, or `self_report`.")

    # Complaints repeat, and `index` numbers rows. This key also merges the validation file, which lies inside train.
    key = f"{derive_seed(complaint, truth.diagnosis, truth.recommendation):014x}"
    story = stories.setdefault(key, _Story(row, complaint, truth))
    story.facts |= dict.fromkeys([*filter(None, map(_fact, pairs or [])), *split_facts(description)])
    story.in_test |= in_test
    story.category = story.category or row.text("category") or None
    if row.get("response") is not None:
        earlier = [message for message in row.get("prompt") if message["role"] != "system"][1:]
        story.spoken = max(story.spoken, [*earlier, {"role": "assistant", "content": row.text("response")}], key=len)


def _fact(pair: dict[str, Any]) -> Fact | None:
    def joined(*names: str) -> str:
        value = next((pair[name] for name in names if pair.get(name)), "")
        return " ".join(filter(None, map(as_text, value))) if isinstance(value, list) else as_text(value)

    answer = joined("patient_response", "response")
    return Fact(cue=joined("doctor_question", "question"), text=answer) if answer else None


def _exchanges(spoken: list[dict[str, str]], data: Consultations) -> list[Exchange]:
    """The dialogue up to its first diagnosis. Turns that RL would penalise stay as context, out of the loss."""
    exchanges: list[Exchange] = []
    for message, following in zip(spoken, [*spoken[1:], None], strict=False):
        if message["role"] != "assistant":
            continue
        move = parse_move(message["content"])
        if isinstance(move, Verdict):
            return [*exchanges, Exchange(message["content"].strip(), train=bool(move.recommendation))]
        if following is None or following["role"] != "user":
            continue
        sound = isinstance(move, Question) and move.single
        data.counts["doctor turns kept out of the SFT loss"] += not sound
        exchanges.append(Exchange(message["content"].strip(), following["content"].strip(), sound))
    return exchanges
