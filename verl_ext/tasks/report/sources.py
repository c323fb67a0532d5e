"""The `medrl data` commands for chest X-ray reports."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Annotated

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
    reader_and_folders,
    write_and_report,
)

_SOURCES = {
    "iu-xray": ("data_builders.report.iu_xray:read", "IU X-ray, as Kaggle, Open-i or R2Gen lay it out."),
    "mimic-cxr": ("data_builders.report.mimic_cxr:read", "MIMIC-CXR-JPG's folder, with the reports' text files."),
    "chexpert-plus": ("data_builders.report.chexpert_plus:read", "CheXpert Plus: its table, or its folder."),
    "reports": ("data_builders.report.table:read", "Your own table of image, findings and impression."),
}


def _command(summary: str, builder: str) -> Callable[..., None]:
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
        from data_builders.images.store import open_image_store
        from data_builders.report import examples
        from data_builders.splits import Shares
        from envs.report.wording import Wording

        shares, wording = Shares(val_share, test_share, seed), Wording(prompts)
        reader, folders = reader_and_folders(column, where, image_dir, encoding)
        read = resolve_name(builder)
        source = read(data_path.expanduser(), reader, folders, text_only)
        choices = examples.Choices(frontal_only, text_only, allow_missing_section)
        with open_image_store(output_dir.expanduser(), max_size, skip_bad_rows) as image_store:
            write_and_report(
                examples.build(source, image_store, wording, shares, choices), output_dir, shares, tokenizer
            )

    build.__doc__ = summary
    return build


SOURCES = {name: _command(summary, builder) for name, (builder, summary) in _SOURCES.items()}
