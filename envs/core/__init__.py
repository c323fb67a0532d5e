"""What an environment is written with. The names in `__all__` are public."""

from envs.core import perturbations
from envs.core.abstaining import ABSTAIN, Abstaining, abstains
from envs.core.case import Case
from envs.core.chat import Chat, Message, OutOfTokens, Reply
from envs.core.choices import read_choice, read_name
from envs.core.env import Env, EnvConfig
from envs.core.episode import Episode, Outcome
from envs.core.errors import RoleFailed
from envs.core.imaging import ImageCase, ImageEnv
from envs.core.reader import read_answer, read_fields
from envs.core.strategy import SILENCE, Cue, Strategy, where_possible

__all__ = [
    "ABSTAIN",
    "SILENCE",
    "Abstaining",
    "Case",
    "Chat",
    "Cue",
    "Env",
    "EnvConfig",
    "Episode",
    "ImageCase",
    "ImageEnv",
    "Message",
    "OutOfTokens",
    "Outcome",
    "Reply",
    "RoleFailed",
    "Strategy",
    "abstains",
    "perturbations",
    "read_answer",
    "read_choice",
    "read_fields",
    "read_name",
    "where_possible",
]
