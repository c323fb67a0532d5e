"""The built-in sample that a run falls back on when it is given no data."""

from pathlib import Path
from typing import Any

from data_builders.consultation import sample as consultations
from data_builders.dataset import Dataset
from data_builders.selfplay import sample as notes
from data_builders.splits import Shares
from data_builders.writer import write
from envs.consultation.env import Consultation
from envs.core import Env
from envs.core.errors import UserError
from envs.selfplay.env import SelfPlay

DEFAULT_CASES = 320


def write_sample(env: Env[Any], output_dir: Path) -> None:
    dataset: Dataset
    if isinstance(env, Consultation):
        dataset = consultations.build(DEFAULT_CASES, False, Shares(), env.wording)
    elif isinstance(env, SelfPlay):
        dataset = notes.build(DEFAULT_CASES, Shares().seed, env.wording)
    else:
        raise UserError(f"{type(env).__name__} has no built-in sample. Set data.train_files.")
    write(dataset, output_dir, Shares())
