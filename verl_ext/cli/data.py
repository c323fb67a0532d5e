"""`medrl data` builds any task's sample or table of cases, and offers each task's own sources."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from verl_ext.cli import data_options as options
from verl_ext.registry import BUILT_IN, built_in_tasks, find_task


class _Sources(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """Find a subcommand, also among the sources of a user's task that `env.name=` names."""
        named = [each.removeprefix("env.name=") for each in args if each.startswith("env.name=")]
        if named and args[0] not in self.commands and (source := find_task(named[-1]).sources.get(args[0])):
            own = typer.Typer(add_completion=False, rich_markup_mode=None)
            own.command(args[0])(source)
            return args[0], typer.main.get_command(own), args[1:]
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_Sources, help="Build RL and SFT files from a data set.", no_args_is_help=True, rich_markup_mode=None
)
_FIRST = next(iter(BUILT_IN))
_WITH_EASY = " or ".join(name for name, task in built_in_tasks().items() if task.has_easy_sample)


@app.command()
def sample(
    output_dir: options.OutputDir,
    task: Annotated[str, typer.Option(help=f"Whose sample: {', '.join(BUILT_IN)}, or FILE.py:Class.")] = _FIRST,
    cases: Annotated[int, typer.Option(min=1)] = 320,
    easy: Annotated[bool, typer.Option("--easy", help=f"For {_WITH_EASY}: fewer and simpler kinds of case.")] = False,
    val_share: options.ValShare = 0.1,
    test_share: options.TestShare = 0.1,
    seed: options.Seed = 0,
    prompts: options.Prompts = None,
    tokenizer: options.Tokenizer = None,
) -> None:
    """A task's sample. The built-in ones are synthetic and model-written."""
    from data_builders.images.store import open_image_store
    from data_builders.splits import Shares
    from verl_ext.planning.compose import default_env
    from verl_ext.planning.data import sample_of
    from verl_ext.task import SampleRequest

    if not find_task(task, "--task").has_easy_sample and easy:
        raise typer.BadParameter(f"--easy is for the {_WITH_EASY} sample.")
    shares, env = Shares(val_share, test_share, seed), default_env(task, prompts)
    with open_image_store(output_dir.expanduser()) as image_store:
        options.write_and_report(
            sample_of(SampleRequest(env, cases, shares, image_store, easy)), output_dir, shares, tokenizer
        )


@app.command()
def episodes(
    run_dirs: Annotated[list[Path], typer.Argument(metavar="RUN_DIR...", help="Of `medrl eval` or `medrl train`.")],
    output_dir: options.OutputDir,
    per_case: Annotated[int, typer.Option("--per_case", min=1, help="How many different dialogues to keep.")] = 1,
    min_reward: Annotated[float | None, typer.Option("--min_reward", help="Keep none that earned less.")] = None,
    keep_wrong: Annotated[bool, typer.Option("--keep_wrong", help="Also keep wrong or unrewarded ones.")] = False,
    tokenizer: options.Tokenizer = None,
) -> None:
    """SFT files from the best episodes that any model or API has played."""
    from data_builders.splits import Shares
    from verl_ext.evaluation.best_episodes import Selection, best_episodes

    dataset = best_episodes([each.expanduser() for each in run_dirs], Selection(per_case, min_reward, keep_wrong))
    options.write_and_report(dataset, output_dir, Shares(0, 0), tokenizer)


app.command("cases")(
    options.cases_source("For an environment of your own: a table with a column for each field of its case.")
)
for _task in built_in_tasks().values():
    for _name, _source in _task.sources.items():
        app.command(_name)(_source)
