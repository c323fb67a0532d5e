"""The declaration of the consultation task."""

from typing import Any, NoReturn

from verl_ext.task import Display, SampleRequest, Task
from verl_ext.tasks.consultation.sources import SOURCES


class ConsultationTask(Task):
    env = "envs.consultation.env:Consultation"
    display = Display(hidden=("bleu_counts",))
    has_easy_sample = True
    sources = SOURCES

    def sample(self, request: SampleRequest) -> Any:
        from data_builders.consultation.sample import build

        return build(request.cases, request.easy, request.shares, request.env.wording)

    def unlabelled(self, env: Any, request: Any, image_store: Any) -> NoReturn:
        from envs.core.errors import UserError

        raise UserError("`medrl predict` cannot hold a consultation, which needs a patient. Use `medrl eval`.")
