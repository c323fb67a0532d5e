"""Reading built files back, for a run."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from data_builders.dataset import FORMAT_VERSION, Turn
from data_builders.reader import Reader, Row
from envs.core import Case, Env
from envs.core.errors import UserError

_DIALOGUE = TypeAdapter(list[Turn])
Item = TypeVar("Item")


def at_most(items: list[Item], count: int) -> list[Item]:
    """The same ones in training and in evaluation. A count below 1 keeps all."""
    return random.Random(0).sample(items, count) if 0 < count < len(items) else items


def load_cases(files: Sequence[str], env: Env[Any]) -> list[tuple[Row, Case]]:
    cases = []
    for row in _rows(files, ["ability", "reward_model", "extra_info"], "train.parquet or val.parquet"):
        if row.get("ability") != env.ability:
            raise UserError(f"{row.place}: its ability is {row.get('ability')}, but this run plays {env.ability}.")
        with row.parsing():
            cases.append(
                (row, env.case_type.from_row({name: row.get(name) for name in ("reward_model", "extra_info")}))
            )
    return cases


def load_dialogues(files: Sequence[str]) -> list[tuple[Row, list[Turn]]]:
    """Where a file does not say which messages to `train` on, all the assistant's count."""
    dialogues = []
    for row in _rows(files, ["messages"], "sft_train.parquet or sft_val.parquet"):
        with row.parsing():
            turns = _DIALOGUE.validate_python(
                [{"train": message["role"] == "assistant", **message} for message in row.get("messages")]
            )
        roles = [turn.role for turn in turns]
        spoken = roles[1:] if roles[:1] == ["system"] else roles
        if spoken != ["user", "assistant"] * (len(spoken) // 2):
            raise UserError(f"{row.place}: after any system message, user and assistant must take turns, in pairs.")
        if not any(turn.train and turn.role == "assistant" for turn in turns):
            raise UserError(f"{row.place}: there is no assistant message to train on.")
        dialogues.append((row, turns))
    return dialogues


def _rows(files: Sequence[str], columns: list[str], usual: str) -> Iterator[Row]:
    for file in files:
        for row in Reader().rows(Path(file), []):
            if missing := [name for name in columns if row.get(name) is None]:
                raise UserError(f"{row.place}: no {', '.join(missing)}. Give the {usual} that `medrl data` writes.")
            with row.parsing():
                newer = (row.get("extra_info") or {}).get("format_version", FORMAT_VERSION) > FORMAT_VERSION
            if newer:
                raise UserError(f"{file} was built by a newer MedRL. Upgrade to read it.")
            yield row
