"""The declaration of the chest X-ray report task."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from verl_ext.task import Display, SampleRequest, ScorerLoader, Task
from verl_ext.tasks.report.sources import SOURCES


def _load_scorer(name: str, settings: Any, device: str) -> Any:
    import torch

    from verl_ext.models.checks import as_user_error
    from verl_ext.tasks.report.chexbert import CheXbert
    from verl_ext.tasks.report.radgraph import RadGraph

    with as_user_error(f"Point env.scorers.{name}.weights at a whole copy. {settings.weights} will not load"):
        model = (RadGraph if name == "radgraph" else CheXbert)(settings, torch.device(device))
        model.read(["There is no pleural effusion."])  # One can load, and then fail.
    return model.read


class ReportTask(Task):
    env = "envs.report.env:Report"
    sources = SOURCES
    display = Display(side_by_side={"report": "The model's report", "reference": "Reference"}, hidden=("bleu_counts",))
    grades: ClassVar = {"report": "reward/accuracy_cxr"}
    reference_column = "reference"

    def sample(self, request: SampleRequest) -> Any:
        from data_builders.report.sample import build

        return build(request.cases, request.image_store, request.env.wording, request.shares)

    def scorers(self, config: Any) -> Mapping[str, ScorerLoader]:
        return {name: partial(_load_scorer, name, getattr(config.scorers, name)) for name in config.scorers.models}

    def fetch_scorers(self, config: Any) -> tuple[Mapping[str, Any], Mapping[str, Path]]:
        from verl_ext.tasks.report.weights import find_chexbert, find_radgraph

        settings, files, chosen = dict[str, Any](), {}, config.scorers
        if "radgraph" in chosen.models:
            settings["scorers.radgraph.weights"] = str(folder := find_radgraph(chosen.radgraph))
            files["scorers.radgraph.weights"] = folder / chosen.radgraph.model_type / "weights.th"
        if "chexbert" in chosen.models:
            settings["scorers.chexbert"] = (found := find_chexbert(chosen.chexbert)).model_dump()
            files["scorers.chexbert.weights"] = Path(found.weights)
        return settings, files

    def unlabelled(self, env: Any, request: Any, image_store: Any) -> Any:
        from data_builders.report.examples import shown_views
        from data_builders.report.source import View, view_named
        from data_builders.unlabelled import image_cases
        from envs.report.case import ReportCase

        kinds: list[str] = []

        def shown(images: list[tuple[Any, Path]]) -> list[tuple[Any, Path]]:
            views = {View(path, view_named(row.text("view"))): (row, path) for row, path in images}
            if not (chosen := shown_views(list(views), frontal_only=False)):
                raise ValueError("it has no frontal or lateral view")
            kinds[:] = (view.kind for view in chosen)
            return [views[view] for view in chosen]

        def case_of(row: Any, fields: dict[str, Any], _: Any) -> ReportCase:
            return ReportCase(**fields, views=tuple(kinds), indication=row.text("indication"), findings="None.")

        return image_cases(request, image_store, case_of, ["view", "indication"], shown)

    def labelled_cases(self, env: Any, rows: Any) -> Iterator[Any]:
        from envs.report.case import ReportCase
        from envs.report.replies import parse

        for row in rows:
            read = parse(text := row.text("reference"))
            findings = read.findings or ("" if read.impression else text)
            yield ReportCase(id=row.place, patient=row.place, images=(), findings=findings, impression=read.impression)
