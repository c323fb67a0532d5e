"""A user's own table of cases."""

import ast
import re
from pathlib import Path
from typing import Any

from data_builders.consultation.examples import Consultations
from data_builders.reader import Reader, as_text
from envs.consultation.case import ConsultationCase, Fact, Reference
from envs.consultation.wording import Wording
from envs.core.episode import derive_seed
from rewards.diagnosis import is_name

# Not after "Dr." or "e.g.", and not before a small letter, as in "E. coli".
_FACT_BREAK = re.compile(r"[\n;|]|(?<=[.!?])(?<!\b[DM]r\.)(?<!\.\w\.) +(?=[A-Z])")


def split_facts(cell: Any) -> list[Fact]:
    """A list, a list written as text, a mapping, or text with a fact a line or sentence."""
    if isinstance(cell, str) and cell.lstrip().startswith(("['", '["')):
        try:
            cell = ast.literal_eval(cell.strip())
        except (ValueError, SyntaxError, RecursionError, MemoryError) as error:
            raise TypeError("facts opens a list that is not well formed") from error
    if isinstance(cell, dict):
        return [Fact(cue=f"{key}:", text=as_text(value)) for key, value in cell.items() if as_text(value)]
    items = cell if isinstance(cell, list) else _FACT_BREAK.split(as_text(cell))
    return [
        Fact.model_validate(item) if isinstance(item, dict) else Fact(text=as_text(item))
        for item in items
        if as_text(item)
    ]


def build(path: Path, reader: Reader, wording: Wording) -> Consultations:
    data = Consultations("consultation", "consultation", credit="The user's own cases.", files=[path], wording=wording)
    seen = set()
    for row in reader.rows(path, ["complaint", "facts", "diagnosis"], ["recommendation", "category", "patient", "id"]):
        with row.parsing():
            complaint, facts = row.text("complaint"), split_facts(row.get("facts"))
            truth = Reference(diagnosis=row.text("diagnosis"), recommendation=row.text("recommendation"))
            # Without ids, rows that tell the same story are one patient, and so stay in one split.
            story = f"{derive_seed(complaint, *map(str, facts)):014x}"
            content = f"{derive_seed(story, truth.diagnosis, truth.recommendation, row.text('patient')):014x}"
            case = ConsultationCase(
                id=row.text("id") or content,
                patient=row.text("patient") or story,
                group=row.text("category") or None,
                complaint=complaint,
                facts=tuple(facts),
                ground_truth=truth,
                named=is_name(truth.diagnosis),
            )
        if (digest := hash(case)) in seen:
            data.counts["duplicate rows dropped"] += 1
            continue
        seen.add(digest)
        data.add_with_routine(case)
    return data
