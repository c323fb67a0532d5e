"""The declaration of the symptoms task, with its `medrl data` command."""

from enum import StrEnum
from typing import Annotated, Any, ClassVar, NoReturn

import typer

from verl_ext.cli import data_options as options
from verl_ext.task import SampleRequest, Task


class TeacherName(StrEnum):
    best_questions = "best_questions"
    own_symptoms = "own_symptoms"


def symptoms(
    data_path: options.FileOrFolder,
    output_dir: options.OutputDir,
    max_questions: Annotated[
        int, typer.Option("--max_questions", min=0, help="In an SFT dialogue: the env.max_questions of your runs.")
    ] = 5,
    teacher: Annotated[
        TeacherName,
        typer.Option(help="What SFT dialogues ask: a Bayesian script's choice, or the case's own symptoms."),
    ] = TeacherName.best_questions,
    column: options.Columns = None,
    where: options.Where = None,
    encoding: options.Encoding = None,
    val_share: options.ValShare = 0.1,
    test_share: options.TestShare = 0.1,
    seed: options.Seed = 0,
    prompts: options.Prompts = None,
    tokenizer: options.Tokenizer = None,
) -> None:
    """Symptoms and diagnoses in the layout of GMD-12, SymCat or Dxy, for experiment=symptoms."""
    from data_builders.splits import Shares
    from data_builders.symptoms import teachers
    from data_builders.symptoms.files import build
    from envs.symptoms.wording import Wording

    shares, (reader, _) = Shares(val_share, test_share, seed), options.reader_and_folders(column, where, None, encoding)
    dataset = build(data_path.expanduser(), reader, Wording(prompts), shares, max_questions, getattr(teachers, teacher))
    options.write_and_report(dataset, output_dir, shares, tokenizer)


class SymptomsTask(Task):
    env = "envs.symptoms.env:Symptoms"
    sources: ClassVar = {"symptoms": symptoms}

    def sample(self, request: SampleRequest) -> Any:
        from data_builders.symptoms.sample import build

        return build(request.cases, request.shares, request.env.wording, request.env.config.max_questions)

    def unlabelled(self, env: Any, request: Any, image_store: Any) -> NoReturn:
        from envs.core.errors import UserError

        raise UserError("`medrl predict` cannot ask for symptoms, which needs a patient. Use `medrl eval`.")
