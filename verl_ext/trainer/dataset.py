"""The data sets that veRL's trainers load through `data.custom_cls`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from torch.utils.data import Dataset

from data_builders.dataset import Turn
from data_builders.loader import at_most, load_dialogues
from data_builders.reader import Reader
from envs.core import Message
from verl_ext.rollout.renderer import Renderer
from verl_ext.settings.sections import file_list


class CaseRows(Dataset[dict[str, Any]]):
    """Rows as they are: the environment writes the prompts. Unlike veRL's own, it leaves no copy in a cache folder."""

    def __init__(self, data_files: Any, max_samples: int = -1, **_: Any) -> None:
        rows = (row for file in file_list(data_files) for row in Reader().rows(Path(file), []))
        self.rows = at_most(
            [{name: row.get(name) for name in ("reward_model", "extra_info")} for row in rows], max_samples
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        # veRL counts a batch by `raw_prompt`.
        return {"raw_prompt": "", "row": self.rows[index]}


def render_dialogue(renderer: Renderer, turns: Sequence[Turn]) -> tuple[list[int], list[bool]]:
    """The ids that RL would see had the model said these replies, and which of them are trained on."""
    first_reply = next(position for position, turn in enumerate(turns) if turn.role == "assistant")
    ids = renderer.opening([Message(turn.role, turn.content) for turn in turns[:first_reply]])
    trained = [False] * len(ids)
    for turn in turns[first_reply:]:
        speaks = turn.role == "assistant"
        new = renderer.reply(turn.content) if speaks else renderer.bridge(ids[-1], turn.content)
        ids += new
        trained += [speaks and turn.train] * len(new)
    return ids, trained


class Dialogues(Dataset[dict[str, torch.Tensor]]):
    def __init__(self, parquet_files: Any, tokenizer: Any, config: DictConfig, max_samples: int = -1, **_: Any) -> None:
        self._dialogues = at_most([turns for _, turns in load_dialogues(file_list(parquet_files))], max_samples)
        template_kwargs: Any = OmegaConf.to_container(config.apply_chat_template_kwargs, resolve=True)
        self._renderer = Renderer(tokenizer, template_kwargs=template_kwargs)
        self._max_length = config.max_length

    def __len__(self) -> int:
        return len(self._dialogues)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        # Only with data.truncation=right does a longer dialogue get past the checks.
        ids, trained = (part[: self._max_length] for part in render_dialogue(self._renderer, self._dialogues[index]))
        return {
            "input_ids": torch.tensor(ids),
            "position_ids": torch.arange(len(ids)),
            "loss_mask": torch.tensor(trained, dtype=torch.int64),
        }
