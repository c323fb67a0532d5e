"""The `rules` scorer, which extracts a report's entities, findings and labels in linear time and with no weights.

A report is split into phrases. A negation or a hedge applies within its phrase, and then along the list that the phrase
begins or ends. So the question is always whether the next phrase is an item of that list, or a statement of its own.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from rewards.reports import lexicon
from rewards.reports.lexicon import (
    ABBREVIATIONS,
    COMPOUNDS,
    DENIED_BY_NORMAL,
    DETAILS,
    DISEASE_ENDINGS,
    LABELS,
    NEUTRAL,
    PHRASES,
    SAME_AS,
    SITES,
    VAGUE,
    Cue,
    Term,
)
from rewards.reports.reading import DEVICES, NO_FINDING, Entity, Finding, Reading, Status

_STEPS = [sign * distance for distance in range(1, 6) for sign in (1, -1)]
"""Two terms can be related only if they are at most five terms apart."""
_STRENGTH: dict[Status | None, int] = {None: 0, "absent": 1, "uncertain": 2, "present": 3}
_AS_WAS = ("stable", "persistent")
_LOCATING = {"left", "right", "lobe", "diffuse", "patchy", "abnormality", *lexicon.DETAILS["degree"]}
_BOTH_SIDES = {"bilateral", "bibasilar", "biapical", *lexicon.DETAILS["larger side"]}
# A line ends a statement only before a blank line, a bullet or a capital, since reports are often hard-wrapped.
_LINE_END = re.compile(r"\n(?=[ \t]{0,8}(?:[\r\n*•|-]|[A-Z][a-z]))")
# A denial that is a whole answer or table cell is about what went before it.
_ANSWERED_NO = re.compile(
    r"(?i)(?:[:?|]|,(?= no[.;]))[\s*•-]{0,12}(?:no|none|false|absent|unlikely|not seen|not present|[❌✗✘])"
    r"(?=[ *]{0,4}(?:[,.;!|(\r\n\u2013\u2014]|- |$))"
)
# What is compared with normal is not normal. The group tells whether it is larger.
_THAN_NORMAL = re.compile(
    r"\b(?:(above|beyond|over|exceed(?:s|ed|ing)?|excess|twice|double|times|(?:larg|bigg|wid|great)er than)"
    r"|(?<!other )than|below|outside|loss|far from|anything but|not appear|not look|not seem) "
    r"(?:(?:the|its|of|upper|limits?|range) ){0,6}(?:normal|(?<=than )(?:expected|usual))\b"
)
_NUMBER = r"\d{1,3}(?:\.\d{1,2})?"
_SIZE = re.compile(rf"((?:{_NUMBER} ?(?:x|\u00d7|by) ?){{0,2}}{_NUMBER})[ -]?(mm|cm|millimet|centimet)[a-z]*")
_LEVEL = re.compile(r"(\d{1,2})(?:st|nd|rd|th)\b|([ctl]\d{1,2})\b")
_TOKEN = re.compile(rf"{_SIZE.pattern}|{_LEVEL.pattern}|[^\W\d_]+|(?<!\d)\.|\.(?!\d)|[,;!?]")
_LONGEST = {phrase[0]: len(phrase) for phrase in sorted(PHRASES, key=len)}
_IN_PHRASES = frozenset().union(*PHRASES)
_MOST_TERMS = 40
"""A longer phrase is cut, which keeps the time linear."""
_PARTICULAR = {*DETAILS["degree"], *DETAILS["trend"], "persistent", "low", "old", "bibasilar", "biapical"}
_JOINS = (Cue.AND, Cue.OR, Cue.COMMA, Cue.WITH)
_NO_PREDICATE = {*_JOINS, Cue.AFFIRMS, Cue.EXCEPTS}
_OBSERVATIONS = ("finding", "unknown", "normal", "quality")


@dataclass(slots=True)
class Mention:
    term: Term
    status: Status = "present"

    @property
    def is_place(self) -> bool:
        return self.term.kind in ("anatomy", "side", "direction")


@dataclass(slots=True)
class Phrase:
    joined_by: Cue
    items: list[Mention | Cue] = field(default_factory=list)
    aside: bool = False
    normal: bool = False
    """Whether it, or the list that it is in, is called normal."""
    mentions: list[Mention] = field(default_factory=list)
    kinds: set[str] = field(default_factory=set)
    cues: set[Cue] = field(default_factory=set)

    def add(self, item: Term | Cue) -> None:
        if isinstance(item, Term):
            self.mentions.append(Mention(item))
            self.kinds.add(item.kind)
        else:
            self.cues.add(item)
        self.items.append(self.mentions[-1] if isinstance(item, Term) else item)

    def has(self, *kinds: str) -> bool:
        return not self.kinds.isdisjoint(kinds)

    @property
    def observes(self) -> bool:
        return self.has(*_OBSERVATIONS)

    @property
    def is_predicated(self) -> bool:
        """Return whether the phrase has a verb, a negation or a hedge of its own, or calls something normal."""
        return self.has("normal") or not self.cues <= _NO_PREDICATE

    @property
    def is_particular(self) -> bool:
        """Return whether the phrase describes one thing, as "large right effusion" does, and not a kind of thing."""
        names = (each.term.name for each in self.mentions)
        return Cue.AFFIRMS in self.cues or self.has("side", "size") or not _PARTICULAR.isdisjoint(names)


def read(text: str) -> Reading:
    parts = [phrase for phrase in _phrases(text) if phrase.mentions]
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


def _phrases(text: str) -> list[Phrase]:
    """Return the text's phrases, with the status of each mention."""
    found, before = [], Phrase(Cue.END)
    for clause in _clauses(text):
        _apply_cues(clause)
        _spread_normal(clause)
        for phrase in clause:
            subjectless = not (phrase.observes or phrase.has("anatomy") or phrase.aside)
            dangling = phrase.joined_by is Cue.WITH and phrase is clause[-1] and phrase.items == [Cue.DENIES]
            if subjectless and phrase.joined_by is not Cue.END and (dangling or Cue.DENIES_BACK in phrase.cues):
                _mark(before.mentions, "absent")  # "Edema was suspected, but is not present."
            found.append(phrase)
            before = phrase if phrase.items else before
    return found


def _words(text: str) -> Iterator[str]:
    """Yield the words. Without fillers and adverbs, "cannot be entirely excluded" is the cue "not excluded"."""
    text = _LINE_END.sub(". ", _ANSWERED_NO.sub(" none ", text)).lower()
    text = _THAN_NORMAL.sub(lambda found: "enlarged" if found[1] else "abnormal", text)
    for found in _TOKEN.finditer(re.sub(r"(?:ca)?n['’]t\b", " not", text)):
        for word in ABBREVIATIONS[found[0]].split() if found[0] in ABBREVIATIONS else [found[0]]:
            adverb = word.endswith("ly") and not word.endswith(DISEASE_ENDINGS)
            if word in _IN_PHRASES or not (word in NEUTRAL or adverb):
                yield word


def _terms_and_cues(text: str) -> Iterator[Term | Cue]:
    """Yield the lexicon's longest phrase at each position, or else what can be told from the word's form."""
    words, place = list(_words(text)), 0
    while place < len(words):
        word = words[place]
        for length in range(_LONGEST.get(word, 0), 0, -1):
            if found := PHRASES.get(tuple(words[place : place + length])):
                yield found
                place += length - 1
                break
        else:
            if size := _SIZE.fullmatch(word):
                largest = max(map(float, re.findall(_NUMBER, size[1])))
                yield Term(f"{largest * (10 if size[2][0] == 'c' else 1):g} mm", "size")
            elif level := _LEVEL.fullmatch(word):
                yield Term(level[1] or level[2], "level")
            elif word.endswith(DISEASE_ENDINGS) and word not in NEUTRAL:
                yield Term(word.removesuffix("s") if word.endswith("omas") else word, "finding")
            elif word not in NEUTRAL and len(word) > 1 and not word.endswith("ly"):
                yield Term(re.sub(r"(?<![isu])s$", "", word), "unknown")
        place += 1


def _clauses(text: str) -> Iterator[list[Phrase]]:
    clause, aside = [Phrase(Cue.END)], False
    supposed = named = False
    for item in (*_terms_and_cues(text), Cue.END):
        last = clause[-1]
        if supposed and isinstance(item, Term):
            item, named = replace(item, supposed=True), True
        elif item in (Cue.END, Cue.COMMA, Cue.SUPPOSES) or (named and item in (Cue.WITH, Cue.BUT, Cue.VERB)):
            supposed, named = item is Cue.SUPPOSES, False
        if item is Cue.END or item is Cue.BUT:
            yield clause
            clause, aside = [Phrase(item)], False
        elif item in (Cue.ASIDE, Cue.SUPPOSES):
            last.aside = aside = True
        elif isinstance(item, Cue) and item in _JOINS:
            if not last.items:
                last.joined_by = item if len(clause) > 1 else last.joined_by
            elif last.observes or item in (Cue.COMMA, Cue.WITH):
                clause.append(Phrase(item, aside=aside))
            else:  # "Heart and lungs" is one subject.
                last.add(item)
        elif item is not Cue.NOTHING:
            if last.observes and (item is Cue.DENIES or (item is Cue.EXCEPTS and not last.is_predicated)):
                clause.append(Phrase(Cue.WITH, aside=aside))
            elif len(last.items) >= _MOST_TERMS:
                clause.append(Phrase(Cue.OR, aside=aside))
            clause[-1].add(item)


def _apply_cues(clause: list[Phrase]) -> None:
    before_or, follows = [], False
    for phrase in reversed(clause):
        before_or.append(phrase.joined_by is Cue.OR or (follows and not phrase.is_predicated))
        follows = before_or[-1] and phrase.joined_by in (Cue.OR, Cue.COMMA)

    carried: Status = "present"
    subjects: list[Phrase] = []
    for place, (phrase, listed) in enumerate(zip(clause, reversed(before_or), strict=True)):
        # A list runs up to its "or". Without one, it takes only bare names, and the noun of an adjective before it.
        unfinished = not clause[place - 1].has("finding", "unknown")
        bare = not phrase.is_predicated and (unfinished or not phrase.is_particular)
        if phrase.joined_by is Cue.WITH or not (listed or bare):
            carried = "present"
        carried, back = _within(phrase, carried)
        if phrase.joined_by is Cue.WITH:
            subjects = []
        if back and phrase.joined_by in (Cue.AND, Cue.OR):  # "Edema, effusion and pneumothorax are absent."
            for subject in reversed(subjects):
                if subject.is_particular and phrase.joined_by is Cue.AND:
                    break
                _mark(subject.mentions, back)
        if phrase.is_predicated:
            subjects = []
        else:
            subjects.append(phrase)


def _spread_normal(clause: list[Phrase]) -> None:
    """Mark the whole list in "normal heart, hila and lung volumes", and in "heart, thyroid and lungs are normal"."""
    opened, subjects = False, list[Phrase]()
    for phrase in clause:
        findings = {each.term.name for each in phrase.mentions if each.term.kind in ("finding", "quality")}
        listed = not phrase.is_predicated and findings <= {"volumes", "markings"}
        phrase.normal = phrase.has("normal") or (opened and listed and not phrase.has("unknown"))
        if phrase.has("normal") and Cue.AND in (phrase.joined_by, *phrase.cues):
            for subject in subjects:
                subject.normal = True
        opened = phrase.normal and Cue.VERB not in phrase.cues
        if listed:
            subjects.append(phrase)
        else:
            subjects = []


def _within(phrase: Phrase, status: Status) -> tuple[Status, Status | None]:
    """Apply a phrase's own cues. Return the status that they carry forward, and the one that they carry back."""
    back: Status | None = None
    observed: list[Mention] = []
    closed = False
    for place, item in enumerate(phrase.items):
        if isinstance(item, Mention):
            _mark([item], "uncertain" if item.term.supposed and status == "present" else status)
            if item.term.name == "negative":  # "Pneumothorax: negative."
                _mark(observed, "absent")
            observed += [item] * (not item.is_place)
        elif item is Cue.VERB:
            closed = bool(observed)  # "No pneumothorax is seen" has ended its list.
        elif item in (Cue.DENIES, Cue.DENIES_BACK, Cue.HEDGES, Cue.HEDGES_BACK, Cue.HEDGES_BOTH):
            # "No opacity to suggest pneumonia" denies both.
            given: Status = "absent" if status == "absent" or item in (Cue.DENIES, Cue.DENIES_BACK) else "uncertain"
            rest = (each.term.kind for each in phrase.items[place:] if isinstance(each, Mention))
            ends = item is Cue.HEDGES and set(rest).isdisjoint(_OBSERVATIONS)  # "Pneumonia is likely."
            backward = bool(observed) and (ends or item not in (Cue.DENIES, Cue.HEDGES))
            if backward:
                _mark(observed, back := given)
            if not backward or item is Cue.HEDGES_BOTH:
                status, observed = given, []
            closed = backward and item is not Cue.HEDGES_BOTH
    return "present" if closed else status, back


def _mark(mentions: list[Mention], status: Status) -> None:
    for each in mentions:
        if not each.is_place and each.term.kind != "normal" and each.status != "absent":
            each.status = status
