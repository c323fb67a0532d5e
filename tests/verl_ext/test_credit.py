"""Credit assignment, through veRL's real estimators."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from verl import DataProto
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories

from verl_ext.planning.rules import GROUP_ESTIMATORS
from verl_ext.trainer.advantages import Row, RunningBaselines, assign_credit, pooled

WITH_BASELINE = (*GROUP_ESTIMATORS, "reinforce_plus_plus", "brpo", "gae")
PADDING = Row("doctor", "", 1, 0.0, is_padding=True)


def advantages(rows, estimator, running=None, kl_coef=0.0):
    """Return the advantage of each row's first token. Rows have two tokens, and a random KL term and values."""
    generator, found = torch.Generator().manual_seed(0), {}
    mask = torch.tensor([[int(not row.is_padding)] * 2 for row in rows])
    kl, values = torch.randn(2, len(rows), 2, generator=generator)
    rewards = (torch.tensor([[0.0, row.reward] for row in rows]) - kl_coef * kl) * mask

    def estimate(name, part):
        tensors = {"token_level_rewards": rewards[part], "response_mask": mask[part], "values": values[part]}
        groups = ["pad" if rows[n].is_padding else f"{rows[n].role} {rows[n].group}" for n in part]
        data = DataProto.from_dict(tensors, {"uid": np.array(groups, dtype=object)})
        config = OmegaConf.create({"gamma": 1.0})
        data = compute_advantage_for_multi_trajectories(data, [f"case_{n}_0" for n in part], name, config=config)
        found.update(zip(part, data.batch["advantages"][:, 0].tolist(), strict=True))
        return rewards[part].sum(-1).tolist()

    replaced = assign_credit(rows, estimator, estimate, running or RunningBaselines(0.95, {}))
    return [(found | replaced)[number] for number, row in enumerate(rows) if not row.is_padding]


def doctors(group, *rewards):
    return [Row("doctor", "", group, reward) for reward in rewards]


def test_eight_equal_rewards_get_nothing_where_verl_would_scale_up_their_rounding():
    rows = doctors(1, *[5.3] * 8)
    assert advantages(rows, "grpo") == [0] * 8
    assert advantages(doctors(1, 0.1 + 0.2 - 0.3, 0.0) + doctors(2, 5.3, 5.3 + 5e-7), "grpo") == [0] * 4


@pytest.mark.parametrize("estimator", WITH_BASELINE)
@given(
    st.floats(-30, 30, width=32, allow_subnormal=False),
    st.integers(2, 9),
    st.sampled_from([0.0, 1e-4, 0.1]),
    st.integers(0, 2),
)
def test_equal_rewards_get_no_advantage_from_any_estimator_with_a_baseline(estimator, reward, size, kl_coef, padding):
    others = [Row("critic", "", 1, 1.0), Row("critic", "", 1, -1.0)]
    if estimator in GROUP_ESTIMATORS:
        others += doctors(2, 0.0, 3.0)
    found = advantages([*doctors(1, *[reward] * size), *others, *[PADDING] * padding], estimator, kl_coef=kl_coef)
    assert found[:size] == [0] * size
    assert found[size] > found[size + 1] or estimator == "gae"


def test_a_small_difference_still_counts_and_an_estimator_without_a_baseline_keeps_its_rewards():
    assert advantages(doctors(1, 5.3, 5.301), "rloo") == pytest.approx([-0.001, 0.001], abs=1e-5)
    assert advantages(doctors(1, 2.0, 2.0), "apo") == [2, 2]


@pytest.mark.parametrize("estimator", GROUP_ESTIMATORS)
def test_a_row_that_is_alone_in_its_group_gets_none_and_changes_no_other(estimator):
    pair = doctors(1, 1.0, 2.0)
    assert advantages([*pair, *doctors(2, 5.0), PADDING], estimator) == [*advantages(pair, estimator), 0]
    assert advantages(doctors(2, 5.0), estimator) == [0]


def test_roles_are_whitened_apart():
    rows = [*doctors(1, 1.0, 2.0), Row("critic", "", 1, 30.0), Row("critic", "", 1, 50.0)]
    assert advantages(rows, "brpo") == pytest.approx([-(0.5**0.5), 0.5**0.5] * 2, abs=1e-5)


def test_a_games_lone_chat_is_judged_by_earlier_steps_alone():
    running = RunningBaselines(0.75, {"assessor/real": 0.5})
    rows = [Row("injector", "error", 1, 1.0), Row("injector", "error", 2, -2.0), Row("assessor", "real", 3, -1.0)]
    # Four tokens, each 1.5 from their mean: a deviation of the square root of 3.
    assert advantages(rows, "reinforce_plus_plus", running) == pytest.approx([0.75**0.5, -(0.75**0.5), -1.5])
    assert running.values == {"assessor/real": 0.75 * 0.5 - 0.25, "injector/error": 0.25 * -0.5}


def test_a_kind_of_game_with_equal_rewards_teaches_nothing():
    rows = [Row("assessor", game, case, 1.0) for case, game in enumerate(["error", "error", "real"])]
    found = advantages([*rows, Row("assessor", "real", 5, -1.0)], "reinforce_plus_plus", kl_coef=1e-4)
    assert found == pytest.approx([0, 0, 0.75**0.5, -(0.75**0.5)], abs=1e-3) and found[:2] == [0, 0]


def test_the_parts_metrics_are_pooled_by_their_rows():
    parts = [(1, {"kl": 4.0, "gap_max": 1.0, "gap_min": 1.0}), (3, {"kl": 0.0, "gap_max": 2.0, "gap_min": 2.0})]
    assert pooled(parts) == {"kl": 1.0, "gap_max": 2.0, "gap_min": 1.0}
