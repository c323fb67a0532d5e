"""The `medrl data` command for comparative classification."""

from dataclasses import replace
from enum import StrEnum
from typing import Annotated

import typer

from verl_ext.cli import data_options as options


class TargetStrategy(StrEnum):
    random = "random"
    fixed_first = "fixed_first"


def comparative(
    data_path: options.FileOrFolder,
    output_dir: options.OutputDir,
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
    image_dir: options.ImageDirs = None,
    max_size: options.MaxSize = options.MAX_SIZE,
    skip_bad_rows: options.SkipBadRows = False,
    column: options.Columns = None,
    where: options.Where = None,
    encoding: options.Encoding = None,
    seed: Annotated[int, typer.Option(help="Decides new folds and the comparisons.")] = 0,
    prompts: options.Prompts = None,
    tokenizer: options.Tokenizer = None,
    allow_overlap: options.AllowOverlap = False,
) -> None:
    """Labelled images: all.jsonl, a table, or a folder a class."""
    from data_builders.comparative import labels, table
    from data_builders.comparative.examples import Mix
    from data_builders.images.store import open_image_store
    from data_builders.splits import Shares
    from envs.comparative.wording import Wording

    named = {"train": train_splits, "val": val_splits, "test": test_splits}
    folds_of = {split: options.listed(text.casefold()) for split, text in named.items()}
    division = table.FoldSettings(folds_of, folds, allow_shared_patients)
    mix = Mix(num_images, target_class_strategy == TargetStrategy.fixed_first, num_comparative_samples, seed)
    reader, folders = options.reader_and_folders(column, where, image_dir, encoding)
    labelled, files = labels.read(data_path.expanduser(), reader.keeping(options.listed(classes)), folders)
    labelled = [replace(each, fold="") for each in labelled] if new_folds else labelled
    with open_image_store(output_dir.expanduser(), max_size, skip_bad_rows) as image_store:
        dataset = table.build(labelled, files, options.listed(classes), division, mix, image_store, Wording(prompts))
        options.write_and_report(
            dataset, output_dir, Shares(0, 0, seed), tokenizer, allow_overlap or allow_shared_patients
        )
