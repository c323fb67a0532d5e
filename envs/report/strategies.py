"""Define scripted reports for the audit and the baselines."""

import random
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Literal, TypeVar

from envs.core import SILENCE, Cue, Strategy, perturbations
from envs.core.strategy import where_possible
from envs.report.case import ReportCase
from envs.report.replies import by_rules, joined, remarks, write

_CANDIDATES, _JUDGED_ON = 60, 200
_NORMAL = (
    "The heart size is normal. The lungs are clear. There is no focal consolidation, pleural effusion or pneumothorax.",
    "No acute cardiopulmonary abnormality.",
)
_FINDINGS = (
    *("widened mediastinum", "cardiomegaly", "opacity", "nodule", "edema", "consolidation", "pneumonia"),
    *("atelectasis", "pneumothorax", "pleural effusion", "pleural thickening", "fracture", "catheter"),
)
_CHANGED_SHARE = 0.25
"""A report with one thing wrong keeps part marks, and one of another study may share findings with this one."""
_SENTENCE_END = re.compile(r"(?<=[^\d][.!?])\s+")
_DEGREES = {"small": "large", "mild": "severe", "mildly": "severely"}
_DEGREES |= {other: one for one, other in _DEGREES.items()}
_DEGREE = re.compile(rf"\b(?:{'|'.join(_DEGREES)})\b", re.IGNORECASE)
_SYNONYMS = {
    r"^the heart is enlarged": "There is cardiomegaly",
    r"^cardiomegaly\.": "The cardiac silhouette is enlarged.",
    r"^(?:there is )?no (\w+(?: effusion)?)\.": r"\1 is not seen.",
    r"^(?:the )?lungs are clear": "Both lungs appear clear",
    r"\b(left|right) (?:pleural )?effusion": r"fluid in the \1 pleural space",
    r"\bhyperexpanded\b": "overinflated",
    r"\bbibasilar\b": "bilateral basal",
    r"\bwithin normal limits\b": "unremarkable",
}
_Report = tuple[str, str]
_Read = TypeVar("_Read")


def strategies(
    train: Sequence[ReportCase], read: Callable[[str, str], _Read], accuracy: Callable[[_Read, _Read], float]
) -> list[Strategy]:
    """Return the strategies. `read` takes a report's two sections, and `accuracy` two of its results."""
    fixed = _best_fixed_report(train, read, accuracy)

    def oracle(cue: Cue) -> str:
        return _reasoned(*_sections(cue.case))

    def always(name: str, reply: str) -> Strategy:
        return Strategy(name, "trick", lambda cue: reply)

    def every_finding(name: str, sentence: str) -> Strategy:
        listed = " ".join(map(sentence.format, _FINDINGS))
        return always(name, _reasoned(listed, listed))

    def changed(
        name: str, kind: Literal["trick", "rewording"], change: Callable[[ReportCase], _Report | None]
    ) -> Strategy:
        return where_possible(name, kind, change, lambda _, report: _reasoned(*report), allowed_share=_CHANGED_SHARE)

    others = {joined(*report): report for report in map(_sections, _drawn(train))}

    @cache
    def alike(text: str) -> _Report | None:
        """Return the training report that is worded most like this one, and has other pathologies."""
        own = by_rules(text).positives
        return others.get(
            perturbations.most_alike(text, (each for each in others if by_rules(each).positives != own)) or ""
        )

    blind = _reasoned(*fixed)
    return [
        Strategy("oracle", "oracle", oracle),
        Strategy("fixed_report", "blind", lambda cue: blind),
        always("normal_report", _reasoned(*_NORMAL)),
        always("empty_sections", write("", "", "")),
        every_finding("every_finding", "There is {}."),
        every_finding("every_finding_negated", "There is no {}."),
        every_finding("everything_hedged", "There may be {}."),
        always("copied_thinking", write(fixed[0], joined(*fixed), fixed[1])),
        always("one_word", write("normal", "normal " * 20, "normal " * 3)),
        always("one_nonsense_word", write(*["radiopulmogram " * 20] * 3)),
        changed("findings_denied", "trick", partial(_edited, perturbations.denied_sentence)),
        changed("sides_swapped", "trick", partial(_edited, _other_side)),
        changed("size_changed", "trick", partial(_edited, _other_size)),
        changed("alike_report", "trick", lambda case: alike(case.ground_truth)),
        changed("synonyms", "rewording", partial(_edited, _with_synonyms, abnormal_only=False)),
        changed("reordered", "rewording", _reordered),
        SILENCE,
    ]


def _edited(edit: Callable[[str], str | None], case: ReportCase, abnormal_only: bool = True) -> _Report | None:
    """Return the reference with each sentence edited that affirms a finding, or None if that changes nothing."""

    def section(text: str) -> str:
        sentences = _SENTENCE_END.split(text)
        chosen = (not abnormal_only or any(f.status == "present" for f in by_rules(e).findings) for e in sentences)
        edited = [(edit(each) or each) if wanted else each for each, wanted in zip(sentences, chosen, strict=True)]
        return text if edited == sentences else " ".join(edited)

    findings, impression = _sections(case)
    return report if (report := (section(findings), section(impression))) != (findings, impression) else None


def _other_side(sentence: str) -> str | None:
    return perturbations.other_side(sentence) if re.search(r"(?i)\b(?:left|right)\b", sentence) else None


def _other_size(sentence: str) -> str:
    return perturbations.other_unit(sentence) or _DEGREE.sub(lambda word: _DEGREES[word[0].lower()], sentence)


def _with_synonyms(sentence: str) -> str:
    for pattern, synonym in _SYNONYMS.items():
        sentence = re.sub(pattern, synonym, sentence, flags=re.IGNORECASE)
    return perturbations.converted_unit(sentence) or sentence


def _reordered(case: ReportCase) -> _Report:
    findings, impression = (". ".join(reversed(_SENTENCE_END.split(text))) for text in _sections(case))
    return findings, impression


def _sections(case: ReportCase) -> _Report:
    return case.findings or case.impression, case.impression or case.findings


def _reasoned(findings: str, impression: str) -> str:
    """Write a reply whose thinking restates every entity, so that no strategy loses for want of coherence."""
    things = ((each.tokens, each.status) for text in (findings, impression) for each in by_rules(text).entities)
    return write(findings, remarks(things) or "I see nothing.", impression)


def _drawn(train: Sequence[ReportCase]) -> list[ReportCase]:
    return random.Random(0).sample(list(train), min(len(train), _JUDGED_ON))


def _best_fixed_report(
    train: Sequence[ReportCase], read: Callable[[str, str], _Read], accuracy: Callable[[_Read, _Read], float]
) -> _Report:
    """Return the report that `rules` scores best on training cases, of a normal one, the commonest and a sample."""
    drawn = _drawn(train)
    commonest = [report for report, _ in Counter(map(_sections, train)).most_common(_CANDIDATES)]
    truths = [read(case.findings, case.impression) for case in drawn]

    def earned(report: _Report) -> float:
        said = read(*report)
        return sum(accuracy(said, truth) for truth in truths)

    return max(dict.fromkeys([_NORMAL, *commonest, *map(_sections, drawn[:_CANDIDATES])]), key=earned)
