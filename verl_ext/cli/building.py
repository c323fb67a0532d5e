"""The options and the output that the `medrl data` commands share."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from data_builders.dataset import Dataset
    from data_builders.splits import Shares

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


def wording_of(task: str, prompts: Path | None) -> Any:
    return importlib.import_module(f"envs.{task}.wording").Wording(prompts)


def write_and_report(dataset: "Dataset", output_dir: Path, shares: "Shares") -> None:
    from data_builders.writer import write
    from verl_ext.reporting.console import printable

    for note in dataset.notes:
        print(printable(f"Note: {note}"))
    manifest = write(dataset, output_dir.expanduser(), shares)
    print(f"Built {manifest['cases']} cases in {output_dir}")
    for name, count in (manifest["rows"] | manifest["counts"]).items():
        print(printable(f"  {count:>6}  {name}"))
    if skipped := manifest.get("skipped"):
        print(
            printable(f"  {len(skipped):>6}  skipped, and listed in manifest.json. The first: {skipped[0]['reason']}")
        )
    print(manifest["credit"])
