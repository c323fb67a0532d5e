"""Build consultations from AgentClinic's simulated clinical examinations (OSCE cases)."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_builders.consultation.examples import Consultations
from data_builders.consultation.findings import leaves
from data_builders.reader import Reader, as_text
from envs.consultation.case import ConsultationCase, Fact, Finding, Reference
from envs.consultation.wording import Wording
from envs.core.episode import derive_seed

CREDIT = "AgentClinic: Schmidgall et al., github.com/SamuelSchmidgall/AgentClinic (MIT)."
_SECTIONS = {"Patient_Actor": "", "Physical_Examination_Findings": "Physical examination", "Test_Results": "Tests"}


def _facts(osce: Any) -> Iterator[Fact]:
    for key, title in _SECTIONS.items():
        for trail, text in leaves(osce.get(key), (title,)):
            # "Normal" says nothing without its heading, so the fact's text includes the last two headings.
            headings = [heading for heading in trail if heading]
            yield Fact(
                cue=", ".join(headings[:-2]), text=f"{', '.join(headings[-2:])}: {text}", from_record=bool(title)
            )


def _record(osce: Any) -> Iterator[Finding]:
    for key, title in _SECTIONS.items():
        for trail, text in leaves(osce.get(key)) if title else ():
            yield Finding(headings=tuple(filter(str.strip, trail)) or (title,), result=text)


def build(path: Path, reader: Reader, wording: Wording) -> Consultations:
    data = Consultations("agentclinic", "consultation", CREDIT, [path], wording=wording)
    for number, row in enumerate(reader.rows(path, ["OSCE_Examination"]), 1):
        with row.parsing():
            osce = row.get("OSCE_Examination")
            actor, truth = osce["Patient_Actor"], Reference(diagnosis=osce["Correct_Diagnosis"])
            symptoms = actor.get("Symptoms")
            primary = symptoms.get("Primary_Symptom") if isinstance(symptoms, dict) else None
            complaint = f"{as_text(primary) or as_text(actor['History'])} ({as_text(actor['Demographics'])})"
            case = ConsultationCase(
                id=f"agentclinic-{number}",
                patient=f"{derive_seed(complaint, truth.diagnosis):014x}",
                complaint=complaint,
                facts=data.without_giveaways(list(_facts(osce)), truth.diagnosis, complaint),
                ground_truth=truth,
                named=True,
                record=tuple(_record(osce)),
            )
        data.add_with_routine_dialogue(case)
    return data
