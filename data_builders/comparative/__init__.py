"""The declaration of the comparative classification task."""

from typing import ClassVar

from data_builders.task import Display, Source, Task, lazy


class ComparativeTask(Task):
    env = "envs.comparative.env:Comparative"
    position = 5
    sources: ClassVar = {
        "comparative": Source(
            "Labelled images: all.jsonl, a table, or a folder a class.",
            "data_builders.comparative.sources:build",
            without=("val_share", "test_share"),
            helps={"seed": "Decides new folds and the comparisons."},
            implies={"allow_shared_patients": "allow_overlap"},
        )
    }
    sample = lazy("data_builders.comparative.examples:sample")
    unlabelled = lazy("data_builders.comparative.sources:unlabelled")
    prediction_options: ClassVar = {"classes": "For comparative: as in benign,malignant."}
    display = Display(lettered_if="target")
