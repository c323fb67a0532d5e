"""The `medrl data` command for MEDEC."""

from typing import Annotated

import typer

from verl_ext.cli.data_options import (
    Columns,
    DataPath,
    Download,
    Encoding,
    OutputDir,
    Prompts,
    Seed,
    TestShare,
    Tokenizer,
    ValShare,
    Where,
    given_or_downloaded,
    write_and_report,
)


def medec(
    output_dir: OutputDir,
    data_path: DataPath = None,
    download: Download = False,
    resplit: Annotated[
        bool, typer.Option("--resplit", help="Divide the notes by case, whatever the files' names say.")
    ] = False,
    column: Columns = None,
    where: Where = None,
    encoding: Encoding = None,
    val_share: ValShare = 0.1,
    test_share: TestShare = 0.1,
    seed: Seed = 0,
    prompts: Prompts = None,
    tokenizer: Tokenizer = None,
) -> None:
    """MEDEC: any MS or UW file, or their folder. A file's name gives its split."""
    from data_builders.reader import Reader
    from data_builders.selfplay.medec import build
    from data_builders.splits import Shares
    from envs.selfplay.wording import Wording

    shares, reader = Shares(val_share, test_share, seed), Reader.from_flags(column or [], where or [], encoding)
    if not resplit and shares != Shares():
        raise typer.BadParameter("--val_share, --test_share and --seed need --resplit.")
    path = given_or_downloaded("medec", data_path, download, output_dir)
    write_and_report(build(path, reader, Wording(prompts), resplit), output_dir, shares, tokenizer)
