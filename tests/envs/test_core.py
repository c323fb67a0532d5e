import asyncio
import time

import pytest

from envs.core import Case, Env, EnvConfig, Message
from envs.core.errors import UserError
from verl_ext.registry import find_task
from verl_ext.rollout.runner import EpisodeRunner, ScriptedPlayer


def runner(play, script=lambda case: lambda messages: "ok", deadline=30.0, max_concurrent=64):
    class Game(Env):
        roles = scripted_roles = ("other",)

        async def play(self, case, episode):
            await play(case, episode)

        def opening(self, case):
            return [Message("user", "")]

        def script(self, role, case):
            return script(case)

    config = EnvConfig(name="game", deadline=deadline, max_failed_share=1, max_concurrent=max_concurrent)
    return EpisodeRunner(Game(config), {"other": ScriptedPlayer(Game(config))}, seed=0)


def run(runner, ids=("a",), rollouts=1, step=1):
    return asyncio.run(runner.play_all([Case(id=name, patient=name) for name in ids], rollouts, step))


async def ask_once(case, episode):
    await episode.chat("other").ask("?")


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_reward_that_is_no_number_fails_the_episode_by_case_and_part(bad):
    async def play(case, episode):
        episode.chat("other").reward(fine=1.0, overlap=bad)

    [[record]] = run(runner(play))
    assert (record.status, record.stop, record.reward) == ("failed", "bad_reward", None)
    assert f"'overlap' of case a is {bad}" in record.error


def test_a_role_that_never_answers_meets_the_deadline_and_holds_up_nobody():
    def script(case):
        return lambda _: asyncio.Event().wait() if case.id == "stuck" else "ok"

    began = time.monotonic()
    [stuck], [other] = run(runner(ask_once, script, deadline=0.2), ids=("stuck", "other"))
    assert time.monotonic() - began < 20
    assert (stuck.status, stuck.stop, other.status) == ("failed", "deadline", "scored")
    assert "case stuck" in stuck.error


def test_waiting_for_a_seat_does_not_count_against_the_deadline():
    async def play(case, episode):
        await asyncio.sleep(0.05)

    [records] = run(runner(play, deadline=1.0, max_concurrent=1), rollouts=30)
    assert {record.status for record in records} == {"scored"}


def test_episodes_do_not_wait_for_each_other_between_turns():
    fast_is_done = asyncio.Event()

    async def play(case, episode):
        for _ in range(3):
            await episode.chat("other").ask("?")
        fast_is_done.set()

    def script(case):
        async def answer(_):
            if case.id == "slow":
                await fast_is_done.wait()
            return "ok"

        return answer

    groups = run(runner(play, script, deadline=5), ids=("slow", "fast"))
    assert [record.status for [record] in groups] == ["scored", "scored"]


def test_void_is_no_failure_and_an_exception_is():
    async def play(case, episode):
        if case.id == "void":
            episode.void("no_referee")
        raise TimeoutError("judge down")

    [void], [broken] = run(runner(play), ids=("void", "broken"))
    assert (void.status, void.stop, void.reward, void.error) == ("void", "no_referee", None, None)
    assert (broken.status, broken.stop, broken.error) == ("failed", "error", "case broken: TimeoutError: judge down")


def test_a_group_shares_its_luck_which_changes_with_case_and_training_step():
    async def play(case, episode):
        episode.log(luck=episode.rng.random())

    def lucks(step):
        return [{r.episode.fields["luck"] for r in group} for group in run(runner(play), ("a", "b"), 3, step)]

    assert [len(group) for group in lucks(1)] == [1, 1]
    assert lucks(1)[0] != lucks(1)[1]
    assert lucks(1) == lucks(1) != lucks(2)


@pytest.mark.parametrize(
    ("source", "message"), [(None, "no file"), ("1 / 0", "ZeroDivisionError"), ("Mine = 3", "no Env subclass")]
)
def test_an_environment_file_that_will_not_load_is_named(tmp_path, source, message):
    if source:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        find_task(f"{tmp_path / 'mine.py'}:Mine")
