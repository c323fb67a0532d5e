"""Build consultations from AgentClinic's simulated clinical examinations (OSCE cases)."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_builders.consultation.examples import Consultations
from data_builders.reader import Reader, as_text
from envs.consultation.case import ConsultationCase, Fact, Reference
from envs.consultation.wording import Wording
from envs.core.episode import derive_seed

CREDIT = "AgentClinic: Schmidgall et al., github.com/SamuelSchmidgall/AgentClinic (MIT)."
_SECTIONS = {"Patient_Actor": "", "Physical_Examination_Findings": "Physical examination", "Test_Results": "Tests"}


def _leaves(value: Any, trail: tuple[str, ...]) -> Iterator[Fact]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, (*trail, key.replace("_", " ")))
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, trail)
    elif text := as_text(value):
        # "Normal" says nothing without its heading, so the fact's text includes the last two headings.
        headings = [heading for heading in trail if heading]
        yield Fact(cue=", ".join(headings[:-2]), text=f"{', '.join(headings[-2:])}: {text}")


def build(path: Path, reader: Reader, wording: Wording) -> Consultations:
    data = Consultations("agentclinic", "consultation", CREDIT, [path], wording=wording)
    for number, row in enumerate(reader.rows(path, ["OSCE_Examination"]), 1):
        with row.parsing():
            osce = row.get("OSCE_Examination")
            actor, truth = osce["Patient_Actor"], Reference(diagnosis=osce["Correct_Diagnosis"])
            symptoms = actor.get("Symptoms")
            primary = symptoms.get("Primary_Symptom") if isinstance(symptoms, dict) else None
            complaint = f"{as_text(primary) or as_text(actor['History'])} ({as_text(actor['Demographics'])})"
            facts = [fact for key, title in _SECTIONS.items() for fact in _leaves(osce.get(key), (title,))]
            case = ConsultationCase(
                id=f"agentclinic-{number}",
                patient=f"{derive_seed(complaint, truth.diagnosis):014x}",
                complaint=complaint,
                facts=data.without_giveaways(facts, truth.diagnosis, complaint),
                ground_truth=truth,
                named=True,
            )
        data.add_with_routine_dialogue(case)
    return data
