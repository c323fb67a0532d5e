"""The `medrl data` commands for chest X-ray reports."""

import importlib
from collections.abc import Callable
from typing import Annotated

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
    reader_and_folders,
    wording_of,
    write_and_report,
)

_SOURCES = {
    "iu-xray": ("iu_xray", "IU X-ray, as Kaggle, Open-i or R2Gen lay it out."),
    "mimic-cxr": ("mimic_cxr", "MIMIC-CXR-JPG's folder, with the reports' text files."),
    "chexpert-plus": ("chexpert_plus", "CheXpert Plus: its table, or its folder."),
    "reports": ("table", "Your own table of image, findings and impression."),
}


def add_commands(app: typer.Typer) -> None:
    for name, (module, summary) in _SOURCES.items():
        app.command(name, help=summary)(_command(module))


def _command(module: str) -> Callable[..., None]:
    def build(
        data_path: FileOrFolder,
        output_dir: OutputDir,
        text_only: Annotated[bool, typer.Option("--text_only", help="Without images, for `medrl audit`.")] = False,
        frontal_only: Annotated[bool, typer.Option("--frontal_only", help="Leave lateral views out.")] = False,
        allow_missing_section: Annotated[
            bool, typer.Option("--allow_missing_section", help="Keep a study with only findings or only an impression.")
        ] = False,
        image_dir: ImageDirs = None,
        max_size: MaxSize = MAX_SIZE,
        skip_bad_rows: SkipBadRows = False,
        column: Columns = None,
        where: Where = None,
        encoding: Encoding = None,
        val_share: ValShare = 0.1,
        test_share: TestShare = 0.1,
        seed: Seed = 0,
        prompts: Prompts = None,
        tokenizer: Tokenizer = None,
    ) -> None:
        from data_builders.images.gallery import open_gallery
        from data_builders.report import examples
        from data_builders.splits import Shares

        shares, wording = Shares(val_share, test_share, seed), wording_of("report", prompts)
        reader, folders = reader_and_folders(column, where, image_dir, encoding)
        read = importlib.import_module(f"data_builders.report.{module}").read
        source = read(data_path.expanduser(), reader, folders, text_only)
        choices = examples.Choices(frontal_only, text_only, allow_missing_section)
        with open_gallery(output_dir.expanduser(), max_size, skip_bad_rows) as gallery:
            write_and_report(examples.build(source, gallery, wording, shares, choices), output_dir, shares, tokenizer)

    return build
