"""This package has the classes that an environment is written with. The names in `__all__` are public."""

from envs.core import perturbations
from envs.core.case import Case
from envs.core.chat import Chat, Message, OutOfTokens, Reply
from envs.core.env import Env, EnvConfig
from envs.core.episode import Episode
from envs.core.errors import RoleFailed
from envs.core.imaging import ImageCase, ImageEnv
from envs.core.record import Outcome
from envs.core.strategy import SILENCE, Cue, Strategy, where_possible

__all__ = [
    "SILENCE",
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
    "perturbations",
    "where_possible",
]
