"""The former names of what `Env` and `Strategy` now do for a task with two players."""

from collections.abc import Collection

from envs.core.case import AnyCase
from envs.core.env import Env, Review, Setup
from envs.core.strategy import Strategy


class PlayerStrategy(Strategy):
    pass


class TwoPlayerEnv(Env[AnyCase]):
    @classmethod
    def lead(cls, policy_roles: Collection[str]) -> str | None:
        return cls.lead_player(policy_roles)

    def review(self, setup: Setup) -> Review:
        return self.review_setup(setup)
