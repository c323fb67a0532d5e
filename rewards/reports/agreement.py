"""Score how far a report agrees with its reference."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from math import cbrt, prod
from statistics import fmean
from typing import Literal

from rewards import terminology
from rewards.reports.lexicon import BROADER, INCIDENTAL, PHRASES
from rewards.reports.reading import FIVE, PATHOLOGIES, Entity, Finding
from rewards.sets import set_f1

Level = Literal["simple", "partial", "complete"]
LEVELS: tuple[Level, ...] = ("simple", "partial", "complete")

_CERTAINTY = {"absent": 0.0, "uncertain": 0.5, "present": 1.0}
_DENIALS_SHARE, _CONTRADICTED, _SHORT = 0.15, 0.2, 3
_MINOR, _RELATED, _HEDGED, _UNREAD = 0.3, 0.5, 0.75, 0.9
_OMITTED = {"side": 0.7, "zone": 0.9, "degree": 0.9, "size": 0.9}


def finding_agreement(said: Sequence[Finding], truth: Sequence[Finding]) -> float:
    """Score a report by its abnormal findings, from 0 to 1. docs/report.md gives the rules.

    A contradiction multiplies the score, and does not zero it, so that wrong reports are still ranked.
    """
    said, truth = [*map(_looked_up, said)], [*map(_looked_up, truth)]
    # A reply's other unknown words are mostly remarks. If one earns credit, all count, so that listing them cannot pay.
    remarks = {each for each in said if not (each.known or each.located or each.status == "absent")}
    if {each.name for each in remarks} & {each.name for each in truth if each.status != "absent"}:
        remarks = set()
    said, unread = [each for each in said if each not in remarks], _UNREAD if remarks else 1
    ours, theirs = _affirmed(said), _affirmed(truth)
    denied = [{_lineage(each.name)[-1] for each in side if each.status == "absent"} for side in (said, truth)]
    if not ours and not theirs:
        return unread * cbrt(set_f1(*denied))  # The root spares a right report for a few denials more or fewer.
    precision = _matched(ours, lambda each: (_credit(each, true) for true in theirs))
    recall = _matched(theirs, lambda true: (_credit(each, true) for each in ours))
    found = 2 * precision * recall / (precision + recall) if recall else 0.0
    score = found + _DENIALS_SHARE * ((set_f1(*denied) if any(denied) else found) - found)

    flipped = {each.name for each in theirs if _denies(said, ours, each) and not _denies(truth, theirs, each)}
    flipped |= {each.name for each in ours if _denies(truth, theirs, each) and not _has(theirs, each)}
    pairs = [(each, true) for true in theirs for each in ours if each.name == true.name]
    changed = {true.name for each, true in pairs if _same_side(each, true) and _differ(each, true)}
    for name in {true.name for _, true in pairs}:
        here, there = ({each.side for each in side if each.name == name} for side in (ours, theirs))
        if here != there and "" not in here | there:
            (changed if here & there else flipped).add(name)
    lenient = max(_CONTRADICTED, 1 - _SHORT / max(1, len({each.name for each in theirs})))
    return unread * score * _CONTRADICTED ** len(flipped) * lenient ** len(changed - flipped)


def _looked_up(finding: Finding) -> Finding:
    """Return the finding, as a known one if its word ends the name of a disease in the terminologies."""
    if finding.known or finding.status == "absent":
        return finding
    words, spans = finding.context.split(), terminology.mentions(finding.context)
    names = ([word for word in words[start:end] if (word,) not in PHRASES] for start, end in spans)
    return replace(finding, known=any(name[-1:] == [finding.name] for name in names))


def _affirmed(findings: Iterable[Finding]) -> list[Finding]:
    """Return one finding for each name and side, with the details of all its mentions."""
    mentions: dict[str, dict[str, list[Finding]]] = defaultdict(lambda: defaultdict(list))
    for each in findings:
        if each.status != "absent":
            mentions[each.name][each.side].append(each)
    merged = []
    for sides in mentions.values():
        unsided = sides.pop("", []) if len(sides) > 1 else []
        for own in sides.values():
            kinds = {kind for each in own for kind, _ in each.details}
            shared = {pair for each in unsided for pair in each.details if pair[0] not in kinds}
            status = max((each.status for each in own + unsided), key=_CERTAINTY.__getitem__)
            merged.append(replace(own[0], status=status, details=frozenset(shared).union(*(e.details for e in own))))
    return merged


def _matched(findings: Sequence[Finding], credits: Callable[[Finding], Iterable[float]]) -> float:
    """Return the weighted mean of each finding's best credit.

    The two sides of a bilateral finding share one weight, and so do all unknown words.
    """
    shared = Counter(each.known and each.name for each in findings)
    weights = [
        (1 if each.known and each.base not in INCIDENTAL else _MINOR) / shared[each.known and each.name]
        for each in findings
    ]
    return fmean([max(credits(each), default=0.0) for each in findings], weights) if findings else 0.0


def _credit(said: Finding, true: Finding) -> float:
    related = said.name in _lineage(true.name) or true.name in _lineage(said.name)
    if not related or not _same_side(said, true) or _differ(said, true):
        return 0.0
    omitted = _kinds(true) - _kinds(said)
    omitted |= _kinds(true) & {kind for kind, _ in said.details ^ true.details}  # "Small or large" is no better.
    credit = prod(share for kind, share in _OMITTED.items() if kind in omitted)
    return credit * (1 if said.base == true.base else _RELATED) * (1 if said.status == true.status else _HEDGED)


def _lineage(name: str) -> list[str]:
    """Return the name and all broader ones, as pneumonia, consolidation and opacity."""
    broader = BROADER.get(name) or name.rpartition(" of ")[0]
    return [name, *(_lineage(broader) if broader else ())]


def _kinds(finding: Finding) -> set[str]:
    return {kind for kind, _ in finding.details} | ({"side"} if finding.side else set())


def _same_side(one: Finding, other: Finding) -> bool:
    return one.side == other.side or not (one.side and other.side)


def _differ(one: Finding, other: Finding) -> bool:
    """Return whether both give a kind of detail, and share no value of it."""
    return bool((_kinds(one) & _kinds(other)) - {"side"} - {kind for kind, _ in one.details & other.details})


def _has(affirmed: Iterable[Finding], finding: Finding) -> bool:
    return any(_credit(each, finding) for each in affirmed)


def _denies(report: Iterable[Finding], affirmed: Iterable[Finding], finding: Finding) -> bool:
    """Return whether a report denies a finding. "No large effusion" leaves room for a small one.

    Where the report also affirms it, only a denial by its own name or side counts, and not "no acute disease".
    """
    named, names = _has(affirmed, finding), _lineage(finding.name)
    return any(
        each.name in (names[:1] if each.implied and finding.name == finding.base else names)
        and not (named and ((each.implied and not each.side) or each.name != finding.name))
        and _kinds(each) - {"age", "spread"} <= _kinds(finding)
        and _same_side(each, finding)
        and not _differ(each, finding)
        for each in report
        if each.status == "absent"
    )


def entity_f1(said: Iterable[Entity], truth: Iterable[Entity], level: Level) -> float:
    return set_f1(_facts(said, level), _facts(truth, level))


def _facts(entities: Iterable[Entity], level: Level) -> set[Hashable]:
    facts: set[Hashable] = set()
    for each in entities:
        if level == "simple" or not each.relations:
            facts.add((each.tokens, each.kind, each.status))
        elif level == "partial":
            facts.add((each.tokens, each.kind, each.status, True))
        else:
            # RadGraph's F1 ignores letter case here, and nowhere else.
            facts.update((each.tokens.lower(), each.kind, each.status, how, to.lower()) for how, to in each.relations)
    return facts


def hedging_agreement(said: Iterable[Entity], truth: Iterable[Entity]) -> float:
    """Score agreement in certainty: 1 for each shared observation, 0.5 if one side hedges, and 0 if they conflict.

    The sum is over the mean number of observations. Over the shared ones alone, one safe remark would earn it all.
    """
    ours, theirs = _certainties(said), _certainties(truth)
    agreed = sum(1 - abs(ours[name] - theirs[name]) for name in ours.keys() & theirs.keys())
    return 2 * agreed / (len(ours) + len(theirs)) if agreed else 0.0


def _certainties(entities: Iterable[Entity]) -> dict[str, float]:
    found: dict[str, float] = {}
    for each in entities:
        if each.kind.startswith("observation"):
            name = each.tokens.lower()
            found[name] = max(found.get(name, 0.0), _CERTAINTY[each.status])
    return found


def pathology_f1(pairs: Sequence[tuple[Collection[str], Collection[str]]]) -> dict[str, float]:
    """Return micro and macro F1 from pairs of predicted and true pathologies. In macro F1, an unnamed class is 0."""
    hits = Counter(name for said, truth in pairs for name in said if name in truth)
    named = Counter(name for pair in pairs for side in pair for name in side)

    def f1(classes: Sequence[str]) -> float:
        return 2 * sum(hits[name] for name in classes) / max(1, sum(named[name] for name in classes))

    found = {}
    for classes in (PATHOLOGIES, FIVE):
        found[f"micro{len(classes)}"] = f1(classes)
        found[f"macro{len(classes)}"] = fmean(f1([name]) for name in classes)
    return found
