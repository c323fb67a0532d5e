"""The declaration of the comparative classification task."""

from typing import Any, ClassVar

from verl_ext.cli.data_options import listed
from verl_ext.task import Display, SampleRequest, Task
from verl_ext.tasks.comparative.sources import comparative


class ComparativeTask(Task):
    env = "envs.comparative.env:Comparative"
    sources: ClassVar = {"comparative": comparative}
    prediction_options: ClassVar = {"classes": "For comparative: as in benign,malignant."}
    display = Display(lettered_if="target")

    def sample(self, request: SampleRequest) -> Any:
        from data_builders.comparative.sample import build

        return build(request.cases, request.image_store, request.env.wording, request.shares)

    def unlabelled(self, env: Any, request: Any, image_store: Any) -> Any:
        from data_builders.unlabelled import image_cases
        from envs.comparative.case import ComparativeCase
        from envs.core.errors import UserError

        if len(set(classes := listed(request.options["classes"] or ""))) < 2:
            raise UserError(
                "Name the classes that the model was trained on, in their order: --classes benign,malignant."
            )
        own = {"classes": classes, "ground_truth": classes[0]}
        return image_cases(request, image_store, lambda _, fields, __: ComparativeCase.model_validate(fields | own))
