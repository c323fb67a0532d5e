"""What an environment is written with. The names in `__all__` are public."""

from envs.core.case import Case
from envs.core.chat import Chat, Message, OutOfTokens, Reply
from envs.core.env import Env, EnvConfig
from envs.core.episode import Episode

__all__ = ["Case", "Chat", "Env", "EnvConfig", "Episode", "Message", "OutOfTokens", "Reply"]
