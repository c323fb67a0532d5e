"""The declaration of the grounding task."""

from collections.abc import Mapping
from typing import Any, ClassVar

from data_builders.task import Display, Source, Task, lazy


def _source(summary: str, read: str) -> Source:
    return Source(summary, "data_builders.grounding.sources:build", f"data_builders.grounding.sources:{read}")


class GroundingTask(Task):
    env = "envs.grounding.env:Grounding"
    position = 4
    sources: ClassVar = {
        "ms-cxr": _source("MS-CXR: its CSV or COCO file, or their folder.", "read_ms_cxr"),
        "vindr-cxr": _source("VinDr-CXR, with all of an image's abnormalities as one sample.", "read_vindr"),
        "vindr-cxr-single": _source("VinDr-CXR, with a sample for each image and class.", "read_vindr_single"),
        "padchest-gr": _source("PadChest-GR: its reports' JSON, or its folder.", "read_padchest"),
        "boxes": _source("Your own boxes: a table, COCO's JSON, or a Pascal VOC or YOLO folder.", "read_boxes"),
        "grounding": _source("Every grounding set that a folder holds, in one data set.", "read_folder"),
    }
    sample = lazy("data_builders.grounding.examples:phantom_sample")
    unlabelled = lazy("data_builders.grounding.sources:unlabelled")
    prediction_options: ClassVar = {"phrase": "For grounding: what to find, where no column says."}
    display = Display(boxes=("predicted_boxes", "true_boxes"), private_metrics=("map50", "mean_iou"))

    def prediction(self, origin: Mapping[str, Any], answer: dict[str, Any]) -> dict[str, Any]:
        """Give the boxes in the pixels of the original image."""
        if boxes := answer.get("boxes"):
            sides = origin["size"] * 2
            answer["boxes"] = [[round(at * side, 1) for at, side in zip(box, sides, strict=True)] for box in boxes]
        return answer
