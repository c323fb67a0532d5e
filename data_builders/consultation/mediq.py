"""Build consultations from MediQ. The doctor hears the first sentence and never sees the answer options."""

import re
from pathlib import Path

from data_builders.consultation.examples import Consultations
from data_builders.consultation.facts import split_facts
from data_builders.reader import Reader
from envs.consultation.case import ConsultationCase, Fact, Reference
from envs.consultation.wording import Wording

CREDIT = "MediQ: Li et al., github.com/stellalisy/mediQ (CC BY 4.0)."


def build(path: Path, reader: Reader, wording: Wording) -> Consultations:
    data = Consultations("mediq", "consultation", CREDIT, [path], wording=wording)
    for row in reader.rows(path, ["id", "context", "facts", "answer"], ["question"]):
        if row.text("question") and "diagnos" not in row.text("question").lower():
            data.counts["cases dropped for asking something other than a diagnosis"] += 1
            continue
        with row.parsing():
            complaint, truth = split_facts(row.get("context"))[0].text, Reference(diagnosis=row.text("answer"))
            facts = [Fact(text=re.sub(r"^\d+\.\s+", "", fact.text)) for fact in split_facts(row.get("facts"))]
            case = ConsultationCase(
                id=f"mediq-{row.text('id')}",
                patient=f"mediq-{row.text('id')}",
                complaint=complaint,
                facts=data.without_giveaways(facts, truth.diagnosis, complaint),
                ground_truth=truth,
                named=True,
            )
        data.add_with_routine_dialogue(case)
    return data
