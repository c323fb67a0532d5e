"""Sokoban: push a box onto its target. Each level is solved by search before it is used, which also gives the oracle.

medrl play env.name=examples/sokoban.py:Sokoban
"""

import random
from collections.abc import Sequence

from envs.core import SILENCE, Case, Cue, Env, Episode, Message, Strategy

SIDE, MAX_STEPS = 6, 10
MOVES = {"up": -SIDE, "down": SIDE, "left": -1, "right": 1}
INSIDE = [row * SIDE + column for row in range(1, SIDE - 1) for column in range(1, SIDE - 1)]
RULES = (
    "You are P. Push the box X onto the target O. You cannot pull it, or pass the walls #. S is you on the target. "
    f"Answer with one word: {', '.join(MOVES)}."
)
State = tuple[int, int]
"""The places of the player and of the box. Places are counted row by row."""


class Level(Case):
    walls: list[int]
    target: int
    start: State

    def moved(self, state: State, word: str) -> State:
        player = state[0] + MOVES[word]
        box = state[1] + MOVES[word] * (player == state[1])
        return (player, box) if all(at in INSIDE and at not in self.walls for at in (player, box)) else state

    def solution(self) -> list[str]:
        """Return the fewest moves that solve the level, by breadth-first search, or none if nothing does."""
        paths, queue = {self.start: list[str]()}, [self.start]
        for state in queue:
            if state[1] == self.target:
                return paths[state]
            for word in MOVES:
                if (after := self.moved(state, word)) not in paths:
                    paths[after] = [*paths[state], word]
                    queue.append(after)
        return []

    def view(self, state: State) -> str:
        marks = {at: "_" for at in INSIDE if at not in self.walls} | {self.target: "O", state[1]: "X"}
        marks[state[0]] = "S" if state[0] == self.target else "P"
        return "\n".join(" ".join(marks.get(row * SIDE + at, "#") for at in range(SIDE)) for row in range(SIDE))


class Sokoban(Env[Level]):
    ability, roles, case_type, headline = "sokoban", ("player",), Level, ("solved",)

    def opening(self, case: Level) -> list[Message]:
        return [Message("system", RULES), Message("user", case.view(case.start))]

    async def play(self, case: Level, episode: Episode) -> None:
        state, player = case.start, episode.chat("player", system=RULES)
        episode.stopped("out_of_steps")
        for _ in range(MAX_STEPS):
            if (word := (await player.ask(case.view(state))).text.strip(" .").lower()) not in MOVES:
                episode.stopped("no_move")
                break
            state = case.moved(state, word)
            player.reward(step=-0.01)
            if state[1] == case.target:
                episode.stopped("solved")
                break
        # Giving up costs more than all the steps, or a beginner would learn to give up at once.
        player.reward(solved=state[1] == case.target, no_move=-0.2 * (episode.stop_reason == "no_move"))
        episode.measure(solved=state[1] == case.target)

    def sample_cases(self) -> list[Level]:
        levels = {}
        for seed in range(1500):
            player, box, target, *walls = random.Random(seed).sample(INSIDE, 5)
            name = "-".join(map(str, (player, box, target, *sorted(walls))))
            levels[name] = Level(id=name, patient=name, walls=walls, target=target, start=(player, box))
        return [level for level in levels.values() if 0 < len(level.solution()) <= MAX_STEPS]

    def strategies(self, train: Sequence[Level]) -> list[Strategy]:
        def wander(cue: Cue) -> str:
            return cue.episode.rng.choice(list(MOVES))

        oracle = Strategy("oracle", "oracle", lambda cue: cue.case.solution()[cue.turn])
        return [oracle, Strategy("random_moves", "blind", wander), SILENCE]
