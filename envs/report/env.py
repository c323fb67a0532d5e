"""The report environment shows the policy one study, and scores the report that it writes."""

import asyncio
from collections.abc import Sequence
from typing import Any

from envs.core import Chat, Episode, Message, Outcome, Strategy
from envs.core.imaging import ImageEnv
from envs.core.reasoning import without_reasoning
from envs.report import replies, scoring
from envs.report.case import ReportCase
from envs.report.readers import Readers
from envs.report.settings import ReportConfig
from envs.report.strategies import strategies
from envs.report.wording import Wording
from rewards import ngrams
from rewards.language import is_english
from rewards.reports.agreement import LEVELS, entity_f1, pathology_f1
from rewards.reports.coherence import without_copies

_NOT_ENGLISH = "The reports are not all in English, the only language that the rules, RadGraph and CheXbert read."
_LANGUAGE_SAMPLE, _STRAY_SHARE = 200, 0.05


class Report(ImageEnv[ReportCase]):
    ability = "report"
    roles = ("reader",)
    case_type = ReportCase
    config_type = ReportConfig
    headline = (
        *("pathology_f1_micro14/rules", "pathology_f1_micro14/chexbert"),
        *("accuracy_cxr", "coherence_cxr", "format_cxr"),
    )

    def __init__(self, config: ReportConfig) -> None:
        super().__init__(config)
        self.wording = Wording(config.prompts, config.variant)
        self._reads_english = bool(config.rewards.accuracy_cxr or config.rewards.coherence_cxr)

    async def play(self, case: ReportCase, episode: Episode) -> None:
        reader, reply = await self._ask(case, episode)
        read, scorers = Readers(self.config.scorers, episode), self.config.scorers
        written = {"findings": reply.findings, "impression": reply.impression}
        wanted = {name: text for name in written if (text := getattr(case, name).strip())}
        if reply.undivided:
            wanted = {"findings": case.ground_truth}
        whole = replies.joined(reply.findings, reply.impression)
        text = replies.joined(*(section if name in wanted else "" for name, section in written.items())) or whole
        said, truth = await asyncio.gather(
            read.report(written, text), read.report(wanted, case.ground_truth, reference=True)
        )
        scores = {
            "format_cxr": float(reply.well_formed),
            "accuracy_cxr": scoring.accuracy(said, truth, self.config.mix),
            "coherence_cxr": await _coherence(reply, said, read) if reply.complete else 0.0,
        }
        other_language = self._reads_english and not is_english([whole])
        scores = dict.fromkeys(scores, 0.0) if other_language else scores
        reader.reward(**{name: weight * scores[name] for name, weight in self.config.rewards})

        unknown = any(not each.known and each.status != "absent" for each in said.findings)
        episode.measure(**scores, other_language=other_language, unknown_finding=unknown)
        episode.log(report=text, reference=case.ground_truth, labelled_by=scorers.pathologies)
        episode.log(pathologies=said.pathologies, true_pathologies=truth.pathologies)
        episode.stopped("reported" if reply.well_formed else "malformed")
        if not episode.training:
            ours, theirs = await asyncio.gather(read.entities(text), read.entities(case.ground_truth, reference=True))
            levels = {level: entity_f1(ours.entities, theirs.entities, level) for level in LEVELS}
            episode.measure(**{f"entity_f1_{level}/{scorers.entities}": value for level, value in levels.items()})
            episode.measure(rougeL=ngrams.rouge(text, case.ground_truth)["rougeL"])
            episode.log(bleu_counts=ngrams.bleu_counts(text, case.ground_truth))

    async def predict(self, case: ReportCase, episode: Episode) -> dict[str, Any]:
        _, reply = await self._ask(case, episode)
        return {"readable": reply.well_formed} | {name: getattr(reply, name) or None for name in replies.SECTIONS}

    async def _ask(self, case: ReportCase, episode: Episode) -> tuple[Chat, replies.Sections]:
        *system, request = self.opening(case)
        reader = episode.chat("reader", system=system[0].content if system else None)
        said = await reader.ask(request.content, images=request.images)
        return reader, replies.parse(without_reasoning(said.raw), said.cut)  # Here <thinking> is a section.

    def opening(self, case: ReportCase) -> list[Message]:
        return self.wording.opening(case, case.read_images())

    def demonstration(self, case: ReportCase) -> str:
        return self.wording.demonstration(case)

    def data_problems(self, cases: Sequence[ReportCase]) -> list[str]:
        if not self._reads_english or _in_english(cases):
            return []
        return [
            f"{_NOT_ENGLISH} Translate them, or set env.rewards.accuracy_cxr=0 env.rewards.coherence_cxr=0 and give "
            "a reward that reads their language, such as a judge, in env.custom_rewards."
        ]

    def data_warnings(self, cases: Sequence[ReportCase]) -> list[str]:
        warnings = []
        if not self._reads_english and not _in_english(cases):
            warnings.append(f"{_NOT_ENGLISH} Every F1 will mean little. BLEU and ROUGE work in any script.")
        return warnings

    def strategies(self, train: Sequence[ReportCase]) -> list[Strategy]:
        return strategies(train, self.config.mix)

    def typed(self, text: str) -> str:
        """Put a person's three sections, separated by `|`, into their tags."""
        parts = text.split("|")
        return replies.write(*parts) if len(parts) == len(replies.SECTIONS) else text

    @classmethod
    def summarize(cls, outcomes: Sequence[Outcome]) -> dict[str, float]:
        found: dict[str, float] = {}
        for scorer in sorted({each.fields["labelled_by"] for each in outcomes}):
            own = (each.fields for each in outcomes if each.fields["labelled_by"] == scorer)
            scores = pathology_f1([(fields["pathologies"], fields["true_pathologies"]) for fields in own])
            found |= {f"pathology_f1_{name}/{scorer}": value for name, value in scores.items()}
        if counts := [each.fields["bleu_counts"] for each in outcomes if "bleu_counts" in each.fields]:
            total = [list(map(sum, zip(*counts, strict=True)))]
            found |= {f"bleu{order}": ngrams.corpus_bleu(total, order) for order in range(1, ngrams.ORDER + 1)}
        return found


def _in_english(cases: Sequence[ReportCase]) -> bool:
    """Return whether a sample of the references is English, both as a whole and, but for a few, one by one."""
    texts = [case.ground_truth for case in cases[:: 1 + len(cases) // _LANGUAGE_SAMPLE]]
    return is_english(texts) and sum(not is_english([text]) for text in texts) <= _STRAY_SHARE * len(texts)


async def _coherence(reply: replies.Sections, said: scoring.Read, read: Readers) -> float:
    own_thoughts, *labelled = await asyncio.gather(
        read.entities(without_copies(reply.thinking, (reply.findings, reply.impression))),
        *map(read.labels, (reply.findings, reply.thinking, reply.impression)),
    )
    return scoring.coherence(own_thoughts, said, labelled)
