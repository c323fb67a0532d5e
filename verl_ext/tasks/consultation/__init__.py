"""The declaration of the consultation task."""

from typing import Any, ClassVar, NoReturn

from verl_ext.cli.data_options import table_source
from verl_ext.task import Display, SampleRequest, Task

_WORDING = "envs.consultation.wording:Wording"
_OPTIMISER, _ROLLOUT = "actor_rollout_ref.actor.optim", "actor_rollout_ref.rollout"
_FORMER = {f"{_OPTIMISER}.lr_warmup_steps_ratio": 0.0, f"{_ROLLOUT}.temperature": 1.0}
_SOURCES = {
    "mtmeddialog": (
        "data_builders.consultation.mtmeddialog:build",
        "MTMedDialog: its SFT, RL or test file, or a folder of them.",
    ),
    "agentclinic": ("data_builders.consultation.agentclinic:build", "AgentClinic's OSCE cases."),
    "mediq": ("data_builders.consultation.mediq:build", "MediQ's cases."),
    "consultation": ("data_builders.consultation.table:build", "Your own table of complaint, facts and diagnosis."),
}


class ConsultationTask(Task):
    env = "envs.consultation.env:Consultation"
    display = Display(hidden=("bleu_counts",))
    has_easy_sample = True
    sources: ClassVar = {name: table_source(name, text, build, _WORDING) for name, (build, text) in _SOURCES.items()}
    former_defaults: ClassVar = {
        "env": {"rewards.unanswered": -1.0},
        "consultation": _FORMER,
        "consultation_demo": _FORMER
        | {"data.shuffle": False, "data.train_batch_size": 6, f"{_ROLLOUT}.n": 8, "trainer.total_training_steps": 18}
        | {f"{_OPTIMISER}.lr_warmup_steps": -1, f"{_OPTIMISER}.betas": [0.9, 0.999]},
    }

    def sample(self, request: SampleRequest) -> Any:
        from data_builders.consultation.sample import build

        return build(request.cases, request.easy, request.shares, request.env.wording)

    def unlabelled(self, env: Any, request: Any, image_store: Any) -> NoReturn:
        from envs.core.errors import UserError

        raise UserError("`medrl predict` cannot hold a consultation, which needs a patient. Use `medrl eval`.")
