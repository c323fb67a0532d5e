"""The `medrl data` commands for grounding."""

from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated

import typer

from verl_ext.cli.data_options import (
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
    write_and_report,
)

if TYPE_CHECKING:
    from data_builders.grounding.source import Source

Splits = Annotated[list[str] | None, typer.Option("--splits", help="Those to build, as in --splits train test.")]
MoreSplits = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")]

_GROUNDING_SOURCES = {
    "ms-cxr": ("data_builders.grounding.ms_cxr:read", {}, "MS-CXR: its CSV or COCO file, or their folder."),
    "vindr-cxr": (
        "data_builders.grounding.vindr:read",
        {},
        "VinDr-CXR, with all of an image's abnormalities as one sample.",
    ),
    "vindr-cxr-single": (
        "data_builders.grounding.vindr:read",
        {"single": True},
        "VinDr-CXR, with a sample for each image and class.",
    ),
    "padchest-gr": ("data_builders.grounding.padchest:read", {}, "PadChest-GR: its reports' JSON, or its folder."),
    "boxes": ("data_builders.grounding.table:read", {}, "Your own table of boxes, or COCO's JSON."),
    "grounding": (
        "data_builders.grounding.folder:read",
        {},
        "Every grounding set that a folder holds, in one data set.",
    ),
}


def _grounding_command(summary: str, builder: str, options: dict[str, bool]) -> Callable[..., None]:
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
        from data_builders.images.store import open_image_store
        from data_builders.splits import Shares
        from envs.grounding.wording import Wording

        own = {name: value for name, value in {"normalised": normalised, "label": label}.items() if value}
        if own and not builder.endswith(".table:read"):
            raise typer.BadParameter(f"--{next(iter(own))} is for `medrl data boxes`.")
        wanted, shares, wording = (
            _wanted(splits, more_splits),
            Shares(val_share, test_share, seed),
            Wording(prompts),
        )
        read = resolve_name(builder)
        reader, folders = reader_and_folders(column, where, image_dir, encoding)
        found = read(data_path.expanduser(), reader, folders, **options, **own)
        sources: list[Source] = found if isinstance(found, list) else [found]
        with open_image_store(output_dir.expanduser(), max_size, skip_bad_rows) as image_store:
            write_and_report(
                examples.build(sources, image_store, wording, shares, wanted), output_dir, shares, tokenizer
            )

    build.__doc__ = summary
    return build


def _wanted(splits: Sequence[str] | None, more: Sequence[str] | None) -> Sequence[str]:
    from data_builders.splits import SPLITS, split_named

    if more and not splits:
        raise typer.BadParameter(f"{more[0]} belongs to no option.")
    names = listed(",".join([*(splits or ()), *(more or ())]))
    return [str(split_named(name, "--splits")) for name in names] or SPLITS


SOURCES = {
    name: _grounding_command(summary, builder, options)
    for name, (builder, options, summary) in _GROUNDING_SOURCES.items()
}
