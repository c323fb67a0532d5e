"""The declaration of the question task, with its `medrl data` command."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated, Any, ClassVar

import typer

from verl_ext.cli import data_options as options
from verl_ext.task import Display, SampleRequest, Task


class AnswerFormat(StrEnum):
    letter = "letter"
    text = "text"
    from_0 = "from_0"
    from_1 = "from_1"


def qa(
    data_path: options.FileOrFolder,
    output_dir: options.OutputDir,
    split: options.OneSplit = None,
    answer_format: Annotated[
        AnswerFormat | None,
        typer.Option("--answer_format", help="How an answer names its option, where the file leaves that open."),
    ] = None,
    image_dir: options.ImageDirs = None,
    max_size: options.MaxSize = options.MAX_SIZE,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip_bad_rows", help="Leave out questions with a bad image or no answer, and list them.")
    ] = False,
    column: options.Columns = None,
    where: options.Where = None,
    encoding: options.Encoding = None,
    val_share: options.ValShare = 0.1,
    test_share: options.TestShare = 0.1,
    seed: options.Seed = 0,
    prompts: options.Prompts = None,
    tokenizer: options.Tokenizer = None,
    allow_overlap: options.AllowOverlap = False,
) -> None:
    """Questions: your own table, MedQA, MedMCQA, MedXpertQA, PubMedQA, MedCalc-Bench, VQA-RAD or SLAKE."""
    from data_builders.images.store import open_image_store
    from data_builders.qa import examples, files
    from data_builders.splits import Shares
    from envs.qa.wording import Wording

    shares, wording, notes = Shares(val_share, test_share, seed), Wording(prompts), list[str]()
    reader, folders = options.reader_and_folders(column, where, image_dir, encoding)
    found = files.read(data_path.expanduser(), reader, answer_format and answer_format.value, notes)
    with open_image_store(output_dir.expanduser(), max_size, skip_bad_rows) as image_store:
        dataset = examples.build(found, image_store, folders, wording, shares, split and split.value)
        dataset.notes += notes
        options.write_and_report(dataset, output_dir, shares, tokenizer, allow_overlap)


class QaTask(Task):
    env = "envs.qa.env:QuestionAnswering"
    sources: ClassVar = {"qa": qa}
    display = Display(side_by_side={"prediction": "The model's answer", "ground_truth": "The right answer"})
    grades: ClassVar = {"answer": "accuracy"}
    reference_column = "reference"

    def sample(self, request: SampleRequest) -> Any:
        from data_builders.qa.sample import build

        image_store = request.image_store if request.env.config.image_sample else None
        return build(request.cases, request.env.wording, request.shares.seed, image_store)

    def unlabelled(self, env: Any, request: Any, image_store: Any) -> Any:
        from data_builders.qa.unlabelled import read

        return read(request, image_store)

    def labelled_cases(self, env: Any, rows: Any) -> Iterator[Any]:
        from data_builders.qa.files import labelled_questions

        return labelled_questions(rows)

    def as_reply(self, env: Any, case: Any, field: str, text: str) -> str:
        if case.options and env.config.shuffle_options == "always":
            raise ValueError("its reply is to the options in their stored order. Add env.shuffle_options=never")
        return text
