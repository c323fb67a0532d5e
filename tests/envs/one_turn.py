"""Playing a one-turn image task with a set reply."""

import asyncio
from dataclasses import dataclass

from PIL import Image

from envs.core.imaging import Picture
from tests.images import encoded
from verl_ext.planning.compose import compose_config
from verl_ext.planning.tasks import make_env
from verl_ext.rollout.runner import EpisodeRunner, StrategyPlayer


@dataclass(frozen=True)
class Blank(Picture):
    size: tuple[int, int] = (200, 100)

    def read(self):
        return encoded(Image.new("L", self.size, 200))


def env_of(*overrides):
    config, problems = compose_config(["hardware=cpu", *overrides])
    assert not problems
    return make_env(config)


def answered(env, case, reply):
    [[record]] = asyncio.run(
        EpisodeRunner(env, {"reader": StrategyPlayer(lambda _: reply)}, 0).play_all([case], 1, None)
    )
    assert record.status == "scored", record.error
    return record
