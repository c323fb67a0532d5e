"""Split a report into phrases, and find what each negation and hedge applies to.

A cue applies within its phrase, and then along the list that the phrase begins or ends. So the question is always
whether the next phrase is an item of that list, or a statement of its own.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from rewards.reports.lexicon import ABBREVIATIONS, DETAILS, DISEASE_ENDINGS, NEUTRAL, PHRASES, Cue, Term
from rewards.reports.reading import Status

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


def phrases(text: str) -> list[Phrase]:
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
