"""The built-in samples. A run falls back on its task's when it is given no data."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data_builders.dataset import Dataset
from data_builders.images.gallery import open_gallery
from data_builders.splits import Shares
from data_builders.writer import write
from envs.core import Env
from envs.core.errors import UserError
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


def write_sample(env: Env[Any], output_dir: Path) -> None:
    task = next((name for name in BUILT_IN if isinstance(env, env_class(name))), None)
    if task is None:
        raise UserError(f"{type(env).__name__} has no built-in sample. Set data.train_files.")
    with sample(task, DEFAULT_CASES, Shares(), vars(env)["wording"], output_dir) as dataset:
        write(dataset, output_dir, Shares())
