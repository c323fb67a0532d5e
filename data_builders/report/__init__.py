"""The declaration of the chest X-ray report task."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from data_builders.task import Display, ScorerLoader, Source, Task, lazy


def _source(summary: str, read: str) -> Source:
    return Source(summary, "data_builders.report.examples:build", f"data_builders.report.sources:{read}")


class ReportTask(Task):
    env = "envs.report.env:Report"
    position = 6
    sources: ClassVar = {
        "iu-xray": _source("IU X-ray, as Kaggle, Open-i or R2Gen lay it out.", "read_iu_xray"),
        "mimic-cxr": _source("MIMIC-CXR-JPG's folder, with the reports' text files.", "read_mimic_cxr"),
        "chexpert-plus": _source("CheXpert Plus: its table, or its folder.", "read_chexpert_plus"),
        "reports": _source("Your own table of image, findings and impression.", "read_table"),
    }
    sample = lazy("data_builders.report.sample:build")
    fetch_scorers = lazy("verl_ext.scorers.weights:fetch_report_scorers")
    unlabelled = lazy("data_builders.report.examples:unlabelled")
    labelled_cases = lazy("data_builders.report.examples:labelled_cases")
    display = Display(side_by_side={"report": "The model's report", "reference": "Reference"}, hidden=("bleu_counts",))
    grades: ClassVar = {"report": "reward/accuracy_cxr"}
    reference_column = "reference"

    def scorers(self, config: Any) -> Mapping[str, ScorerLoader]:
        load = lazy("verl_ext.scorers.reports:load")
        return {name: partial(load, name, getattr(config.scorers, name)) for name in config.scorers.models}
