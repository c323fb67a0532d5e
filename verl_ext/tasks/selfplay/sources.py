"""The `medrl data` command for MEDEC."""

from typing import Annotated

import typer

from verl_ext.cli import data_options as options


def medec(
    output_dir: options.OutputDir,
    data_path: options.DataPath = None,
    download: options.Download = False,
    resplit: Annotated[
        bool, typer.Option("--resplit", help="Divide the notes by case, whatever the files' names say.")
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
    """MEDEC: any MS or UW file, or their folder. A file's name gives its split."""
    from data_builders.reader import Reader
    from data_builders.selfplay.medec import build
    from data_builders.splits import Shares
    from envs.selfplay.wording import Wording

    shares, reader = Shares(val_share, test_share, seed), Reader.from_flags(column or [], where or [], encoding)
    if not resplit and shares != Shares():
        raise typer.BadParameter("--val_share, --test_share and --seed need --resplit.")
    path = options.given_or_downloaded("medec", data_path, download, output_dir)
    options.write_and_report(
        build(path, reader, Wording(prompts), resplit), output_dir, shares, tokenizer, allow_overlap
    )
