"""How many turns one event loop plays a second, against an engine that answers at once.

The episodes are the consultation task's, with its prompts, parser and rewards. The doctor asks nine questions and then
diagnoses. Both the doctor and the patient are models, so each of their replies is a turn that is tokenised and decoded.
"""

import asyncio
import itertools
import time
from pathlib import Path
from typing import Any

from benchmarks.mock_api import doctors_reply
from benchmarks.workloads import MODEL
from data_builders.loader import load_cases
from verl_ext.models.renderer import served_renderer
from verl_ext.planning.build import make_plan
from verl_ext.rollout.role_binding import bind_roles
from verl_ext.rollout.runner import EpisodeRunner, ForegroundLoop, InProcess
from verl_ext.rollout.sampling import Completion
from verl_ext.startup import collect_rarely

IN_PLAY, ROLLOUTS, TURNS = 4096, 8, 10


class InstantEngine:
    def __init__(self, folder: str) -> None:
        renderer = served_renderer(folder)
        self._end, self.turns = renderer.end_of_turn, 0
        self._questions = [renderer.reply(doctors_reply(turn)) for turn in range(TURNS)]
        self._answer, self._days = renderer.reply("No, nothing like that. It began about"), itertools.count()
        self._digits = {digit: renderer.reply(digit)[0] for digit in "0123456789"}

    async def doctor(self, prompt: list[int], *_: Any) -> Completion:
        return await self._say(self._questions[prompt.count(self._end) // 2 - 1])

    async def patient(self, *_: Any) -> Completion:
        """No two answers are equal, so that no cache can spare the tokeniser."""
        return await self._say([*self._answer[:-1], *map(self._digits.__getitem__, str(next(self._days))), self._end])

    async def _say(self, ids: list[int]) -> Completion:
        self.turns += 1
        await asyncio.sleep(0)  # Let the other episodes go on, as a real request does.
        return Completion(ids, [-1.0] * len(ids), (0,))


def measure(folder: Path, sizes: tuple[int, ...] = (IN_PLAY, 10 * IN_PLAY)) -> dict[str, float]:
    settings = ("experiment=consultation", "hardware=cpu", f"model={MODEL}", f"env.max_turns={TURNS}")
    plan = make_plan([*settings, "savings.reuse_greedy_replies=false"], "train", folder / "data")
    config, engine = plan.config, InstantEngine(plan.config.actor_rollout_ref.model.path)
    players = bind_roles(config, plan.env, [engine.doctor], {config.roles.patient.model: [engine.patient]})
    loop = ForegroundLoop(InProcess(EpisodeRunner(plan.env, players, 0), IN_PLAY))
    sample = [case for _, case in load_cases(list(config.data.train_files), plan.env)]
    collect_rarely()  # As in a run.
    seconds = []
    for episodes in sizes:
        cases, engine.turns = list(itertools.islice(itertools.cycle(sample), episodes // ROLLOUTS)), 0
        began, computed = time.perf_counter(), time.process_time()
        groups = loop.run(loop.dispatcher.play_all(cases, ROLLOUTS, 1))
        seconds.append((time.perf_counter() - began, time.process_time() - computed, engine.turns))
        if engine.turns != episodes * (2 * TURNS - 1) or any(each.reward is None for own in groups for each in own):
            raise RuntimeError(f"The episodes were not played in full: {groups[0][0].as_json()}")
        del groups
    (first, core_seconds, turns), (last, *_) = seconds[0], seconds[-1]
    return {"seconds": first, "turns_a_core_second": turns / max(first, core_seconds), "ten_times_take": last / first}
