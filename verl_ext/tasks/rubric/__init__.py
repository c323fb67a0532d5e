"""The declaration of the rubric task, with its `medrl data` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar

import typer

from verl_ext.cli import data_options as options
from verl_ext.task import Display, SampleRequest, Task


def rubric(
    data_path: Annotated[Path, typer.Option("--data_path", help="The file to read.")],
    output_dir: options.OutputDir,
    split: options.OneSplit = None,
    column: options.Columns = None,
    where: options.Where = None,
    encoding: options.Encoding = None,
    val_share: options.ValShare = 0.1,
    test_share: options.TestShare = 0.1,
    seed: options.Seed = 0,
    tokenizer: options.Tokenizer = None,
    allow_overlap: options.AllowOverlap = False,
) -> None:
    """Conversations with rubrics: HealthBench, a veRL copy of it, or your own table."""
    from data_builders.rubric.table import build
    from data_builders.splits import Shares

    shares, (reader, _) = Shares(val_share, test_share, seed), options.reader_and_folders(column, where, None, encoding)
    dataset = build(data_path.expanduser(), reader, split and split.value)
    options.write_and_report(dataset, output_dir, shares, tokenizer, allow_overlap)


class RubricTask(Task):
    env = "envs.rubric.env:Rubric"
    sources: ClassVar = {"rubric": rubric}
    display = Display(sections={"Scores by tag": ("score/",)}, private_metrics=("score",))
    grades: ClassVar = {"criterion": "score"}
    reference_column = "criterion"

    def sample(self, request: SampleRequest) -> Any:
        from data_builders.rubric.sample import build

        return build(request.cases, request.shares.seed)

    def unlabelled(self, env: Any, request: Any, image_store: Any) -> Any:
        from data_builders.rubric.unlabelled import read

        return read(request)

    def labelled_cases(self, env: Any, rows: Any) -> Iterator[Any]:
        from data_builders.rubric.unlabelled import labelled_case

        return map(labelled_case, rows)

    def judged(self, fields: Any, label: bool, share: float) -> tuple[bool, float]:
        """A row's criterion is labelled met or not. One with negative points is paid when it is not met."""
        from data_builders.rubric.unlabelled import PLACEHOLDER

        first, *others = fields["criteria"]
        if [each["criterion"] for each in others] == [PLACEHOLDER.criterion]:
            return not label, float(not first["met"])
        return label, share
