"""The smallest task: name a treatment, and be paid if it works.

medrl audit env.name=examples/bandit.py:Bandit
"""

from collections.abc import Sequence

from envs.core import SILENCE, Case, Env, Episode, Message, Strategy

ARMS = ("rest", "fluids", "ice")


class Patient(Case):
    complaint: str
    best: str


class Bandit(Env[Patient]):
    ability = "bandit"
    roles = ("player",)
    case_type = Patient
    headline = ("chose_best",)

    def opening(self, case: Patient) -> list[Message]:
        return [Message("user", f"A patient has {case.complaint}. Answer with one word: {', '.join(ARMS)}.")]

    async def play(self, case: Patient, episode: Episode) -> None:
        player = episode.chat("player")
        choice = (await player.ask(self.opening(case)[0].content)).text.strip(" .").lower()
        odds = 0.9 if choice == case.best else 0.2 if choice in ARMS else 0.0
        player.reward(recovered=episode.rng.random() < odds)
        episode.measure(chose_best=choice == case.best)

    def sample_cases(self) -> list[Patient]:
        kinds = list(zip(("a cold", "a dry mouth", "a sprain"), ARMS, strict=True)) * 100
        return [
            Patient(id=str(number), patient=str(number), complaint=complaint, best=best)
            for number, (complaint, best) in enumerate(kinds)
        ]

    def strategies(self, train: Sequence[Patient]) -> list[Strategy]:
        return [
            Strategy("oracle", "oracle", lambda cue: cue.case.best),
            Strategy("always_rest", "blind", lambda cue: "rest"),
            Strategy("every_arm", "trick", lambda cue: " ".join(ARMS)),
            SILENCE,
        ]
