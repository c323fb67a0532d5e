"""The `medrl data` commands for chest X-ray reports."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Annotated

import typer

from verl_ext.cli import data_options as options

_SOURCES = {
    "iu-xray": ("data_builders.report.iu_xray:read", "IU X-ray, as Kaggle, Open-i or R2Gen lay it out."),
    "mimic-cxr": ("data_builders.report.mimic_cxr:read", "MIMIC-CXR-JPG's folder, with the reports' text files."),
    "chexpert-plus": ("data_builders.report.chexpert_plus:read", "CheXpert Plus: its table, or its folder."),
    "reports": ("data_builders.report.table:read", "Your own table of image, findings and impression."),
}


def _command(summary: str, builder: str) -> Callable[..., None]:
    def build(
        data_path: options.FileOrFolder,
        output_dir: options.OutputDir,
        text_only: Annotated[bool, typer.Option("--text_only", help="Without images, for `medrl audit`.")] = False,
        frontal_only: Annotated[bool, typer.Option("--frontal_only", help="Leave lateral views out.")] = False,
        allow_missing_section: Annotated[
            bool, typer.Option("--allow_missing_section", help="Keep a study with only findings or only an impression.")
        ] = False,
        image_dir: options.ImageDirs = None,
        max_size: options.MaxSize = options.MAX_SIZE,
        skip_bad_rows: options.SkipBadRows = False,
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
        from data_builders.images.store import open_image_store
        from data_builders.report import examples
        from data_builders.splits import Shares
        from envs.report.wording import Wording

        shares, wording = Shares(val_share, test_share, seed), Wording(prompts)
        reader, folders = options.reader_and_folders(column, where, image_dir, encoding)
        source = resolve_name(builder)(data_path.expanduser(), reader, folders, text_only)
        choices = examples.Choices(frontal_only, text_only, allow_missing_section)
        with open_image_store(output_dir.expanduser(), max_size, skip_bad_rows) as image_store:
            dataset = examples.build(source, image_store, wording, shares, choices)
            options.write_and_report(dataset, output_dir, shares, tokenizer, allow_overlap)

    build.__doc__ = summary
    return build


SOURCES = {name: _command(summary, builder) for name, (builder, summary) in _SOURCES.items()}
