"""The built-in sample that a run falls back on when it is given no data."""

from pathlib import Path
from typing import Any

from data_builders.consultation import sample
from data_builders.splits import Shares
from data_builders.writer import write
from envs.consultation.env import Consultation
from envs.core import Env
from envs.core.errors import UserError

DEFAULT_CASES = 320


def write_sample(env: Env[Any], output_dir: Path) -> None:
    if not isinstance(env, Consultation):
        raise UserError(f"{type(env).__name__} has no built-in sample. Set data.train_files.")
    write(sample.build(DEFAULT_CASES, False, Shares(), env.wording), output_dir, Shares())
