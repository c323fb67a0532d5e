"""The declaration of the self-play task."""

from typing import Any, ClassVar

from verl_ext.cli.data_options import Overrides, table_source
from verl_ext.task import Display, SampleRequest, Task
from verl_ext.tasks.selfplay.sources import medec

_NOTES = "Your own clinical notes, or pairs of them, for self-play."
_CURVES = ("win_rate", "vcf_", "rejection", "injector_", "assessor_", "total_generations", "running_baseline")


def _referee(overrides: Overrides = None) -> None:
    """Measure how often self-play's referee agrees with labelled pairs of notes."""
    from verl_ext.tasks.selfplay.referee import measure_referee

    measure_referee(overrides or [])


class SelfPlayTask(Task):
    env = "envs.selfplay.env:SelfPlay"
    sources: ClassVar = {
        "notes": table_source("notes", _NOTES, "data_builders.selfplay.table:build", "envs.selfplay.wording:Wording"),
        "medec": medec,
    }
    commands: ClassVar = {"referee": _referee}
    code_keys = ("vcf.filters",)
    prediction_role = "assessor"
    grades: ClassVar = {"verdict": "reward/game"}
    display = Display(
        diff=("The injector's edit", "original_note", "injector_note"),
        sections={"Self-play": _CURVES},
        stacked={"rejection_counts_by_reason/": "filter's reasons for rejecting"},
    )

    def sample(self, request: SampleRequest) -> Any:
        from data_builders.selfplay.sample import build

        return build(request.cases, request.shares.seed, request.env.wording)

    def unlabelled(self, env: Any, request: Any, image_store: Any) -> Any:
        from data_builders.unlabelled import Unlabelled, text_rows
        from envs.selfplay.case import Label, NoteCase
        from envs.selfplay.notes import sentences_of

        found = []
        for number, row in enumerate(text_rows(request, "note"), 1):
            with row.parsing():
                own = {"sentences": sentences_of(row.text("note")), "ground_truth": Label(has_error=False)}
                case = NoteCase.model_validate({"id": row.place, "patient": row.place, "labelled": False, **own})
            found.append(Unlabelled(case, {"id": row.text("id") or f"row-{number}"}))
        return found
