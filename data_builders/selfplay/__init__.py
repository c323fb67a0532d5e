"""The declaration of the self-play task."""

from typing import ClassVar

from data_builders.task import Display, Overrides, Source, Task, lazy

_CURVES = ("win_rate", "vcf_", "rejection", "injector_", "assessor_", "total_generations", "running_baseline")


def _source(summary: str, build: str) -> Source:
    return Source(summary, f"data_builders.selfplay.sources:{build}", path="file_or_download")


def _referee(overrides: Overrides = None) -> None:
    """Measure how often self-play's referee agrees with labelled pairs of notes."""
    measure_role = lazy("verl_ext.cli.agreement:measure_role")
    measure_role(overrides or [], "referee", lazy("data_builders.selfplay.referee:refereeing"))


class SelfPlayTask(Task):
    env = "envs.selfplay.env:SelfPlay"
    position = 3
    sources: ClassVar = {
        "notes": _source("Your own clinical notes, or pairs of them, for self-play.", "build_notes"),
        "medec": _source("MEDEC: any MS or UW file, or their folder. A file's name gives its split.", "build_medec"),
    }
    sample = lazy("data_builders.selfplay.examples:sample")
    unlabelled = lazy("data_builders.selfplay.sources:unlabelled")
    commands: ClassVar = {"referee": _referee}
    code_keys = ("vcf.filters",)
    prediction_role = "assessor"
    grades: ClassVar = {"verdict": "reward/game"}
    display = Display(
        diff=("The injector's edit", "original_note", "injector_note"),
        sections={"Self-play": _CURVES},
        stacked={"rejection_counts_by_reason/": "filter's reasons for rejecting"},
    )
