"""Build consultations from MTMedDialog's SFT, RL and test files. Their own prompts are not used."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_builders.consultation.examples import Consultations, Exchange
from data_builders.consultation.facts import split_facts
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
class _MergedCase:
    """This case is gathered from every row and file in which it occurs."""

    row: Row
    complaint: str
    truth: Reference
    facts: dict[Fact, None] = field(default_factory=dict)
    spoken: list[dict[str, str]] = field(default_factory=list)
    category: str | None = None
    in_test: bool = False


def build(path: Path, reader: Reader, wording: Wording) -> Consultations:
    """Build the data set from one MTMedDialog file, or from a folder of them."""
    files = sorted(file for file in path.iterdir() if file.suffix in (".parquet", ".json")) if path.is_dir() else [path]
    if not files:
        raise UserError(f"{path} holds no .parquet or .json file.")
    cases: dict[str, _MergedCase] = {}
    for row in (row for file in files for row in reader.rows(file, [], _COLUMNS)):
        with row.parsing():
            _gather(row, cases)

    data = Consultations("mtmeddialog", "consultation", CREDIT, files, wording=wording)
    for key, merged in cases.items():
        if not merged.facts:
            data.counts["cases dropped for having no facts"] += 1
            continue
        with merged.row.parsing():
            case = ConsultationCase(
                id=key,
                patient=key,
                group=merged.category,
                complaint=merged.complaint,
                facts=tuple(merged.facts),
                ground_truth=merged.truth,
                named=False,
            )
        data.add(case, _exchanges(merged.spoken, data), "test" if merged.in_test else None)
    return data


def _gather(row: Row, cases: dict[str, _MergedCase]) -> None:
    in_test = row.get("self_report") is not None
    if in_test:
        complaint, pairs, description = row.text("self_report"), row.get("dialogue"), row.get("enhanced_description")
        truth = Reference(diagnosis=row.text("diagnosis"), recommendation=row.text("recommendation"))
    elif row.get("prompt") is not None and row.get("reward_model") is not None:
        found = _COMPLAINT.search("\n".join(message["content"] for message in row.get("prompt")))
        if found is None:
            raise UserError(f'{row.place}: its prompt has no complaint after "Patient\'s description:".')
        complaint, known = found[1].strip(), row.get("reward_model")
        pairs, description = known.get("patient_information"), known.get("enhanced_description")
        truth = Reference(**{name: as_text(known["ground_truth"][name]) for name in ("diagnosis", "recommendation")})
    else:
        raise UserError(f"{row.place}: not MTMedDialog, whose rows have `prompt` and `reward_model`, or `self_report`.")

    # Complaints repeat, and `index` numbers rows. This key also merges the validation file, which lies inside train.
    key = f"{derive_seed(complaint, truth.diagnosis, truth.recommendation):014x}"
    merged = cases.setdefault(key, _MergedCase(row, complaint, truth))
    merged.facts |= dict.fromkeys([*filter(None, map(_fact, pairs or [])), *split_facts(description)])
    merged.in_test |= in_test
    merged.category = merged.category or row.text("category") or None
    if row.get("response") is not None:
        earlier = [message for message in row.get("prompt") if message["role"] != "system"][1:]
        merged.spoken = max(merged.spoken, [*earlier, {"role": "assistant", "content": row.text("response")}], key=len)


def _fact(pair: dict[str, Any]) -> Fact | None:
    def joined(*names: str) -> str:
        value = next((pair[name] for name in names if pair.get(name)), "")
        return " ".join(filter(None, map(as_text, value))) if isinstance(value, list) else as_text(value)

    answer = joined("patient_response", "response")
    return Fact(cue=joined("doctor_question", "question"), text=answer) if answer else None


def _exchanges(spoken: list[dict[str, str]], data: Consultations) -> list[Exchange]:
    """Return the dialogue up to its first diagnosis. Turns that RL would penalise are kept, but not trained on."""
    exchanges: list[Exchange] = []
    for message, following in zip(spoken, [*spoken[1:], None], strict=False):
        if message["role"] != "assistant":
            continue
        move = parse_move(message["content"])
        if isinstance(move, Verdict):
            return [*exchanges, Exchange(message["content"].strip(), train=bool(move.recommendation))]
        if following is None or following["role"] != "user":
            continue
        well_formed = isinstance(move, Question) and move.single
        data.counts["doctor turns kept out of the SFT loss"] += not well_formed
        exchanges.append(Exchange(message["content"].strip(), following["content"].strip(), well_formed))
    return exchanges
