"""`algorithm.filter_groups`. A case whose id starts with "flat" earns the same in every rollout."""

import asyncio

import pytest

from envs.core import Case, Env, EnvConfig, Episode
from envs.core.chat import ScriptedSpeaker
from envs.core.errors import UserError
from envs.core.play import play
from verl_ext.trainer.agent_loop import DROPPED, Redraw


class Counting(Env[Case]):
    ability, roles, case_type = "counting", ("writer",), Case

    async def play(self, case, episode):
        chat = episode.chat("writer")
        number = int((await chat.ask("Which rollout is this?")).text)
        chat.reward(number=0 if case.id.startswith("flat") else number)
        episode.measure(rollout=number)

    def opening(self, case):
        return []


def filled(first, others, tries, step=1, metric="reward"):
    """Return the ids of the cases that are trained on, and of those that are dropped."""
    env = Counting(EnvConfig(name="counting", deadline=60, max_failed_share=0, max_concurrent=1, custom_rewards={}))

    def episode(case, rollout):
        return Episode(case.id, lambda *_: ("policy", ScriptedSpeaker(lambda _: str(rollout))), seed=0, training=True)

    async def play_all(cases):
        return [[await play(env, case, episode(case, rollout), rollout) for rollout in range(2)] for case in cases]

    async def fill():
        rows = [{"extra_info": {"sample_id": name}} for name in (*first, *others)]
        groups = await play_all([env.case_of(row) for row in rows[: len(first)]])
        return await Redraw(env, rows, 0, metric, tries).fill(groups, step, play_all)

    batch, dropped = asyncio.run(fill())
    assert not any(DROPPED in record.episode.fields for group in batch for record in group)
    assert all(DROPPED in record.episode.fields for group in dropped for record in group)
    return [group[0].case.id for group in batch], [group[0].case.id for group in dropped]


def test_flat_groups_make_way_and_no_case_is_played_twice():
    batch, dropped = filled(["a", "flat1", "flat2"], ["flat3", "flat4", "b", "c"], tries=10)
    assert (batch[0], sorted(batch)) == ("a", ["a", "b", "c"])
    assert {"flat1", "flat2"} <= set(dropped) and len(set(dropped)) == len(dropped)


@pytest.mark.parametrize(("tries", "extra"), [(1, 0), (3, 4), (99, 20)])
def test_the_tries_are_bounded_and_the_batch_stays_whole(tries, extra):
    batch, dropped = filled(["flat-a", "flat-b"], [f"flat{number}" for number in range(20)], tries)
    assert (batch, len(dropped)) == (["flat-a", "flat-b"], extra)


def test_the_draws_depend_on_the_step_alone():
    first, second, again = (filled(["flat"], map(str, range(99)), 2, step) for step in (1, 2, 1))
    assert first == again != second


def test_another_metric_can_decide_and_an_unknown_one_is_named():
    assert filled(["flat"], ["a"], 5, metric="rollout") == (["flat"], [])
    with pytest.raises(UserError, match="metric=acc is none of the metrics: reward, rollout"):
        filled(["flat"], ["a"], 5, metric="acc")
