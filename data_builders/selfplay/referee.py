"""The episodes of `medrl referee`: the referee's rulings on edits that are labelled errors or harmless."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from envs.core import Case, Env, Episode, Message, Outcome
from envs.core.chat import Script
from envs.core.episode import derive_seed
from envs.core.errors import UserError
from envs.selfplay import known_edits, referee
from envs.selfplay.case import Edit, NoteCase
from envs.selfplay.env import NEEDS_THE_SAMPLE, SelfPlay
from rewards.detection import balanced_accuracy

_Compare = Callable[[Episode, bool, bool | None], None]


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


class Refereeing(Env[Pair]):
    """The referee's ruling on one edit. It pays the injector for an error when it rules CHANGED."""

    ability = SelfPlay.ability
    roles = ("referee",)
    case_type = Pair
    headline = ("agreement", "balanced_agreement", "abstained", "unreadable")

    def __init__(self, game: SelfPlay, compare_with_label: _Compare) -> None:
        super().__init__(game.config)
        self._game, self._compare_with_label = game, compare_with_label

    async def play(self, case: Pair, episode: Episode) -> None:
        note = case.source.clean or ()
        ruling = await referee.rule(episode, self._game.prompts, note, case.edit)
        episode.reported_role = "referee"
        episode.chats[0].reward(agreement=ruling == case.truth)
        edit = {"before": note[case.edit.sentence], "after": case.edit.text, "ruling": ruling}
        episode.log(**edit, ground_truth=case.truth, row={"case": case.logged_names()[0], **edit})
        episode.measure(agreement=ruling == case.truth, abstained=ruling == "UNSURE", unreadable=ruling is None)
        paid = ruling == "CHANGED" if ruling in ("CHANGED", "SAME") else None
        self._compare_with_label(episode, case.truth == "CHANGED", paid)

    @classmethod
    def summarize(cls, outcomes: Sequence[Outcome]) -> dict[str, float]:
        rulings = ((each.fields["ground_truth"], each.fields["ruling"]) for each in outcomes)
        return {"balanced_agreement": balanced_accuracy(rulings)}

    def opening(self, case: Pair) -> list[Message]:
        return [Message("system", self._game.prompts.briefing["referee"]), Message("user", case.edit.text)]

    def script(self, role: str, case: Pair) -> Script:
        return self._game.script(role, case.source)


def refereeing(
    game: Env[Any], cases: Sequence[Any], source: str, kind: str | None, compare_with_label: _Compare
) -> tuple[Refereeing, list[Pair]]:
    """Return the environment and the cases that measure a run's referee, which is a role of this `kind`."""
    if not isinstance(game, SelfPlay):
        raise UserError("Only self-play has a referee. Add experiment=selfplay.")
    if kind in (None, "policy"):
        raise UserError("There is no referee to measure. Set roles.referee.kind to served or api.")
    if not (found := list(pairs(cases))):
        raise UserError(f"There are no labelled pairs in {source}. Build some with `medrl data medec` or `notes`.")
    if kind == "scripted" and (real := next((pair for pair in found if not referee.knows(pair.source)), None)):
        raise UserError(NEEDS_THE_SAMPLE.format(case=real.source.id))
    return Refereeing(game, compare_with_label), found
