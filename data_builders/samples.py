"""The built-in samples. A run falls back on its task's when it is given no data."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data_builders.dataset import Dataset
from data_builders.images.gallery import open_gallery
from data_builders.own_task import dataset_of
from data_builders.splits import Shares
from data_builders.writer import write
from envs.core import Env
from envs.core.errors import UserError
from envs.core.mix import tasks_of
from envs.core.registry import BUILT_IN, env_class

DEFAULT_CASES = 320


@contextmanager
def sample(
    task: str, cases: int, shares: Shares, wording: Any, output_dir: Path, easy: bool = False
) -> Iterator[Dataset]:
    """Its images last as long as the context."""
    build = importlib.import_module(f"data_builders.{task}.sample").build
    if task == "consultation":
        yield build(cases, easy, shares, wording)
    elif task == "selfplay":
        yield build(cases, shares.seed, wording)
    else:
        with open_gallery(output_dir) as gallery:
            yield build(cases, gallery, wording, shares)


def write_samples(env: Env[Any], output_dir: Path) -> list[Path]:
    """Returns each task's folder."""
    tasks = tasks_of(env)
    folders = [output_dir / key.removeprefix("env").removeprefix(".tasks.") for key in tasks]
    for task, folder in zip(tasks.values(), folders, strict=True):
        if cases := task.sample_cases():
            write(dataset_of(task, cases, []), folder, Shares())
        elif name := next((name for name in BUILT_IN if isinstance(task, env_class(name))), None):
            with sample(name, DEFAULT_CASES, Shares(), vars(task)["wording"], folder) as dataset:
                write(dataset, folder, Shares())
        else:
            raise UserError(
                f"{type(task).__name__} has no built-in sample. Set data.train_files, or give it sample_cases."
            )
    return folders
