"""The self-play environment runs the game between injector and assessor, and scores it."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from envs.core import Chat, Episode, Message, Outcome, RoleFailed, Strategy
from envs.core.env import Review, Setup
from envs.core.record import Record
from envs.core.scripted import Script
from envs.core.tags import TAG, strict_answer, tagged
from envs.core.two_player import TwoPlayerEnv
from envs.selfplay import assessment, referee, rounds
from envs.selfplay.case import Label, NoteCase
from envs.selfplay.notes import Edit, as_text
from envs.selfplay.replies import Verdict, read_edits, read_verdict, verdict_word
from envs.selfplay.review import review
from envs.selfplay.settings import Game, SelfPlayConfig
from envs.selfplay.strategies import strategies
from envs.selfplay.vcf import Filter, Result
from envs.selfplay.wording import Wording
from rewards.language import is_english

# Every line of interactions.jsonl has these, null where they do not apply.
_FIELDS = (
    *("game", "original_note", "injector_note", "assessor_prediction", "ground_truth"),
    *("vcf_passed", "ruling", "injector_won", "assessor_won"),
)


class SelfPlay(TwoPlayerEnv[NoteCase]):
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
        self.wording = Wording(config.prompts)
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
        briefing, request = self.wording.to_injector(note, wants_error=game == "error")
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
            ruling = await referee.rule(episode, self.wording, note, edit)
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
        briefing, shown = self.wording.to_assessor(note)
        situation = assessment.name_of(note)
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
        episode.log(ground_truth=verdict_word(truth.has_error), assessor_won=won, **assessment.fields(verdict))
        if assessor.kind == "policy":
            episode.answered(verdict_word(verdict.has_error) if verdict else None, correct=won)
        episode.measure(**assessment.metrics(verdict, truth, with_corrections=not episode.training))
        if episode.training:
            episode.measure(**{f"assessor_win_rate/{game}": won})
        return won

    async def predict(self, case: NoteCase, episode: Episode) -> dict[str, Any]:
        briefing, shown = self.wording.to_assessor(case.sentences)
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
            bonuses["correction"] = rewards.correction * assessment.rouge1(verdict.correction, truth.correction)
        return bonuses

    def opening(self, case: NoteCase) -> list[Message]:
        """Return the longest of both players' prompts. The assessor's for an edited note can be a little longer."""
        prompts = [self.wording.to_assessor(case.sentences)]
        prompts += [self.wording.to_injector(case.clean, wants) for wants in (True, False) if case.clean]
        return max(prompts, key=lambda messages: sum(len(message.content) for message in messages))

    def required_roles(self) -> tuple[str, ...]:
        return self.player_roles

    def script(self, role: str, case: NoteCase) -> Script:
        return lambda messages: referee.scripted_ruling(messages, case)

    def strategies(self, train: Sequence[NoteCase]) -> list[Strategy]:
        return strategies(self.filter, self.config.rewards)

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
        return review(setup, self.config, self.filter)

    @classmethod
    def summarize(cls, outcomes: Sequence[Outcome]) -> dict[str, float]:
        return assessment.summarize(outcomes) | rounds.acceptance(outcomes)

    def result_files(self, outcomes: Sequence[Outcome]) -> dict[str, str]:
        lines = assessment.run_file(outcomes)
        return {"run_file.txt": lines} if lines else {}

    def round_figures(self, records: Sequence[Record]) -> dict[str, Any]:
        return rounds.figures(records)

    def training_warnings(self, lines: Sequence[Mapping[str, Any]]) -> dict[str, str]:
        return rounds.training_warnings(lines)
