"""An adapter for `reset`/`step` environments, on Gymnasium's FrozenLake. It needs `pip install gymnasium`.

medrl play env.name=examples/frozen_lake.py:FrozenLake
"""

from collections.abc import Sequence

import gymnasium
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

from envs.core import Case, Cue, Env, Episode, Message, Strategy

ACTIONS, SIDE, MAX_STEPS = ("left", "down", "right", "up"), 3, 8
RULES = f"Walk from S to G, and avoid the holes H. You are at *. Answer with one word: {', '.join(ACTIONS)}."


class Lake(Case):
    tiles: str


def view(case: Lake, place: int) -> str:
    tiles = f"{case.tiles[:place]}*{case.tiles[place + 1 :]}"
    return "\n".join(tiles[start : start + SIDE] for start in range(0, len(tiles), SIDE))


def oracle(cue: Cue) -> str:
    def is_open(at: int) -> bool:
        inside = at < SIDE**2 and cue.case.tiles[at] != "H"
        return inside and (at == SIDE**2 - 1 or is_open(at + SIDE) or ((at + 1) % SIDE > 0 and is_open(at + 1)))

    return "down" if is_open(cue.messages[-1].content.replace("\n", "").index("*") + SIDE) else "right"


class FrozenLake(Env[Lake]):
    ability, roles, case_type = "frozen_lake", ("walker",), Lake

    def opening(self, case: Lake) -> list[Message]:
        return [Message("system", RULES), Message("user", view(case, 0))]

    async def play(self, case: Lake, episode: Episode) -> None:
        rows = [case.tiles[start : start + SIDE] for start in range(0, SIDE**2, SIDE)]
        world = gymnasium.make("FrozenLake-v1", desc=rows, is_slippery=False, max_episode_steps=MAX_STEPS)
        (place, _), walker = world.reset(seed=episode.rng.getrandbits(32)), episode.chat("walker", system=RULES)
        while (word := (await walker.ask(view(case, place))).text.strip(" .").lower()) in ACTIONS:
            place, reward, ended, truncated, _ = world.step(ACTIONS.index(word))
            walker.reward(legal=0.01, goal=float(reward))
            if ended or truncated:
                episode.stopped("goal" if reward else "hole" if ended else "out_of_steps")
                break

    def sample_cases(self) -> list[Lake]:
        maps = dict.fromkeys("".join(generate_random_map(SIDE, 0.7, seed)) for seed in range(500))
        return [Lake(id=tiles, patient=tiles, tiles=tiles) for tiles in maps]

    def strategies(self, train: Sequence[Lake]) -> list[Strategy]:
        return [
            Strategy("oracle", "oracle", oracle),
            Strategy("edge", "blind", lambda cue: ACTIONS[1 + cue.turn // 2 % 2]),
        ]
