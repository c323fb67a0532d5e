"""The `medrl data` commands for consultations."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Annotated

import typer

from verl_ext.cli import data_options as options

_WORDING = "envs.consultation.wording:Wording"
_AGENTCLINIC = "data_builders.consultation.agentclinic:build"
_TABLE = "data_builders.consultation.table:build"


def _with_records(name: str, summary: str, builder: str) -> Callable[..., None]:
    """Return the command for a source whose cases can have a record of examinations and tests."""

    def build(
        output_dir: options.OutputDir,
        data_path: options.DataPath = None,
        download: options.Download = False,
        with_tests: Annotated[
            bool, typer.Option("--with_tests", help="For env.tests.enable: SFT dialogues order tests from the record.")
        ] = False,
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
        from data_builders.splits import Shares

        shares, wording = Shares(val_share, test_share, seed), resolve_name(_WORDING)(prompts, with_tests)
        reader, _ = options.reader_and_folders(column, where, None, encoding)
        path = options.given_or_downloaded(name, data_path, download, output_dir)
        options.write_and_report(
            resolve_name(builder)(path, reader, wording), output_dir, shares, tokenizer, allow_overlap
        )

    build.__doc__ = summary
    return build


SOURCES = {
    "mtmeddialog": options.table_source(
        "mtmeddialog",
        "MTMedDialog: its SFT, RL or test file, or a folder of them.",
        "data_builders.consultation.mtmeddialog:build",
        _WORDING,
    ),
    "agentclinic": _with_records("agentclinic", "AgentClinic's OSCE cases.", _AGENTCLINIC),
    "mediq": options.table_source("mediq", "MediQ's cases.", "data_builders.consultation.mediq:build", _WORDING),
    "consultation": _with_records("consultation", "Your own table of complaint, facts and diagnosis.", _TABLE),
}
