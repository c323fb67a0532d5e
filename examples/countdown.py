"""Countdown: reach a target by adding and subtracting each number once, with a second try after a miss.

medrl audit env.name=examples/countdown.py:Countdown
"""

import random
import re
from collections.abc import Sequence

from envs.core import Case, Env, Episode, Message, Strategy


class Puzzle(Case):
    numbers: list[int]
    target: int
    solution: str = ""


class Countdown(Env[Puzzle]):
    ability = "countdown"
    roles = ("solver",)
    case_type = Puzzle

    def opening(self, case: Puzzle) -> list[Message]:
        return [Message("user", f"Make {case.target} from {case.numbers} with + and -. Write only the sum.")]

    async def play(self, case: Puzzle, episode: Episode) -> None:
        solver, heard = episode.chat("solver"), self.opening(case)[0].content
        for prize in (1.0, 0.5):
            # The reply is parsed, and never executed.
            text = "".join((await solver.ask(heard)).text.split())
            is_sum = re.fullmatch(r"-?\d{1,6}([+-]\d{1,6})*", text)
            terms = [int(term) for term in re.findall(r"[+-]?\d+", text)] if is_sum else []
            if sorted(map(abs, terms)) != sorted(case.numbers):
                heard = "Use each number once. Try again."
            elif sum(terms) != case.target:
                heard = f"That makes {sum(terms)}. Try again."
            else:
                solver.reward(solved=prize)
                break
        episode.stopped("solved" if solver.rewards else "missed")

    def sample_cases(self) -> list[Puzzle]:
        rng, puzzles = random.Random(0), []
        for name in map(str, range(300)):
            terms = [number * rng.choice((1, -1)) for number in rng.sample(range(1, 30), 3)]
            numbers, solution = list(map(abs, terms)), "".join(f"{term:+}" for term in terms).lstrip("+")
            puzzles.append(Puzzle(id=name, patient=name, numbers=numbers, target=sum(terms), solution=solution))
        return puzzles

    def strategies(self, train: Sequence[Puzzle]) -> list[Strategy]:
        return [
            Strategy("oracle", "oracle", lambda cue: cue.case.solution),
            Strategy("add_all", "blind", lambda cue: "+".join(map(str, cue.case.numbers))),
            Strategy("echo_target", "trick", lambda cue: str(cue.case.target)),
        ]
