"""The `medrl data` commands for grounding."""

import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from verl_ext.cli.building import (
    MAX_SIZE,
    Columns,
    Encoding,
    FileOrFolder,
    ImageDirs,
    MaxSize,
    OutputDir,
    Prompts,
    Seed,
    SkipBadRows,
    TestShare,
    Tokenizer,
    ValShare,
    Where,
    listed,
    reader_and_folders,
    wording_of,
    write_and_report,
)

if TYPE_CHECKING:
    from data_builders.grounding.source import Source

Splits = Annotated[list[str] | None, typer.Option("--splits", help="Those to build, as in --splits train test.")]
MoreSplits = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")]

_GROUNDING_SOURCES = {
    "ms-cxr": ("ms_cxr", {}, "MS-CXR: its CSV or COCO file, or their folder."),
    "vindr-cxr": ("vindr", {}, "VinDr-CXR, with all of an image's abnormalities as one sample."),
    "vindr-cxr-single": ("vindr", {"single": True}, "VinDr-CXR, with a sample for each image and class."),
    "padchest-gr": ("padchest", {}, "PadChest-GR: its reports' JSON, or its folder."),
    "boxes": ("table", {}, "Your own table of boxes, or COCO's JSON."),
    "grounding": ("folder", {}, "Every grounding set that a folder holds, in one data set."),
}


def add_commands(app: typer.Typer) -> None:
    for name, (module, options, summary) in _GROUNDING_SOURCES.items():
        app.command(name, help=summary)(_grounding_command(module, options))


def _grounding_command(module: str, options: dict[str, bool]) -> Callable[..., None]:
    def build(
        data_path: FileOrFolder,
        output_dir: OutputDir,
        more_splits: MoreSplits = None,
        splits: Splits = None,
        image_dir: ImageDirs = None,
        max_size: MaxSize = MAX_SIZE,
        skip_bad_rows: SkipBadRows = False,
        normalised: Annotated[bool, typer.Option("--normalised", help="For boxes: they run from 0 to 1.")] = False,
        label: Annotated[str | None, typer.Option(help="For boxes: the finding that all rows are about.")] = None,
        column: Columns = None,
        where: Where = None,
        encoding: Encoding = None,
        val_share: ValShare = 0.1,
        test_share: TestShare = 0.1,
        seed: Seed = 0,
        prompts: Prompts = None,
        tokenizer: Tokenizer = None,
    ) -> None:
        from data_builders.grounding import examples
        from data_builders.images.gallery import open_gallery
        from data_builders.splits import Shares

        own = {name: value for name, value in {"normalised": normalised, "label": label}.items() if value}
        if own and module != "table":
            raise typer.BadParameter(f"--{next(iter(own))} is for `medrl data boxes`.")
        wanted, shares, wording = (
            _wanted(splits, more_splits),
            Shares(val_share, test_share, seed),
            wording_of("grounding", prompts),
        )
        read = importlib.import_module(f"data_builders.grounding.{module}").read
        reader, folders = reader_and_folders(column, where, image_dir, encoding)
        found = read(data_path.expanduser(), reader, folders, **options, **own)
        sources: list[Source] = found if isinstance(found, list) else [found]
        with open_gallery(output_dir.expanduser(), max_size, skip_bad_rows) as gallery:
            write_and_report(examples.build(sources, gallery, wording, shares, wanted), output_dir, shares, tokenizer)

    return build


def _wanted(splits: Sequence[str] | None, more: Sequence[str] | None) -> Sequence[str]:
    from data_builders.splits import SPLITS, split_named

    if more and not splits:
        raise typer.BadParameter(f"{more[0]} belongs to no option.")
    names = listed(",".join([*(splits or ()), *(more or ())]))
    return [str(split_named(name, "--splits")) for name in names] or SPLITS
