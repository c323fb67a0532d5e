"""Run one part of the GPU check in its own process: `python -m verl_ext.gpu_check.part PART KIND FOLDER [tiny]`."""

import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from verl_ext.gpu_check.common import Result, Setup
from verl_ext.planning.environment import process_variables
from verl_ext.runs.run_folder import append_lines
from verl_ext.startup import quick_imports


def _update(setup: Setup) -> Iterator[Result]:
    plan = setup.plan()
    os.environ.update(process_variables(plan.config, "sft", setup.folder / setup.kind, "")[0])  # As a rank without Ray.
    (setup.folder / setup.kind).mkdir()
    with quick_imports():
        from verl_ext.gpu_check.update import UpdateCheck
    rank = plan.config.actor_rollout_ref.model.lora_rank
    yield Result("what is trained", "ok", f"LoRA of rank {rank}" if rank else "all of the language model")
    yield from UpdateCheck(setup, plan).run()


def _model(setup: Setup) -> Iterator[Result]:
    with quick_imports():
        from verl_ext.gpu_check.models import make
    yield from make(setup)


def _training(setup: Setup) -> Iterator[Result]:
    with quick_imports():
        from verl_ext.gpu_check.training import train
    yield from train(setup)


def _qlora(setup: Setup) -> Iterator[Result]:
    if importlib.util.find_spec("bitsandbytes"):
        yield from _training(replace(setup, qlora=True))
    else:
        yield Result("RL steps", "not judged", "bitsandbytes is not installed")


def main(part: str, kind: Any, folder: str, tiny: str = "") -> None:
    """Run a part, and append each result to a file at once, so that it outlives a later failure."""
    setup, file = Setup(Path(folder), kind, bool(tiny)), Path(folder, f"{kind}-{part}.jsonl")
    try:
        for result in {"model": _model, "update": _update, "training": _training, "qlora": _qlora}[part](setup):
            append_lines(file, [asdict(result)])
    except Exception as error:
        traceback.print_exc()
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        append_lines(file, [asdict(Result("the rest", "failed", cause))])


if __name__ == "__main__":
    main(*sys.argv[1:])
