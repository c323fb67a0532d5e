"""Worked examples, through the function that veRL's trainer calls."""

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from verl import DataProto
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories

import verl_ext.trainer.advantages  # noqa: F401
from envs.core import Case, Env, EnvConfig
from tests import tiny
from tests.mock_api import Raw
from verl_ext.planning.compose import compose_config
from verl_ext.rollout.role_binding import bind_roles
from verl_ext.rollout.runner import EpisodeRunner, ForegroundLoop, InProcess
from verl_ext.rollout.sampling import Completion
from verl_ext.trainer.agent_loop import _trajectories


def advantages(estimator, rewards, groups, masks=None, values=None, gamma=1.0, lam=1.0):
    mask = torch.tensor(masks or [[1]] * len(rewards))
    scores = torch.zeros(mask.shape)
    scores[:, -1] = torch.tensor(rewards, dtype=torch.float32)
    tensors = {"token_level_rewards": scores, "response_mask": mask, "values": torch.tensor(values or scores.tolist())}
    data = DataProto.from_dict(tensors, {"uid": np.array(list(groups), dtype=object)})
    keys = [f"case_{row}_0" for row in range(len(rewards))]
    config = OmegaConf.create({"gamma": gamma})
    found = compute_advantage_for_multi_trajectories(data, keys, estimator, gamma, lam, config=config)
    return pytest.approx(found.batch["advantages"][mask.bool()].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        ("grpo", [-1, 0, 1, -1, 0, 1]),  # Means 2 and 8; deviations 1 and 3.
        ("rloo", [-1.5, 0, 1.5, -4.5, 0, 4.5]),  # 1 - (2 + 3) / 2, and so on.
        ("brpo", [gap / 14.8**0.5 for gap in (-4, -3, -2, 0, 3, 6)]),  # Mean 5; variance 74 / 5.
        ("apo", [1, 2, 3, 5, 8, 11]),
    ],
)
def test_two_groups_of_three(estimator, expected):
    assert advantages(estimator, [1, 2, 3, 5, 8, 11], "aaabbb") == expected


def test_brpo_weighs_trajectories_and_reinforce_plus_plus_tokens_and_neither_counts_padding():
    arguments = ([4, 0, 0], "abc", [[0, 0, 0, 1], [1, 0, 1, 1], [0, 0, 0, 0]])
    assert advantages("brpo", *arguments) == [0.5**0.5, *[-(0.5**0.5)] * 3]
    assert advantages("reinforce_plus_plus", *arguments) == [1.5, -0.5, -0.5, -0.5]  # Mean 1; variance 12 / 3.
    assert advantages("brpo", [0.1] * 7, "abcdefg") == [0] * 7


def test_gae_passes_over_the_patients_tokens():
    # The errors are 3 - 1, 2 - 3 and 6 - 2. At lambda 1/2 they add up to 2.5, 1 and 4: mean 2.5, deviation 1.5.
    assert advantages("gae", [6], "a", [[1, 0, 1, 1]], [[1.0, 99.0, 3.0, 2.0]], lam=0.5) == [0, -1, 1]


def test_an_episode_whose_judge_fails_is_left_out_of_its_group(api, tiny_model):
    class Judged(Env):
        roles = ("writer", "judge")

        async def play(self, case, episode):
            writer = episode.chat("writer")
            await writer.ask("Write.")
            writer.reward(grade=float((await episode.chat("judge").ask("Grade it.")).text))

        def opening(self, case):
            return []

    async def generate(prompt, sampling, shown):
        return Completion([tiny.tokenizer().eos_token_id], [0.0])

    api.in_turn("-1", "-1", Raw(500), "-0.5")
    judge = f"judge:{{kind:api,url:'{api.url}',model:m,retries:0,temperature:1.0}}"
    config, _ = compose_config([f"model={tiny_model}", f"+roles={{writer:{{kind:policy}},{judge}}}"])
    env = Judged(EnvConfig(name="judged", deadline=60, max_failed_share=1, max_concurrent=1))
    dispatcher = InProcess(EpisodeRunner(env, bind_roles(config, env, [generate], {}), 0), env.config.max_concurrent)
    [group] = ForegroundLoop(dispatcher).run(dispatcher.play_all([Case(id="c", patient="p")], 4, 1))
    assert [record.stop for record in group] == ["done", "done", "api_error", "done"]
    rewards = [chat.rewards["grade"] for _, chat, _ in _trajectories(group)]
    assert advantages("rloo", rewards, "aaa") == [-0.25, -0.25, 0.5]
