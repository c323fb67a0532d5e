"""`medrl data`."""

import importlib
from enum import StrEnum
from typing import Annotated

import typer

from verl_ext.cli import comparative_data, grounding_data, report_data
from verl_ext.cli.building import (
    Columns,
    DataPath,
    Download,
    Encoding,
    OutputDir,
    Prompts,
    Seed,
    TestShare,
    Tokenizer,
    ValShare,
    Where,
    given_or_downloaded,
    wording_of,
    write_and_report,
)

app = typer.Typer(help="Build RL and SFT files from a data set.", no_args_is_help=True, rich_markup_mode=None)

_SOURCES = {
    "mtmeddialog": ("consultation.mtmeddialog", "MTMedDialog: its SFT, RL or test file, or a folder of them."),
    "agentclinic": ("consultation.agentclinic", "AgentClinic's OSCE cases."),
    "mediq": ("consultation.mediq", "MediQ's cases."),
    "consultation": ("consultation.table", "Your own table of complaint, facts and diagnosis."),
    "notes": ("selfplay.table", "Your own clinical notes, or pairs of them, for self-play."),
}


class Task(StrEnum):
    consultation = "consultation"
    selfplay = "selfplay"
    grounding = "grounding"
    comparative = "comparative"
    report = "report"


def _add_source(name: str, module: str, summary: str) -> None:
    @app.command(name, help=summary)
    def build(
        output_dir: OutputDir,
        data_path: DataPath = None,
        download: Download = False,
        column: Columns = None,
        where: Where = None,
        encoding: Encoding = None,
        val_share: ValShare = 0.1,
        test_share: TestShare = 0.1,
        seed: Seed = 0,
        prompts: Prompts = None,
        tokenizer: Tokenizer = None,
    ) -> None:
        from data_builders.reader import Reader
        from data_builders.splits import Shares

        shares, reader = Shares(val_share, test_share, seed), Reader.from_flags(column or [], where or [], encoding)
        builder = importlib.import_module(f"data_builders.{module}")
        wording = wording_of(module.partition(".")[0], prompts)
        write_and_report(
            builder.build(given_or_downloaded(name, data_path, download, output_dir), reader, wording),
            output_dir,
            shares,
            tokenizer,
        )


for _name, (_module, _summary) in _SOURCES.items():
    _add_source(_name, _module, _summary)


@app.command()
def medec(
    output_dir: OutputDir,
    data_path: DataPath = None,
    download: Download = False,
    resplit: Annotated[
        bool, typer.Option("--resplit", help="Divide the notes by case, whatever the files' names say.")
    ] = False,
    column: Columns = None,
    where: Where = None,
    encoding: Encoding = None,
    val_share: ValShare = 0.1,
    test_share: TestShare = 0.1,
    seed: Seed = 0,
    prompts: Prompts = None,
    tokenizer: Tokenizer = None,
) -> None:
    """MEDEC: any MS or UW file, or their folder. A file's name gives its split."""
    from data_builders.reader import Reader
    from data_builders.selfplay.medec import build
    from data_builders.splits import Shares

    shares, reader = Shares(val_share, test_share, seed), Reader.from_flags(column or [], where or [], encoding)
    if not resplit and shares != Shares():
        raise typer.BadParameter("--val_share, --test_share and --seed need --resplit.")
    path = given_or_downloaded("medec", data_path, download, output_dir)
    write_and_report(build(path, reader, wording_of("selfplay", prompts), resplit), output_dir, shares, tokenizer)


@app.command()
def sample(
    output_dir: OutputDir,
    task: Annotated[Task, typer.Option(help="Whose sample.")] = Task.consultation,
    cases: Annotated[int, typer.Option(min=1)] = 320,
    easy: Annotated[
        bool, typer.Option("--easy", help="For consultation: three complaints instead of eight, and diagnoses alone.")
    ] = False,
    val_share: ValShare = 0.1,
    test_share: TestShare = 0.1,
    seed: Seed = 0,
    prompts: Prompts = None,
    tokenizer: Tokenizer = None,
) -> None:
    """The built-in sample: synthetic, model-written cases."""
    from data_builders import samples
    from data_builders.splits import Shares

    if easy and task != Task.consultation:
        raise typer.BadParameter("--easy is for the consultation sample.")
    shares = Shares(val_share, test_share, seed)
    with samples.sample(task, cases, shares, wording_of(task, prompts), output_dir.expanduser(), easy) as dataset:
        write_and_report(dataset, output_dir, shares, tokenizer)


@app.command()
def cases(
    output_dir: OutputDir,
    overrides: Annotated[list[str], typer.Argument(metavar="env.name=FILE.py:Class [KEY=VALUE]...")],
    data_path: DataPath = None,
    column: Columns = None,
    where: Where = None,
    encoding: Encoding = None,
    val_share: ValShare = 0.1,
    test_share: TestShare = 0.1,
    seed: Seed = 0,
    tokenizer: Tokenizer = None,
) -> None:
    """For an environment of your own: a table with a column for each field of its case."""
    from data_builders.own_task import dataset_from_table
    from data_builders.reader import Reader
    from data_builders.splits import Shares
    from envs.core.errors import UserError
    from verl_ext.settings.compose import compose_config
    from verl_ext.settings.tasks import make_env

    shares, reader = Shares(val_share, test_share, seed), Reader.from_flags(column or [], where or [], encoding)
    path, (config, problems) = (
        given_or_downloaded("cases", data_path, False, output_dir),
        compose_config(overrides, "eval"),
    )
    if problems:
        raise UserError(*problems)
    env = make_env(config)
    write_and_report(dataset_from_table(env, path, reader), output_dir, shares, tokenizer)


grounding_data.add_commands(app)
app.command()(comparative_data.comparative)
report_data.add_commands(app)
