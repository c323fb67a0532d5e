"""The declaration of the grounding task."""

from collections.abc import Mapping
from typing import Any, ClassVar

from verl_ext.task import Display, SampleRequest, Task
from verl_ext.tasks.grounding.sources import SOURCES


class GroundingTask(Task):
    env = "envs.grounding.env:Grounding"
    sources = SOURCES
    prediction_options: ClassVar = {"phrase": "For grounding: what to find, where no column says."}
    display = Display(boxes=("predicted_boxes", "true_boxes"), private_metrics=("map50", "mean_iou"))

    def sample(self, request: SampleRequest) -> Any:
        from data_builders.grounding.sample import build

        return build(request.cases, request.image_store, request.env.wording, request.shares)

    def unlabelled(self, env: Any, request: Any, image_store: Any) -> Any:
        from data_builders.unlabelled import image_cases
        from envs.grounding.case import GroundingCase

        def case_of(row: Any, fields: dict[str, Any], origin: dict[str, Any]) -> GroundingCase:
            if not (phrase := row.text("phrase") or request.options["phrase"]):
                raise ValueError("nothing says what to find. Add --phrase TEXT, or a column phrase")
            origin |= {"phrase": phrase, "size": fields["images"][0].original_size}
            question = env.wording.question(phrase, origin["id"])
            return GroundingCase(**fields, question=question, source="unlabelled", label=phrase, ground_truth=())

        return image_cases(request, image_store, case_of, ["phrase"])

    def prediction(self, origin: Mapping[str, Any], answer: dict[str, Any]) -> dict[str, Any]:
        """Give the boxes in the pixels of the original image."""
        if boxes := answer.get("boxes"):
            sides = origin["size"] * 2
            answer["boxes"] = [[round(at * side, 1) for at, side in zip(box, sides, strict=True)] for box in boxes]
        return answer
