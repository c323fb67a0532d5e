"""Set up the runner and the evaluator for commands that play episodes in their own process, without training."""

import gc
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from envs.core.episode import Scorer
from envs.core.errors import RunFailed, UserError
from verl_ext.cli.machines import review_machines
from verl_ext.evaluation.evaluator import Evaluator, TooManyFailures
from verl_ext.planning.environment import NO_TELEMETRY, ON_LOOPBACK
from verl_ext.planning.placement import SCORERS
from verl_ext.planning.plan import Plan
from verl_ext.planning.scorers import scoring_models
from verl_ext.planning.token_caps import describe_token_caps
from verl_ext.reporting.console import EvaluationDisplay, printable
from verl_ext.rollout.players import Player
from verl_ext.rollout.role_binding import bind_roles
from verl_ext.rollout.runner import EpisodeRunner
from verl_ext.settings.sections import roles, served_models
from verl_ext.startup import quick_imports

# At Python's default of 700, the garbage collector keeps walking through the running episodes.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextmanager
def scratch_folder() -> Iterator[Path]:
    os.environ.update(NO_TELEMETRY | ON_LOOPBACK)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    with tempfile.TemporaryDirectory(prefix="medrl-") as temporary:
        yield Path(temporary)


def check_models(plan: Plan, scratch: Path) -> None:
    if plan.local_policy or served_models(plan.config):
        with warnings.catch_warnings(action="ignore"), quick_imports():
            from verl_ext.rollout import in_process
        scratch.mkdir(exist_ok=True)
        in_process.check(plan.config, plan.env, plan.cases, plan.local_policy, scratch)


def load_scorers(plan: Plan, only_to_check: bool = False) -> dict[str, Scorer]:
    """Load the scoring models. A check may be meant for another machine, so it loads them on the CPU."""
    if (chosen := scoring_models(plan.config, plan.stage)) is None:
        return {}
    with warnings.catch_warnings(action="ignore"), quick_imports():
        from verl_ext.scorers.host import in_process
    placed = next((each for each in plan.placement.services if each.name == SCORERS and not only_to_check), None)
    return in_process(chosen, placed.gpus[0].start if placed else None)


@contextmanager
def open_runner(plan: Plan, scratch: Path, stand_in: Player | None = None) -> Iterator[EpisodeRunner]:
    config, printed = plan.config, plan.remarks
    if not plan.machine_problems:
        check_models(plan, scratch)
        review_machines(plan)
    if plan.machine_problems:
        raise UserError(*plan.machine_problems)
    for line in plan.remarks:
        if line not in printed:
            print(printable(line), flush=True)
    if not (plan.local_policy or served_models(config)):
        yield EpisodeRunner(plan.env, bind_roles(config, plan.env, stand_in or [], {}), config.seed, load_scorers(plan))
        return
    from verl_ext.rollout.in_process import host

    scorers = load_scorers(plan)
    with host(plan, scratch) as (policy, served):
        yield EpisodeRunner(plan.env, bind_roles(config, plan.env, stand_in or policy, served), config.seed, scorers)


@contextmanager
def open_evaluator(plan: Plan, runner: EpisodeRunner, folder: Path, step: int | None = None) -> Iterator[Evaluator]:
    """Yield an evaluator with a progress display. The tracebacks of failed episodes go to errors.log."""
    handler = logging.FileHandler(folder / "errors.log", delay=True, errors="backslashreplace")
    logging.getLogger("envs").addHandler(handler)
    try:
        with EvaluationDisplay() as display:
            yield Evaluator(runner, plan.cases, display.advance, display.note, step)
    except TooManyFailures as error:
        raise RunFailed(f"{error}\nThe episodes so far are in {folder}") from None
    except OSError as error:
        raise RunFailed(f"Cannot write to the run's folder {folder}: {error}") from None
    finally:
        logging.getLogger("envs").removeHandler(handler)
        handler.close()


def print_plan(plan: Plan, policy: str) -> None:
    role_lines = "; ".join(plan.describe_role(name, policy) for name in roles(plan.config))
    lines = [f"Roles: {role_lines}", f"Cases: {len(plan.cases)} of {plan.source}"]
    lines += [describe_token_caps(plan)] if plan.stage == "eval" else []
    print(printable("\n".join([*lines, *plan.remarks])), flush=True)
