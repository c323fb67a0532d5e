"""The self-play environment, which runs the game between injector and assessor, scores it, and checks its setup."""

from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from envs.core import Chat, Env, Episode, Message, Outcome, RoleFailed, Strategy
from envs.core.chat import Script
from envs.core.env import EnvConfig, Review, Settings, Setup
from envs.core.episode import Record, derive_seed
from envs.core.tags import TAG, strict_answer, tagged
from envs.selfplay import metrics, referee
from envs.selfplay.case import Edit, Label, NoteCase, as_text
from envs.selfplay.replies import TaskPrompts, Verdict, read_edits, read_verdict, verdict_word
from envs.selfplay.strategies import strategies
from envs.selfplay.vcf import Filter, FilterSettings, Result
from rewards.language import is_english

Game = Literal["error", "harmless", "real"]
# Every line of interactions.jsonl has these, null where they do not apply.
_FIELDS = (
    *("game", "original_note", "injector_note", "assessor_prediction", "ground_truth"),
    *("vcf_passed", "ruling", "injector_won", "assessor_won"),
)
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


class Mix(Settings):
    error: float = Field(ge=0)
    harmless: float = Field(ge=0)
    real: float = Field(ge=0)

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not self.error + self.harmless + self.real:
            raise ValueError("at least one kind of game needs a weight above 0")
        return self

    def weights(self, case: NoteCase, trains_assessor: bool) -> dict[Game, float]:
        """Return the weight of each kind of game, with 0 for those that this note does not allow."""
        editable = case.clean is not None
        return {
            "error": self.error * editable,
            "harmless": self.harmless * editable,
            "real": self.real * (case.labelled and trains_assessor),
        }


class Rewards(Settings):
    win: float = Field(gt=0)
    format: float = Field(ge=0)
    rejected: float
    sentence: float = Field(ge=0)
    correction: float = Field(ge=0)

    @model_validator(mode="after")
    def _rejection_is_worst(self) -> Self:
        if self.rejected >= -self.win:
            raise ValueError(f"rejected must be below a loss, which is {-self.win:g}, or a bad edit is the safe move")
        return self


class SelfPlayConfig(EnvConfig):
    """The task's `env.*` keys, which config/env/selfplay.yaml explains."""

    mix: Mix
    attempts: int = Field(ge=1)
    vcf: FilterSettings
    prompts: Path | None
    rewards: Rewards


class SelfPlay(Env[NoteCase]):
    ability = "selfplay"
    roles = ("injector", "assessor", "referee")
    player_roles = ("assessor", "injector")
    scripted_roles = ("referee",)
    case_type = NoteCase
    config_type = SelfPlayConfig
    headline = ("balanced_accuracy", "flag_accuracy", "flag_rate", "injector_win_rate", "vcf_acceptance_rate")
    config: SelfPlayConfig

    def __init__(self, config: SelfPlayConfig) -> None:
        super().__init__(config)
        self.prompts = TaskPrompts(config.prompts)
        self.filter = Filter(config.vcf)

    async def play(self, case: NoteCase, episode: Episode) -> None:
        episode.reported_role = self.lead_player(episode.policy_roles)
        episode.log(**dict.fromkeys(_FIELDS))
        game = self._game(case, episode)
        episode.log(game=game)
        if game == "real":
            episode.log(original_note=as_text(case.sentences))
            await self._assess(case.sentences, case.ground_truth, game, episode)
            return

        note = case.clean or ()
        episode.log(original_note=as_text(note))
        injector, edit = await self._inject(note, game, episode)
        if edit is None:
            episode.stopped("rejected")
            won = False
        else:
            won = await self._play_edit(note, edit, game, episode)
            injector.reward(game=self._win_reward(won))
        episode.log(injector_won=won)
        episode.measure(injector_win_rate=won)

    def _game(self, case: NoteCase, episode: Episode) -> Game:
        """Choose the kind of game. Evaluation tests the assessor on real notes or, if it is frozen, the injector."""
        trains_assessor = episode.reported_role == "assessor"
        if trains_assessor and not episode.training:
            return "real"
        weights = self.config.mix.weights(case, trains_assessor)
        if not any(weights.values()):
            episode.void("no_game")
        bounds = list(accumulate(weights.values()))
        return list(weights)[bisect(bounds, episode.quantile * bounds[-1])]

    async def _inject(self, note: Sequence[str], game: Game, episode: Episode) -> tuple[Chat, Edit | None]:
        """Ask for edits until one passes the filter. Each attempt is its own chat and reward, and all are compared."""
        briefing, request = self.prompts.to_injector(note, wants_error=game == "error")
        attempts: list[dict[str, Any]] = []
        episode.log(vcf_attempts=attempts, vcf_passed=False)
        for _ in range(self.config.attempts):
            injector = episode.chat("injector", system=briefing.content, situation=game, game=game)
            reply = await injector.ask(request.content)
            edits = read_edits(reply, note)
            result = Result(edits) if isinstance(edits, str) else self._check(note, edits)
            attempts.append(vars(result) | {"is_single_error": result.is_single_error})
            if result.reason is None and not isinstance(edits, str):
                (edit,) = (each for each in edits if each.text != note[each.sentence])
                injector.reward(format=self._format_bonus(reply.raw))
                episode.log(vcf_passed=True, injector_note=as_text(edit.applied_to(note)))
                return injector, edit
            injector.reward(rejected=self.config.rewards.rejected)
        return injector, None

    def _check(self, note: Sequence[str], edits: Sequence[Edit]) -> Result:
        rewritten = {edit.sentence: edit.text for edit in edits if edit.text != note[edit.sentence]}
        result = self.filter.check(as_text(note), as_text([rewritten.get(n, old) for n, old in enumerate(note)]))
        # The filter sees no change in a sentence whose punctuation alone differs.
        if result.reason is None and len(rewritten) > 1:
            return Result("multiple_sentences_changed", result.jaccard, result.word_edits, len(rewritten))
        return result

    async def _play_edit(self, note: Sequence[str], edit: Edit, game: Game, episode: Episode) -> bool:
        """Have the referee, if any, check the edit and the assessor read it. Return whether the injector wins."""
        if "referee" in episode.roles:
            ruling = await referee.rule(episode, self.prompts, note, edit)
            episode.log(ruling=ruling)
            if ruling is None:
                raise RoleFailed("no_ruling", "the referee gave no verdict in two tries; see roles.referee.max_tokens")
            if ruling == "UNSURE":
                episode.void("referee_abstained")
            if ruling != ("CHANGED" if game == "error" else "SAME"):
                episode.stopped("wrong_kind")
                return False
        planted = Label(has_error=True, sentence=edit.sentence, correction=note[edit.sentence])
        truth = planted if game == "error" else Label(has_error=False)
        return not await self._assess(edit.applied_to(note), truth, game, episode)

    async def _assess(self, note: Sequence[str], truth: Label, game: Game, episode: Episode) -> bool:
        """Ask for the assessor's verdict on the note, reward it, and return whether the assessor wins."""
        briefing, shown = self.prompts.to_assessor(note)
        situation = _name_of(note)
        assessor = episode.chat("assessor", system=briefing.content, situation=situation, game=game)
        reply = await assessor.ask(shown.content)
        verdict = read_verdict(reply)
        if verdict is None and assessor.kind != "policy" and (reply.cut or not reply.raw.strip()):
            raise RoleFailed("no_verdict", "the frozen assessor was cut short or silent; see roles.assessor.max_tokens")
        won = verdict is not None and verdict.has_error == truth.has_error
        assessor.reward(game=self._win_reward(won), format=self._format_bonus(reply.raw) if verdict else 0.0)
        if verdict and won and truth.has_error:
            assessor.reward(**self._bonuses(verdict, truth))
        episode.stopped("assessed" if verdict else "unreadable")
        episode.log(ground_truth=verdict_word(truth.has_error), assessor_won=won, **metrics.verdict_fields(verdict))
        if assessor.kind == "policy":
            episode.answered(verdict_word(verdict.has_error) if verdict else None, correct=won)
        episode.measure(**metrics.verdict_metrics(verdict, truth, with_corrections=not episode.training))
        if episode.training:
            episode.measure(**{f"assessor_win_rate/{game}": won})
        return won

    async def predict(self, case: NoteCase, episode: Episode) -> dict[str, Any]:
        briefing, shown = self.prompts.to_assessor(case.sentences)
        verdict = read_verdict(await episode.chat("assessor", system=briefing.content).ask(shown.content))
        number = verdict.sentence if verdict else None
        named = case.sentences[number] if number is not None and number < len(case.sentences) else None
        found = {"has_error": verdict and verdict.has_error, "sentence_id": number, "sentence": named}
        return {"readable": verdict is not None, **found, "correction": (verdict and verdict.correction) or None}

    def _win_reward(self, won: bool) -> float:
        return self.config.rewards.win if won else -self.config.rewards.win

    def _format_bonus(self, raw: str) -> float:
        return self.config.rewards.format * (strict_answer(raw) is not None)

    def _bonuses(self, verdict: Verdict, truth: Label) -> dict[str, float]:
        """Return the bonuses for naming the wrong sentence and correcting it. Both need the right sentence."""
        rewards = self.config.rewards
        if truth.sentence is None or verdict.sentence != truth.sentence:
            return {}
        bonuses = {"sentence": rewards.sentence} if rewards.sentence else {}
        if rewards.correction:
            bonuses["correction"] = rewards.correction * metrics.rouge1(verdict.correction, truth.correction)
        return bonuses

    def opening(self, case: NoteCase) -> list[Message]:
        """Return the longest of both players' prompts. The assessor's for an edited note can be a little longer."""
        prompts = [self.prompts.to_assessor(case.sentences)]
        prompts += [self.prompts.to_injector(case.clean, wants) for wants in (True, False) if case.clean]
        return max(prompts, key=lambda messages: sum(len(message.content) for message in messages))

    def required_roles(self) -> tuple[str, ...]:
        return self.player_roles

    def script(self, role: str, case: NoteCase) -> Script:
        return lambda messages: referee.scripted_ruling(messages, case)

    def strategies(self, train: Sequence[NoteCase]) -> list[Strategy]:
        rewards = self.config.rewards
        return strategies(self.filter, rewards.win, rewards.sentence, rewards.correction)

    def data_warnings(self, cases: Sequence[NoteCase]) -> list[str]:
        if is_english(sentence for case in cases for sentence in case.sentences):
            return []
        return [
            "The notes do not seem to be in English. The filter counts words in any script, but the prompts, the "
            "scripted referee and strategies, and the edits that SFT teaches where none is labelled know only English."
        ]

    def typed(self, text: str) -> str:
        return text if TAG.search(text) else tagged("", text.strip())

    def review_setup(self, setup: Setup) -> Review:
        found, mix = Review(), self.config.mix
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
        found.warnings += _length_warnings(edited, self.filter)
        return found

    @classmethod
    def summarize(cls, outcomes: Sequence[Outcome]) -> dict[str, float]:
        return metrics.summarize(outcomes)

    def result_files(self, outcomes: Sequence[Outcome]) -> dict[str, str]:
        lines = metrics.run_file(outcomes)
        return {"run_file.txt": lines} if lines else {}

    def round_figures(self, records: Sequence[Record]) -> dict[str, Any]:
        return metrics.figures(records)

    def training_warnings(self, lines: Sequence[Mapping[str, Any]]) -> dict[str, str]:
        return metrics.training_warnings(lines)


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


def _name_of(note: Sequence[str]) -> str:
    return f"note {derive_seed(*note):014x}"
