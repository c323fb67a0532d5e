"""The declaration of the consultation task."""

from typing import Any, ClassVar, NoReturn

from verl_ext.task import Display, SampleRequest, Task
from verl_ext.tasks.consultation.sources import SOURCES

_OPTIMISER, _ROLLOUT = "actor_rollout_ref.actor.optim", "actor_rollout_ref.rollout"
_FORMER = {f"{_OPTIMISER}.lr_warmup_steps_ratio": 0.0, f"{_ROLLOUT}.temperature": 1.0}


class ConsultationTask(Task):
    env = "envs.consultation.env:Consultation"
    display = Display(hidden=("bleu_counts",))
    has_easy_sample = True
    sources = SOURCES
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
