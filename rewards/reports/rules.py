"""The `rules` scorer extracts a report's entities, findings and labels, in linear time and with no weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rewards.reports import lexicon
from rewards.reports.lexicon import COMPOUNDS, DENIED_BY_NORMAL, LABELS, SAME_AS, SITES, VAGUE, Cue
from rewards.reports.reading import DEVICES, NO_FINDING, Entity, Finding, Reading, Status
from rewards.reports.scope import Mention, Phrase, phrases

_STEPS = [sign * distance for distance in range(1, 6) for sign in (1, -1)]
"""Two terms can be related only if they are at most five terms apart."""
_STRENGTH: dict[Status | None, int] = {None: 0, "absent": 1, "uncertain": 2, "present": 3}
_AS_WAS = ("stable", "persistent")
_LOCATING = {"left", "right", "lobe", "diffuse", "patchy", "abnormality", *lexicon.DETAILS["degree"]}
_BOTH_SIDES = {"bilateral", "bibasilar", "biapical", *lexicon.DETAILS["larger side"]}


def read(text: str) -> Reading:
    parts = [phrase for phrase in phrases(text) if phrase.mentions]
    entities = tuple(dict.fromkeys(entity for phrase in parts for entity in _entities(phrase)))
    stated = (replace(part, mentions=[each for each in part.mentions if not each.term.supposed]) for part in parts)
    findings = tuple(dict.fromkeys(_findings([part for part in stated if part.mentions])))
    labels: dict[str, Status] = {}
    for each in findings:
        # Clear lungs leave room for a scar, so of all that a normal statement denies, only a size is labelled.
        labelled = not each.implied or each.name in DENIED_BY_NORMAL["cardiomediastinal"]
        if labelled and (label := LABELS.get(each.base)) and _STRENGTH[each.status] > _STRENGTH[labels.get(label)]:
            labels[label] = each.status
    if findings and all(each.status == "absent" or LABELS.get(each.base) == DEVICES for each in findings):
        labels[NO_FINDING] = "present"
    return Reading(entities, labels, findings)


def _nearest_first(mentions: Sequence[Mention], place: int) -> list[Mention]:
    return [mentions[place + step] for step in _STEPS if 0 <= place + step < len(mentions)]


def _entities(phrase: Phrase) -> Iterator[Entity]:
    mentions = [each for each in phrase.mentions if each.term.kind not in ("unknown", "size", "level", "direction")]
    for place, mention in enumerate(mentions):
        if mention.is_place:
            yield Entity(mention.term.name, "anatomy", "present")
            continue
        nearest = {each.term.kind: each.term.name for each in reversed(_nearest_first(mentions, place))}
        relations = [("located_at", nearest[kind]) for kind in ("anatomy", "side") if kind in nearest]
        if mention.term.kind == "quality" and "finding" in nearest:
            relations = [("modify", nearest["finding"])]
        yield Entity(mention.term.name, "observation", mention.status, tuple(relations))


def _findings(parts: Sequence[Phrase]) -> Iterator[Finding]:
    """Yield what the phrases state. One that only describes, such as "on the left", describes its neighbour."""
    named = [_named(phrase, before) for phrase, before in zip(parts, [Phrase(Cue.END), *parts], strict=False)]
    last: list[Finding] = []
    for place, (phrase, own) in enumerate(zip(parts, named, strict=True)):
        sites, opens = _sites(phrase.mentions), phrase.joined_by in (Cue.END, Cue.BUT)
        if not own and not phrase.normal:
            listed = place + 1 < len(parts) and parts[place + 1].joined_by in (Cue.AND, Cue.OR, Cue.COMMA)
            if listed and named[place + 1] and (opens or not phrase.has("anatomy")) and Cue.VERB not in phrase.cues:
                own = named[place + 1]  # "Large left and small right effusions."
            elif last and not (sites and (opens or phrase.is_predicated)):
                own = last
            elif sites:  # "The trachea is displaced."
                odd = (
                    each for each in phrase.mentions if each.term.kind == "quality" and each.term.name not in _AS_WAS
                )
                own = [Finding(f"abnormality of {sites[0]}", each.status) for each in odd]
        last = [each for each in own if each.status != "absent"]
        denied = [each for each in own if each.status == "absent"]
        if any(each.base == "abnormality" for each in denied) or (phrase.normal and not own):
            denied = _denied_by_normal(phrase, sites)
        yield from _described(last, phrase)
        yield from _described(denied * (Cue.EXCEPTS not in phrase.cues), phrase)


def _sites(mentions: Sequence[Mention]) -> list[str]:
    names = [each.term.name for each in mentions]
    return [SITES[name] for name in names if name in SITES] or ["lung"] * ("pulmonary" in names)


def _denied_by_normal(phrase: Phrase, sites: Sequence[str]) -> list[Finding]:
    names = {each.term.name for each in phrase.mentions}
    whole = "cardiopulmonary" in names or (not sites and ("chest" in names or not phrase.has("unknown")))
    denied = (
        name for site in (*sites, *[""] * whole) for name in DENIED_BY_NORMAL.get(site, [f"abnormality of {site}"])
    )
    return [Finding(name, "absent", implied=True) for name in denied]


def _named(phrase: Phrase, before: Phrase) -> list[Finding]:
    """Return the most exact findings that a phrase names. An unknown word is one, if nothing calls it normal."""
    mentions = phrase.mentions
    subject = [] if phrase.has("anatomy", "unknown") else before.mentions  # "The heart is stable, but enlarged."
    exact, vague, unknown, vaguest = [], [], [], []
    words = [each.term.name for each in mentions]
    placed = phrase.has("anatomy") and not _LOCATING.isdisjoint(words) and not {"left", "right"} <= set(words)
    for place, each in enumerate(mentions):
        word, kind = each.term.name, each.term.kind
        name = SAME_AS.get(word, word)
        status = "uncertain" if (word, each.status) == ("borderline", "present") else each.status
        if kind == "unknown" and not phrase.aside:
            unknown.append(
                Finding(word, status, known=False, context=" ".join(words), located=placed or phrase.has("size"))
            )
        if kind != "finding" and (kind != "quality" or word not in SAME_AS):
            continue
        if (word, status) == ("markings", "present") and not phrase.has("quality") and "interstitial" not in words:
            continue  # Every lung has markings.
        near = _nearest_first(mentions, place) + subject * (word == "enlarged")
        if compound := _compound(name, near):
            exact += [Finding(compound, status)] * (kind == "finding" or not phrase.has("finding"))
        else:
            sites = _sites(near) if name in lexicon.SITED else []
            finding = Finding(f"{name} of {sites[0]}" if sites else name, status)
            if kind == "finding" and name not in VAGUE:
                exact.append(finding)
            elif name not in ("abnormality", "enlarged", "volumes") or (name == "enlarged" and sites):
                vague.append(finding)
            elif kind == "finding" and (word != "findings" or status == "absent" or phrase.has("quality")):
                vaguest.append(finding)
    if exact or phrase.normal:
        return exact
    return vague or [each for each in vaguest if each.status == "absent"] or unknown or vaguest


def _compound(name: str, near: Sequence[Mention]) -> str | None:
    for each in near if name in COMPOUNDS else ():
        if found := COMPOUNDS[name].get(each.term.name):
            return found
        if each.term.kind == "finding" and SAME_AS.get(each.term.name, each.term.name) not in VAGUE:
            break
    return None


def _described(findings: Sequence[Finding], phrase: Phrase) -> Iterator[Finding]:
    """Yield the findings with the phrase's details, once for each side."""
    if not findings:
        return
    terms = [each.term for each in phrase.mentions if each.status != "absent" or findings[0].status == "absent"]
    names = {term.name for term in terms}
    details = {(kind, values[name]) for kind, values in lexicon.DETAILS.items() for name in names if name in values}
    details |= {(term.kind, term.name) for term in terms if term.kind in ("size", "level")}
    sides = ["left", "right"] if names & _BOTH_SIDES else sorted(names & {"left", "right"})
    for each in findings:
        yield from (replace(each, side=side, details=frozenset(details)) for side in sides or [each.side])
