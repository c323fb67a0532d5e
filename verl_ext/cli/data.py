"""`medrl data`."""

import importlib
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from data_builders.dataset import Dataset
    from data_builders.splits import Shares

app = typer.Typer(help="Build RL and SFT files from a data set.", no_args_is_help=True, rich_markup_mode=None)

DataPath = Annotated[Path, typer.Option("--data_path", help="The file to read.")]
Columns = Annotated[list[str] | None, typer.Option(help="NAME=COLUMN_IN_YOUR_FILE. May be repeated.")]
Where = Annotated[list[str] | None, typer.Option(help="Keep rows with COLUMN=A|B or COLUMN!=A. May be repeated.")]
OutputDir = Annotated[Path, typer.Option("--output_dir", help="Where the parquet files and manifest.json go.")]
ValShare = Annotated[float, typer.Option("--val_share", help="The share of patients for validation.")]
TestShare = Annotated[float, typer.Option("--test_share", help="The share of patients for testing.")]
Seed = Annotated[int, typer.Option(help="Decides the split.")]
Prompts = Annotated[
    Path | None, typer.Option(help="A folder of templates: the one that you train with as env.prompts.")
]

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


def _add_source(name: str, module: str, summary: str) -> None:
    @app.command(name, help=summary)
    def build(
        data_path: DataPath,
        output_dir: OutputDir,
        column: Columns = None,
        where: Where = None,
        val_share: ValShare = 0.1,
        test_share: TestShare = 0.1,
        seed: Seed = 0,
        prompts: Prompts = None,
    ) -> None:
        from data_builders.reader import Reader
        from data_builders.splits import Shares

        shares, reader = Shares(val_share, test_share, seed), Reader.from_flags(column or [], where or [])
        builder = importlib.import_module(f"data_builders.{module}")
        wording = _wording(module.partition(".")[0], prompts)
        _write(builder.build(data_path.expanduser(), reader, wording), output_dir, shares)


for _name, (_module, _summary) in _SOURCES.items():
    _add_source(_name, _module, _summary)


@app.command()
def medec(
    data_path: DataPath,
    output_dir: OutputDir,
    resplit: Annotated[
        bool, typer.Option("--resplit", help="Divide the notes by case, whatever the files' names say.")
    ] = False,
    column: Columns = None,
    where: Where = None,
    val_share: ValShare = 0.1,
    test_share: TestShare = 0.1,
    seed: Seed = 0,
    prompts: Prompts = None,
) -> None:
    """MEDEC: any MS or UW file, or their folder. A file's name gives its split."""
    from data_builders.reader import Reader
    from data_builders.selfplay.medec import build
    from data_builders.splits import Shares

    shares, reader = Shares(val_share, test_share, seed), Reader.from_flags(column or [], where or [])
    if not resplit and shares != Shares():
        raise typer.BadParameter("--val_share, --test_share and --seed need --resplit.")
    _write(build(data_path.expanduser(), reader, _wording("selfplay", prompts), resplit), output_dir, shares)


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
) -> None:
    """The built-in sample: synthetic, model-written cases."""
    from data_builders.consultation import sample as consultations
    from data_builders.selfplay import sample as notes
    from data_builders.splits import Shares

    shares, wording = Shares(val_share, test_share, seed), _wording(task, prompts)
    if task == Task.consultation:
        _write(consultations.build(cases, easy, shares, wording), output_dir, shares)
    elif easy:
        raise typer.BadParameter("--easy is for the consultation sample.")
    else:
        _write(notes.build(cases, seed, wording), output_dir, shares)


def _wording(task: str, prompts: Path | None) -> Any:
    return importlib.import_module(f"envs.{task}.wording").Wording(prompts)


def _write(dataset: "Dataset", output_dir: Path, shares: "Shares") -> None:
    from data_builders.writer import write
    from verl_ext.reporting.console import printable

    for note in dataset.notes:
        print(f"Note: {note}")
    manifest = write(dataset, output_dir.expanduser(), shares)
    print(f"Built {manifest['cases']} cases in {output_dir}")
    for name, count in (manifest["rows"] | manifest["counts"]).items():
        print(printable(f"  {count:>6}  {name}"))
    print(manifest["credit"])
