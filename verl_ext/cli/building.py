"""The options and the output that the `medrl data` commands share."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from data_builders.dataset import Dataset
    from data_builders.reader import Reader
    from data_builders.splits import Shares

DataPath = Annotated[Path | None, typer.Option("--data_path", help="The file to read.")]
Download = Annotated[
    bool, typer.Option("--download", help="For medec, agentclinic and mediq: fetch it from its makers.")
]
Tokenizer = Annotated[str | None, typer.Option(help="A model's hub name or folder, to count tokens by.")]
Columns = Annotated[list[str] | None, typer.Option(help="NAME=COLUMN_IN_YOUR_FILE. May be repeated.")]
Where = Annotated[list[str] | None, typer.Option(help="Keep rows with COLUMN=A|B or COLUMN!=A. May be repeated.")]
Encoding = Annotated[str | None, typer.Option(help="Of the text files, such as cp1252. By default it is detected.")]
OutputDir = Annotated[Path, typer.Option("--output_dir", help="Where the parquet files and manifest.json go.")]
ValShare = Annotated[float, typer.Option("--val_share", help="The share of patients for validation.")]
TestShare = Annotated[float, typer.Option("--test_share", help="The share of patients for testing.")]
Seed = Annotated[int, typer.Option(help="Decides the split.")]
Prompts = Annotated[
    Path | None, typer.Option(help="A folder of templates: the one that you train with as env.prompts.")
]


FileOrFolder = Annotated[Path, typer.Option("--data_path", "--data_dir", help="The file to read, or its folder.")]
ImageDirs = Annotated[
    list[Path] | None, typer.Option("--image_dir", help="Where image paths start, if not beside the file.")
]
MaxSize = Annotated[int, typer.Option("--max_size", min=16, help="Pixels on the longer side. Larger images shrink.")]
SkipBadRows = Annotated[
    bool,
    typer.Option("--skip_bad_rows", help="Leave out cases with a bad image or box, and list them in the manifest."),
]

MAX_SIZE = 1024


def listed(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def reader_and_folders(
    column: list[str] | None, where: list[str] | None, image_dir: list[Path] | None, encoding: str | None
) -> tuple["Reader", list[Path]]:
    from data_builders.reader import Reader

    return Reader.from_flags(column or [], where or [], encoding), [each.expanduser() for each in image_dir or ()]


def wording_of(task: str, prompts: Path | None) -> Any:
    return importlib.import_module(f"envs.{task}.wording").Wording(prompts)


def write_and_report(dataset: "Dataset", output_dir: Path, shares: "Shares", tokenizer: str | None) -> None:
    from data_builders.overview import Overview
    from data_builders.writer import write
    from verl_ext.cli.built import describe, token_counter
    from verl_ext.reporting.console import printable

    tokens, overview = token_counter(tokenizer), Overview()
    for note in dataset.notes:
        print(printable(f"Note: {note}"))
    manifest = write(dataset, output_dir.expanduser(), shares, overview)
    lines = [f"Built {manifest['cases']} cases in {output_dir}", *describe(manifest, overview, tokens)]
    lines += [f"Warning: {each}" for each in (dataset.gallery.warnings() if dataset.gallery else ())]
    print(printable("\n".join(lines)))


def given_or_downloaded(source: str, data_path: Path | None, download: bool, output_dir: Path) -> Path:
    from data_builders import downloads
    from envs.core.errors import UserError

    if download and source not in downloads.ORIGINS:
        raise UserError(f"--download is for {', '.join(downloads.ORIGINS)}. Give --data_path.")
    if download == (data_path is not None):
        raise UserError(f"Give --data_path{', or else --download' if source in downloads.ORIGINS else ''}.")
    if data_path is not None:
        return data_path.expanduser()
    origin = downloads.ORIGINS[source]
    print(f"From github.com/{origin.repository}, commit {origin.commit}.\nLicence: {origin.licence}.", flush=True)
    return downloads.download(origin, output_dir.expanduser())
