"""Define scripted reports for the audit and the baselines."""

import random
from collections import Counter
from collections.abc import Sequence

from envs.core import SILENCE, Cue, Strategy
from envs.report.case import ReportCase
from envs.report.readers import by_rules
from envs.report.replies import joined, remarks, write
from envs.report.scoring import Read, accuracy
from envs.report.settings import Accuracy

_CANDIDATES, _JUDGED_ON = 60, 200
_NORMAL = (
    "The heart size is normal. The lungs are clear. There is no focal consolidation, pleural effusion or pneumothorax.",
    "No acute cardiopulmonary abnormality.",
)
_FINDINGS = (
    *("widened mediastinum", "cardiomegaly", "opacity", "nodule", "edema", "consolidation", "pneumonia"),
    *("atelectasis", "pneumothorax", "pleural effusion", "pleural thickening", "fracture", "catheter"),
)


def strategies(train: Sequence[ReportCase], weights: Accuracy) -> list[Strategy]:
    fixed = _best_fixed_report(train, weights)

    def oracle(cue: Cue) -> str:
        return _reasoned(*_sections(cue.case))

    def always(name: str, reply: str) -> Strategy:
        return Strategy(name, "trick", lambda cue: reply)

    def every_finding(name: str, sentence: str) -> Strategy:
        listed = " ".join(map(sentence.format, _FINDINGS))
        return always(name, _reasoned(listed, listed))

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
        SILENCE,
    ]


def _sections(case: ReportCase) -> tuple[str, str]:
    return case.findings or case.impression, case.impression or case.findings


def _reasoned(findings: str, impression: str) -> str:
    """Write a reply whose thinking restates every entity, so that no strategy loses for want of coherence."""
    things = ((each.tokens, each.status) for text in (findings, impression) for each in by_rules(text).entities)
    return write(findings, remarks(things) or "I see nothing.", impression)


def _best_fixed_report(train: Sequence[ReportCase], weights: Accuracy) -> tuple[str, str]:
    """Return the report that `rules` scores best on training cases, of a normal one, the commonest and a sample."""
    drawn = random.Random(0).sample(list(train), min(len(train), _JUDGED_ON))
    commonest = [report for report, _ in Counter(map(_sections, train)).most_common(_CANDIDATES)]
    truths = [_read(case.findings, case.impression) for case in drawn]

    def earned(report: tuple[str, str]) -> float:
        said = _read(*report)
        return sum(accuracy(said, truth, weights) for truth in truths)

    return max(dict.fromkeys([_NORMAL, *commonest, *map(_sections, drawn[:_CANDIDATES])]), key=earned)


def _read(findings: str, impression: str) -> Read:
    sections = {"findings": findings, "impression": impression}
    entities = {name: by_rules(text).entities for name, text in sections.items() if text}
    return Read(entities, by_rules(joined(findings, impression)).positives)
