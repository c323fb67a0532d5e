"""`medrl predict` runs a model on unlabelled inputs, and writes its answers as JSON Lines."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from data_builders import unlabelled
from data_builders.images.store import open_image_store
from data_builders.output import close_to_others
from envs.core import Case, Env
from envs.core.errors import RunFailed, UserError
from envs.core.mix import Mix
from verl_ext.cli.evaluation import open_runner, print_plan, scratch_folder
from verl_ext.cli.threshold import resolve_threshold
from verl_ext.evaluation.evaluator import PredictionEnv, as_line, with_abstention
from verl_ext.planning.build import make_plan
from verl_ext.registry import find_task
from verl_ext.reporting.console import EvaluationDisplay, printable
from verl_ext.runs.run_folder import append_lines

_AT_ONCE = 256


def predict(arguments: Sequence[str], request: unlabelled.Request, output: Path, max_size: int, skip: bool) -> None:
    if output.exists():
        raise UserError(f"{output} exists, and is not overwritten. Name a new --output.")
    items: list[unlabelled.Unlabelled] = []
    with scratch_folder() as scratch, open_image_store(output.parent, max_size, skip) as image_store:

        def read(env: Env[Case]) -> list[Case]:
            if isinstance(env, Mix):
                raise UserError("`medrl predict` is for one task. Name it with experiment or env.name.")
            items.extend(find_task(env.config.name).unlabelled(env, request, image_store))
            if not items:
                raise UserError(f"No case is left. The first was skipped so: {image_store.skipped[0]['reason']}")
            return [item.case for item in items]

        plan = make_plan(arguments, "eval", scratch / "data", unlabelled=read)
        resolve_threshold(plan)
        plan.source = str(request.path)
        plan.warnings += [f"Skipped: {each['reason']}" for each in image_store.skipped] + image_store.warnings()
        print_plan(plan, plan.policy_name)
        task = find_task(plan.env.config.name)
        lines = failed = unreadable = cut = abstained = 0
        with open_runner(plan, scratch) as runner, EvaluationDisplay() as display:
            runner = replace(runner, env=PredictionEnv(plan.env))

            async def answer_all() -> None:
                nonlocal lines, failed, unreadable, cut, abstained
                for start in range(0, len(items), _AT_ONCE):
                    some = items[start : start + _AT_ONCE]
                    played = await runner.play_all([item.case for item in some], 1, None)
                    answers = [
                        with_abstention(plan.env, item, record, as_line(task, item, record))
                        for item, [record] in zip(some, played, strict=True)
                    ]
                    if not start and all("error" in answer for answer in answers):
                        raise RunFailed(f"No case could be answered. The first: {answers[0]['error']}")
                    _append(output, answers)
                    lines, failed = lines + len(answers), failed + sum("error" in answer for answer in answers)
                    unreadable += sum(answer.get("readable") is False for answer in answers)
                    cut += sum(answer.get("cut", False) for answer in answers)
                    abstained += sum(answer.get("abstained") is True for answer in answers)
                    display.advance("cases", lines, len(items))

            asyncio.run(answer_all())
    print(printable(f"Wrote {lines} answers to {output}. In {unreadable} the reply could not be read."))
    if abstained:
        print(f"It abstained in {abstained}. Their lines have `abstained`.")
    if cut:
        print(f"The token limit cut {cut} of the replies short. Their lines have `cut`. Raise the role's max_tokens.")
    if failed:
        raise RunFailed(f"{failed} cases failed. Their lines have an `error`.")


def _append(output: Path, answers: list[dict[str, object]]) -> None:
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        append_lines(output, answers)
        close_to_others(output)
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}.") from error
