"""`medrl data`."""

import importlib
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from data_builders.dataset import Dataset
    from data_builders.splits import Shares

app = typer.Typer(help="Build RL and SFT files from a data set.", no_args_is_help=True, rich_markup_mode=None)

OutputDir = Annotated[Path, typer.Option("--output_dir", help="Where the parquet files and manifest.json go.")]
ValShare = Annotated[float, typer.Option("--val_share", help="The share of patients for validation.")]
TestShare = Annotated[float, typer.Option("--test_share", help="The share of patients for testing.")]
Seed = Annotated[int, typer.Option(help="Decides the split.")]
Prompts = Annotated[
    Path | None, typer.Option(help="A folder of templates: the one that you train with as env.prompts.")
]

_SOURCES = {
    "mtmeddialog": ("mtmeddialog", "MTMedDialog: its SFT, RL or test file, or a folder of them."),
    "agentclinic": ("agentclinic", "AgentClinic's OSCE cases."),
    "mediq": ("mediq", "MediQ's cases."),
    "consultation": ("table", "Your own table of complaint, facts and diagnosis."),
}


class Task(StrEnum):
    consultation = "consultation"


def _add_source(name: str, module: str, summary: str) -> None:
    @app.command(name, help=summary)
    def build(
        data_path: Annotated[Path, typer.Option("--data_path", help="The file to read.")],
        output_dir: OutputDir,
        column: Annotated[list[str] | None, typer.Option(help="NAME=COLUMN_IN_YOUR_FILE. May be repeated.")] = None,
        where: Annotated[
            list[str] | None, typer.Option(help="Keep rows with COLUMN=A|B or COLUMN!=A. May be repeated.")
        ] = None,
        val_share: ValShare = 0.1,
        test_share: TestShare = 0.1,
        seed: Seed = 0,
        prompts: Prompts = None,
    ) -> None:
        from data_builders.reader import Reader
        from data_builders.splits import Shares
        from envs.consultation.wording import Wording

        shares, reader = Shares(val_share, test_share, seed), Reader.from_flags(column or [], where or [])
        builder = importlib.import_module(f"data_builders.consultation.{module}")
        _write(builder.build(data_path.expanduser(), reader, Wording(prompts)), output_dir, shares)


for _name, (_module, _summary) in _SOURCES.items():
    _add_source(_name, _module, _summary)


@app.command()
def sample(
    output_dir: OutputDir,
    task: Annotated[Task, typer.Option(help="Whose sample.")] = Task.consultation,
    cases: Annotated[int, typer.Option(min=1)] = 320,
    easy: Annotated[
        bool, typer.Option("--easy", help="Three complaints instead of eight, and diagnoses alone.")
    ] = False,
    val_share: ValShare = 0.1,
    test_share: TestShare = 0.1,
    seed: Seed = 0,
    prompts: Prompts = None,
) -> None:
    """The built-in sample: synthetic, model-written cases."""
    from data_builders.consultation.sample import build
    from data_builders.splits import Shares
    from envs.consultation.wording import Wording

    shares = Shares(val_share, test_share, seed)
    _write(build(cases, easy, shares, Wording(prompts)), output_dir, shares)


def _write(dataset: "Dataset", output_dir: Path, shares: "Shares") -> None:
    from data_builders.writer import write

    manifest = write(dataset, output_dir.expanduser(), shares)
    print(f"Built {manifest['cases']} cases in {output_dir}")
    for name, count in (manifest["rows"] | manifest["counts"]).items():
        print(f"  {count:>6}  {name}")
    print(manifest["credit"])
