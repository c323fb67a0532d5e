"""Consultations of a set length, for timing the rollout alone.

The prompts, the patient and the drawn budget are the real task's. Whatever the doctor says goes to the patient, so an
untrained model uses all its turns. Nothing is rewarded, and so the update is skipped.
"""

import asyncio

from envs.consultation.case import ConsultationCase
from envs.consultation.env import BUDGETS, Consultation, ConsultationConfig
from envs.core import Episode


class DialogueConfig(ConsultationConfig):
    lock_step: bool = False


class LockStep:
    """A barrier for however many episodes are still going."""

    def __init__(self) -> None:
        self.playing = 0
        self._waiting: list[asyncio.Event] = []

    async def wait(self) -> None:
        self._waiting.append(turn := asyncio.Event())
        self.release_if_all_are_here()
        await turn.wait()

    def release_if_all_are_here(self) -> None:
        if len(self._waiting) >= self.playing:
            waiting, self._waiting = self._waiting, []
            for turn in waiting:
                turn.set()


class Dialogue(Consultation):
    config_type = DialogueConfig
    config: DialogueConfig

    def __init__(self, config: DialogueConfig) -> None:
        super().__init__(config)
        self._barrier = LockStep()

    async def play(self, case: ConsultationCase, episode: Episode) -> None:
        turns = episode.rng.choice(BUDGETS)
        doctor = episode.chat("doctor", system=self.prompts.doctor_briefing(case, turns))
        patient = episode.chat("patient", system=self.prompts.patient_briefing(case))
        self._barrier.playing += 1
        await asyncio.sleep(0.05)  # Until every episode has been counted.
        said = case.complaint
        for chat in ([doctor, patient] * turns)[:-1]:
            if self.config.lock_step:
                await self._barrier.wait()
            said = (await chat.ask(said)).text
        self._barrier.playing -= 1
        self._barrier.release_if_all_are_here()
        episode.measure(turns=turns)
