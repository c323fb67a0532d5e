"""The `medrl data` commands share these options, command factories and output."""

from collections.abc import Callable, Iterable
from enum import StrEnum
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any

import typer

from verl_ext.registry import MIX

if TYPE_CHECKING:
    from data_builders.dataset import Dataset
    from data_builders.reader import Reader
    from data_builders.splits import Shares

Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Hydra overrides, such as experiment=NAME.")
]
DataPath = Annotated[Path | None, typer.Option("--data_path", help="The file to read.")]
Download = Annotated[bool, typer.Option("--download", help="Fetch it from its makers, where they publish it.")]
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
AllowOverlap = Annotated[
    bool, typer.Option("--allow_overlap", help="Keep training cases that repeat a held-out text or image.")
]

MAX_SIZE = 1024


class Split(StrEnum):
    train = "train"
    val = "val"
    test = "test"


OneSplit = Annotated[Split | None, typer.Option(help="Put every case in this split, as for a benchmark's test file.")]


def listed(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def reader_and_folders(
    column: list[str] | None, where: list[str] | None, image_dir: list[Path] | None, encoding: str | None
) -> tuple["Reader", list[Path]]:
    from data_builders.reader import Reader

    return Reader.from_flags(column or [], where or [], encoding), [each.expanduser() for each in image_dir or ()]


def table_source(name: str, summary: str, builder: str, wording: str) -> Callable[..., None]:
    """Return the command for a builder of text cases. `builder` and `wording` are given as `package.module:name`."""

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
        allow_overlap: AllowOverlap = False,
    ) -> None:
        from data_builders.splits import Shares

        shares, (reader, _) = Shares(val_share, test_share, seed), reader_and_folders(column, where, None, encoding)
        templates, path = resolve_name(wording)(prompts), given_or_downloaded(name, data_path, download, output_dir)
        write_and_report(resolve_name(builder)(path, reader, templates), output_dir, shares, tokenizer, allow_overlap)

    build.__doc__ = summary
    return build


def cases_source(summary: str, read: Callable[[Path], Iterable[Any]] | None = None) -> Callable[..., None]:
    """Return a `medrl data` command. `read` gives a file's cases; without it, a table has a column for each field."""

    def build(
        output_dir: OutputDir,
        overrides: Annotated[list[str], typer.Argument(metavar="env.name=FILE.py:Class [KEY=VALUE]...")],
        data_path: DataPath = None,
        image_dir: ImageDirs = None,
        max_size: MaxSize = MAX_SIZE,
        skip_bad_rows: SkipBadRows = False,
        column: Columns = None,
        where: Where = None,
        encoding: Encoding = None,
        val_share: ValShare = 0.1,
        test_share: TestShare = 0.1,
        seed: Seed = 0,
        tokenizer: Tokenizer = None,
        allow_overlap: AllowOverlap = False,
    ) -> None:
        from data_builders import own_task
        from data_builders.images.store import open_image_store
        from data_builders.splits import Shares
        from envs.core.errors import UserError
        from verl_ext.planning.compose import compose_config
        from verl_ext.planning.tasks import make_env

        shares, path = Shares(val_share, test_share, seed), given_or_downloaded("cases", data_path, False, output_dir)
        reader, folders = reader_and_folders(column, where, image_dir, encoding)
        config, problems = compose_config(overrides, "eval")
        if problems or config.env.name == MIX or (read and (column or where or encoding)):
            raise UserError(*problems or ["Give one task. A source with a reader of its own takes no table's options."])
        env = make_env(config)
        with open_image_store(output_dir.expanduser(), max_size, skip_bad_rows) as image_store:
            if read:
                dataset = own_task.dataset_of(env, own_task.read_by(read, path), [path], image_store)
            else:
                dataset = own_task.dataset_from_table(env, path, reader, image_store, folders)
            write_and_report(dataset, output_dir, shares, tokenizer, allow_overlap)

    build.__doc__ = summary
    return build


def write_and_report(
    dataset: "Dataset", output_dir: Path, shares: "Shares", tokenizer: str | None, allow_overlap: bool = False
) -> None:
    from data_builders.overview import Overview
    from data_builders.writer import write
    from verl_ext.cli.build_summary import describe, token_counter
    from verl_ext.reporting.console import printable

    tokens, overview = token_counter(tokenizer), Overview()
    for note in dataset.notes:
        print(printable(f"Note: {note}"))
    manifest = write(dataset, output_dir.expanduser(), shares, overview, allow_overlap)
    lines = [f"Built {manifest['cases']} cases in {output_dir}", *describe(manifest, overview, tokens)]
    lines += [f"Warning: {each}" for each in (dataset.image_store.warnings() if dataset.image_store else ())]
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
