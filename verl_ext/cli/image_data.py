"""The `medrl data` commands for the image tasks."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from verl_ext.cli.building import (
    Columns,
    OutputDir,
    Prompts,
    Seed,
    TestShare,
    Tokenizer,
    ValShare,
    Where,
    wording_of,
    write_and_report,
)

if TYPE_CHECKING:
    from data_builders.grounding.source import Source

DataPath = Annotated[Path, typer.Option("--data_path", "--data_dir", help="The file to read, or its folder.")]
ImageDirs = Annotated[
    list[Path] | None, typer.Option("--image_dir", help="Where image paths start, if not beside the file.")
]
MaxSize = Annotated[int, typer.Option("--max_size", min=16, help="Pixels on the longer side. Larger images shrink.")]
SkipBadRows = Annotated[
    bool,
    typer.Option("--skip_bad_rows", help="Leave out cases with a bad image or box, and list them in the manifest."),
]
Splits = Annotated[list[str] | None, typer.Option("--splits", help="Those to build, as in --splits train test.")]
MoreSplits = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")]

MAX_SIZE = 1024
_GROUNDING_SOURCES = {
    "ms-cxr": ("ms_cxr", {}, "MS-CXR: its CSV or COCO file, or their folder."),
    "vindr-cxr": ("vindr", {}, "VinDr-CXR, with all of an image's abnormalities as one sample."),
    "vindr-cxr-single": ("vindr", {"single": True}, "VinDr-CXR, with a sample for each image and class."),
    "padchest-gr": ("padchest", {}, "PadChest-GR: its reports' JSON, or its folder."),
    "boxes": ("table", {}, "Your own table of boxes, or COCO's JSON."),
    "grounding": ("folder", {}, "Every grounding set that a folder holds, in one data set."),
}


class TargetStrategy(StrEnum):
    random = "random"
    fixed_first = "fixed_first"


def add_commands(app: typer.Typer) -> None:
    for name, (module, options, summary) in _GROUNDING_SOURCES.items():
        app.command(name, help=summary)(_grounding_command(module, options))
    app.command()(comparative)


def listed(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _grounding_command(module: str, options: dict[str, bool]) -> Callable[..., None]:
    def build(
        data_path: DataPath,
        output_dir: OutputDir,
        more_splits: MoreSplits = None,
        splits: Splits = None,
        image_dir: ImageDirs = None,
        max_size: MaxSize = MAX_SIZE,
        skip_bad_rows: SkipBadRows = False,
        normalised: Annotated[bool, typer.Option("--normalised", help="For boxes: they run from 0 to 1.")] = False,
        column: Columns = None,
        where: Where = None,
        val_share: ValShare = 0.1,
        test_share: TestShare = 0.1,
        seed: Seed = 0,
        prompts: Prompts = None,
        tokenizer: Tokenizer = None,
    ) -> None:
        from data_builders.grounding import examples
        from data_builders.images.gallery import open_gallery
        from data_builders.reader import Reader
        from data_builders.splits import Shares

        if normalised and module != "table":
            raise typer.BadParameter("--normalised is for `medrl data boxes`.")
        wanted, shares, wording = (
            _wanted(splits, more_splits),
            Shares(val_share, test_share, seed),
            wording_of("grounding", prompts),
        )
        read = importlib.import_module(f"data_builders.grounding.{module}").read
        reader, folders = Reader.from_flags(column or [], where or []), [each.expanduser() for each in image_dir or ()]
        found = read(data_path.expanduser(), reader, folders, **options, **({"normalised": True} if normalised else {}))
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


def comparative(
    data_path: DataPath,
    output_dir: OutputDir,
    train_splits: Annotated[str, typer.Option("--train_splits", help="The folds to train on.")] = "0,1,2",
    val_splits: Annotated[str, typer.Option("--val_splits")] = "3,4",
    test_splits: Annotated[str, typer.Option("--test_splits")] = "",
    folds: Annotated[int, typer.Option(min=2, help="How many stratified folds to make, if the input has none.")] = 5,
    new_folds: Annotated[bool, typer.Option("--new_folds", help="Make them although the input has some.")] = False,
    allow_shared_patients: Annotated[
        bool, typer.Option("--allow_shared_patients", help="Accept folds that share a patient.")
    ] = False,
    classes: Annotated[str, typer.Option(help="Keep only these, as in benign,malignant.")] = "",
    num_images: Annotated[int, typer.Option("--num_images", min=2, max=4, help="In a comparison.")] = 2,
    target_class_strategy: Annotated[
        TargetStrategy, typer.Option("--target_class_strategy", help="Ask for any class, or always for the first.")
    ] = TargetStrategy.random,
    num_comparative_samples: Annotated[
        int, typer.Option("--num_comparative_samples", min=0, help="For each training fold.")
    ] = 1000,
    image_dir: ImageDirs = None,
    max_size: MaxSize = MAX_SIZE,
    skip_bad_rows: SkipBadRows = False,
    column: Columns = None,
    where: Where = None,
    seed: Annotated[int, typer.Option(help="Decides new folds and the comparisons.")] = 0,
    prompts: Prompts = None,
    tokenizer: Tokenizer = None,
) -> None:
    """Labelled images: all.jsonl, a table, or a folder a class."""
    from data_builders.comparative import labels, table
    from data_builders.comparative.examples import Mix
    from data_builders.images.gallery import open_gallery
    from data_builders.reader import Reader
    from data_builders.splits import Shares

    named = {"train": train_splits, "val": val_splits, "test": test_splits}
    folds_of = {split: listed(text.casefold()) for split, text in named.items()}
    division = table.Division(folds_of, folds, allow_shared_patients)
    mix = Mix(num_images, target_class_strategy == TargetStrategy.fixed_first, num_comparative_samples, seed)
    reader, folders = Reader.from_flags(column or [], where or []), [each.expanduser() for each in image_dir or ()]
    labelled, files = labels.read(data_path.expanduser(), reader, folders)
    labelled = [replace(each, fold="") for each in labelled] if new_folds else labelled
    with open_gallery(output_dir.expanduser(), max_size, skip_bad_rows) as gallery:
        dataset = table.build(
            labelled, files, listed(classes), division, mix, gallery, wording_of("comparative", prompts)
        )
        write_and_report(dataset, output_dir, Shares(0, 0, seed), tokenizer)
