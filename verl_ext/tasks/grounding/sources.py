"""The `medrl data` commands for grounding."""

from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated

import typer

from verl_ext.cli import data_options as options

if TYPE_CHECKING:
    from data_builders.grounding.source import Source

Splits = Annotated[list[str] | None, typer.Option("--splits", help="Those to build, as in --splits train test.")]
MoreSplits = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")]


def _command(summary: str, builder: str, **reader_options: bool) -> Callable[..., None]:
    def build(
        data_path: options.FileOrFolder,
        output_dir: options.OutputDir,
        more_splits: MoreSplits = None,
        splits: Splits = None,
        image_dir: options.ImageDirs = None,
        max_size: options.MaxSize = options.MAX_SIZE,
        skip_bad_rows: options.SkipBadRows = False,
        normalised: Annotated[bool, typer.Option("--normalised", help="For boxes: they run from 0 to 1.")] = False,
        label: Annotated[str | None, typer.Option(help="For boxes: the finding that all rows are about.")] = None,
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
        from data_builders.grounding import examples
        from data_builders.images.store import open_image_store
        from data_builders.splits import Shares
        from envs.grounding.wording import Wording

        own = {name: value for name, value in {"normalised": normalised, "label": label}.items() if value}
        if own and not builder.endswith(".table:read"):
            raise typer.BadParameter(f"--{next(iter(own))} is for `medrl data boxes`.")
        wanted = _wanted(splits, more_splits)
        shares, wording = Shares(val_share, test_share, seed), Wording(prompts)
        reader, folders = options.reader_and_folders(column, where, image_dir, encoding)
        found = resolve_name(builder)(data_path.expanduser(), reader, folders, **reader_options, **own)
        sources: list[Source] = found if isinstance(found, list) else [found]
        with open_image_store(output_dir.expanduser(), max_size, skip_bad_rows) as image_store:
            dataset = examples.build(sources, image_store, wording, shares, wanted)
            options.write_and_report(dataset, output_dir, shares, tokenizer, allow_overlap)

    build.__doc__ = summary
    return build


def _wanted(splits: Sequence[str] | None, more: Sequence[str] | None) -> Sequence[str]:
    from data_builders.splits import SPLITS, split_named

    if more and not splits:
        raise typer.BadParameter(f"{more[0]} belongs to no option.")
    names = options.listed(",".join([*(splits or ()), *(more or ())]))
    return [str(split_named(name, "--splits")) for name in names] or SPLITS


_VINDR = "data_builders.grounding.vindr:read"
SOURCES = {
    "ms-cxr": _command("MS-CXR: its CSV or COCO file, or their folder.", "data_builders.grounding.ms_cxr:read"),
    "vindr-cxr": _command("VinDr-CXR, with all of an image's abnormalities as one sample.", _VINDR),
    "vindr-cxr-single": _command("VinDr-CXR, with a sample for each image and class.", _VINDR, single=True),
    "padchest-gr": _command("PadChest-GR: its reports' JSON, or its folder.", "data_builders.grounding.padchest:read"),
    "boxes": _command(
        "Your own boxes: a table, COCO's JSON, or a Pascal VOC or YOLO folder.", "data_builders.grounding.table:read"
    ),
    "grounding": _command(
        "Every grounding set that a folder holds, in one data set.", "data_builders.grounding.folder:read"
    ),
}
