"""Measure a referee's accuracy on edits that are known to be errors or harmless."""

from collections.abc import Iterator, Sequence

from envs.core import Case, Env, Episode, Message, Outcome
from envs.core.episode import derive_seed
from envs.core.scripted import Script
from envs.selfplay import known_edits, referee
from envs.selfplay.case import NoteCase
from envs.selfplay.env import SelfPlay
from envs.selfplay.notes import Edit
from rewards.detection import balanced_accuracy


class Pair(Case):
    source: NoteCase
    edit: Edit
    truth: referee.Ruling


def pairs(cases: Sequence[NoteCase]) -> Iterator[Pair]:
    """Yield the labelled edits. If none is harmless, rules add some, or always saying CHANGED would score 1."""
    needs_harmless = not any(case.rewording for case in cases)
    for case in cases:
        found: list[tuple[str, Edit | None, referee.Ruling]] = [
            ("labelled error", case.error, "CHANGED"),
            ("labelled harmless", case.rewording, "SAME"),
        ]
        if needs_harmless and case.error and (made := known_edits.rewordings(case)):
            found.append(("rule-made harmless", made[derive_seed(case.id) % len(made)], "SAME"))
        for group, edit, truth in found:
            if edit:
                name, (logged, patient) = f"{case.id}/{truth}", case.logged_names()
                pair = Pair(id=name, patient=case.patient, group=group, source=case, edit=edit, truth=truth)
                yield pair.logged_as(f"{logged}/{truth}", patient)


class Agreement(Env[Pair]):
    ability = SelfPlay.ability
    roles = ("referee",)
    case_type = Pair
    headline = ("agreement", "balanced_agreement", "abstained", "unreadable")

    def __init__(self, game: SelfPlay) -> None:
        super().__init__(game.config)
        self._game = game

    async def play(self, case: Pair, episode: Episode) -> None:
        note = case.source.clean or ()
        ruling = await referee.rule(episode, self._game.wording, note, case.edit)
        episode.reported_role = "referee"
        episode.chats[0].reward(agreement=ruling == case.truth)
        episode.log(before=note[case.edit.sentence], after=case.edit.text, ground_truth=case.truth, ruling=ruling)
        episode.measure(agreement=ruling == case.truth, abstained=ruling == "UNSURE", unreadable=ruling is None)

    @classmethod
    def summarize(cls, outcomes: Sequence[Outcome]) -> dict[str, float]:
        rulings = ((each.fields["ground_truth"], each.fields["ruling"]) for each in outcomes)
        return {"balanced_agreement": balanced_accuracy(rulings)}

    def opening(self, case: Pair) -> list[Message]:
        return [Message("system", self._game.wording.briefing["referee"]), Message("user", case.edit.text)]

    def script(self, role: str, case: Pair) -> Script:
        return self._game.script(role, case.source)
