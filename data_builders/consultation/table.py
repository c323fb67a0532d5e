"""Build consultations from a user's own table of cases."""

from pathlib import Path

from data_builders.columns import GROUPING
from data_builders.consultation.examples import Consultations
from data_builders.consultation.facts import split_facts
from data_builders.consultation.findings import findings_in
from data_builders.reader import Reader
from envs.consultation.case import ConsultationCase, Reference
from envs.consultation.wording import Wording
from envs.core.episode import derive_seed
from rewards.diagnosis import is_name


def build(path: Path, reader: Reader, wording: Wording) -> Consultations:
    data = Consultations("consultation", "consultation", credit="The user's own cases.", files=[path], wording=wording)
    seen = set()
    required = ["complaint", "facts", "diagnosis", *["tests"] * wording.tests]
    for row in reader.rows(path, required, ["recommendation", "category", "id", *GROUPING]):
        with row.parsing():
            complaint, facts = row.text("complaint"), split_facts(row.get("facts"))
            record = findings_in(row.get("tests")) if wording.tests else ()
            truth = Reference(diagnosis=row.text("diagnosis"), recommendation=row.text("recommendation"))
            # Without ids, rows that tell the same story are one patient, and so stay in one split.
            story = f"{derive_seed(complaint, *map(str, facts)):014x}"
            story += f"-{row.split}" if row.split else ""
            content = (
                f"{derive_seed(story, truth.diagnosis, truth.recommendation, row.patient, *map(str, record)):014x}"
            )
            case = ConsultationCase(
                id=row.text("id") or content,
                patient=row.patient or story,
                group=row.text("category") or None,
                complaint=complaint,
                facts=tuple(facts),
                ground_truth=truth,
                named=is_name(truth.diagnosis),
                record=record,
            )
        data.state_split(row.place, case.patient, row.split)
        if (digest := hash(case)) in seen:
            data.counts["duplicate rows dropped"] += 1
            continue
        seen.add(digest)
        data.add_with_routine_dialogue(case)
    return data
