"""Translate the keys of the trainers that MedRL's users come from, by the table in other_trainers.yaml."""

from functools import cache
from pathlib import Path

import yaml

_SECTIONS = {"env.env_llm.": "DoctorAgent-RL", "worker.": "Comparative-R1 (EasyR1)"}
_ALSO_IN_SFT = ("model.", "actor.optim.", "actor.freeze_vision_tower")
"""`medrl sft` has these keys of `actor_rollout_ref` too, without that prefix and without `actor`."""
_PAGE = "docs/coming-from.md"


@cache
def known_keys() -> dict[str, dict[str, str]]:
    return dict(yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text()))


def translation(key: str, sft: bool = False) -> str | None:
    """Return a message that says what takes the place of another trainer's key or flag, or None if it is no such."""
    name = key.removeprefix("--").lower()
    for trainer, keys in known_keys().items():
        if ours := keys.get(name):
            command = "train"
            if sft and (short := ours.removeprefix("actor_rollout_ref.")).startswith(_ALSO_IN_SFT):
                command, ours = "sft", short.removeprefix("actor.")
            return f"{key} belongs to {trainer}. For `medrl {command}`, write for example {ours}. See {_PAGE}."
    owner = next((trainer for section, trainer in _SECTIONS.items() if name.startswith(section)), None)
    return owner and f"{key} belongs to {owner}. {_PAGE} lists what takes the place of its keys."
