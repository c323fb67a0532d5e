"""The declaration of the consultation task."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, NoReturn

from data_builders.task import Display, ScorerLoader, Source, Task, lazy


def _source(summary: str, build: str) -> Source:
    return Source(summary, f"data_builders.consultation.sources:{build}", path="file_or_download")


class ConsultationTask(Task):
    env = "envs.consultation.env:Consultation"
    position = 1
    sources: ClassVar = {
        "mtmeddialog": _source("MTMedDialog: its SFT, RL or test file, or a folder of them.", "build_mtmeddialog"),
        "agentclinic": _source("AgentClinic's OSCE cases.", "build_agentclinic"),
        "mediq": _source("MediQ's cases.", "build_mediq"),
        "consultation": _source("Your own table of complaint, facts and diagnosis.", "build_table"),
    }
    sample = lazy("data_builders.consultation.sample:build")
    has_easy_sample = True
    fetch_scorers = lazy("verl_ext.scorers.weights:fetch_entailment")
    labelled_cases = lazy("data_builders.consultation.examples:labelled_cases")
    as_reply = lazy("data_builders.consultation.examples:as_reply")
    display = Display(hidden=("bleu_counts",))
    grades: ClassVar = {"diagnosis": "reward/diagnosis", "recommendation": "reward/recommendation"}
    ungraded_roles = ("patient",)
    reference_column = "reference"

    def scorers(self, config: Any) -> Mapping[str, ScorerLoader]:
        from envs.consultation.env import ENTAILMENT

        chosen = config.scorers.entailment
        is_used = chosen.enable and config.rewards.overlap == "meaning"
        return {ENTAILMENT: partial(lazy("verl_ext.scorers.entailment:Entailment"), chosen.model)} if is_used else {}

    def unlabelled(self, env: Any, request: Any, image_store: Any) -> NoReturn:
        from envs.core.errors import UserError

        raise UserError("`medrl predict` cannot hold a consultation, which needs a patient. Use `medrl eval`.")
