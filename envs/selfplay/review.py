"""Check a self-play run's notes and roles before it starts, and report problems and warnings."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from envs.core.env import Review, Setup
from envs.selfplay import referee
from envs.selfplay.case import NoteCase
from envs.selfplay.notes import as_text
from envs.selfplay.settings import Mix, SelfPlayConfig
from envs.selfplay.vcf import Filter

_MAX_IMBALANCE = 0.08
_NO_REFEREE = (
    "There is no referee{why}, so nothing checks what kind of edit the injector made. It can win by passing off a "
    "harmless edit as an error, by garbling a note or by writing to the assessor, who then learns from wrong labels. "
    "Set roles.referee.kind to served or api, and measure that referee with `medrl referee`."
)
NEEDS_THE_SAMPLE = (
    "The scripted referee knows only the built-in sample's notes, and {case} is none of them. "
    "Set roles.referee.kind to served or api, with roles.referee.model, and for an API roles.referee.url."
)
_ON_PURPOSE = "To play without a referee, as MedSeRL did, set roles.referee.kind=null: tricks then win the game."


def review(setup: Setup, config: SelfPlayConfig, vcf: Filter) -> Review:
    found, mix = Review(), config.mix
    frozen_assessor = setup.kinds.get("assessor") != "policy"
    played: Sequence[NoteCase] = [*setup.trained_on, *(setup.evaluated_on if frozen_assessor else ())]
    edited = [case for case in played if case.clean and mix.error + mix.harmless]
    if not frozen_assessor:
        found.warnings += [*_balance_warnings(setup.trained_on, mix), *_label_warnings(setup.evaluated_on)]
        found.can_validate = len({case.ground_truth.has_error for case in setup.evaluated_on}) != 1
    if not edited:
        found.idle_roles.append("referee")
        if played and (frozen_assessor or not (mix.real and any(case.labelled for case in played))):
            found.problems.append(
                "No game can be played. An edit needs weight in env.mix, and a note that is correct or has a "
                "correction. A real game needs weight, a labelled note, and the policy as the assessor."
            )
        return found

    unknown = next((case for case in edited if not referee.knows(case)), None)
    if setup.kinds.get("referee") == "scripted" and unknown and not setup.is_audit:
        found.problems.append(f"{NEEDS_THE_SAMPLE.format(case=unknown.id)} {_ON_PURPOSE}")
    elif setup.kinds.get("referee") == "scripted" and unknown:
        found.idle_roles.append("referee")
        found.warnings.append(_NO_REFEREE.format(why=" (the scripted one knows only the built-in sample)"))
    elif "referee" not in setup.kinds:
        found.warnings.append(_NO_REFEREE.format(why=""))
    found.warnings += _length_warnings(edited, vcf)
    return found


def _balance_warnings(cases: Sequence[NoteCase], mix: Mix) -> Iterator[str]:
    shares = []
    for case in cases:
        weights = mix.weights(case, trains_assessor=True)
        if total := sum(weights.values()):
            shares.append((weights["error"] + weights["real"] * case.ground_truth.has_error) / total)
    if shares and abs(fmean(shares) - 0.5) > _MAX_IMBALANCE:
        unedited = sum(case.clean is None for case in cases)
        cause = f" {unedited} error note(s) have no correction, and so play only real games." if unedited else ""
        yield (
            f"{fmean(shares):.0%} of the games will have an error, which rewards always giving one verdict.{cause} "
            "Move weight between env.mix.error and env.mix.harmless, or even out the notes' labels."
        )


def _label_warnings(cases: Sequence[NoteCase]) -> Iterator[str]:
    if len({case.ground_truth.has_error for case in cases}) == 1:
        yield (
            "The notes that are evaluated all have one label, so an assessor that always gives it scores 1. "
            "Set data.val_files to notes with and without errors."
        )
    if unlabelled := sum(not case.labelled for case in cases):
        yield f"{unlabelled} of the notes that are evaluated have no label, and are taken as correct."


def _length_warnings(cases: Sequence[NoteCase], vcf: Filter) -> Iterator[str]:
    notes = {case.id: as_text(case.clean or ()) for case in cases}
    if too_long := [name for name, note in notes.items() if vcf.is_too_long(note)]:
        yield f"{len(too_long)} note(s), such as {too_long[0]}, exceed env.vcf.max_chars: every edit will be rejected."
    if wordy := [name for name, note in notes.items() if vcf.bars_one_word_edits(note)]:
        yield (
            f"{len(wordy)} note(s), such as {wordy[0]}, have so many distinct words that any one-word edit is rejected "
            "as too_similar. Set env.vcf.max_jaccard=1, or env.vcf.preset=lenient."
        )
