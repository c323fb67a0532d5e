"""The `rules` scorer extracts findings with their negations, hedges and sides, in one pass and with no weights."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rewards.reports.lexicon import AFFIRMING, DENIED_BY_NORMAL, IN_TWO_WORDS, PHRASES, Cue, Term
from rewards.reports.reading import DEVICES, NO_FINDING, Entity, Reading, Status

# A line ends a statement only before a blank line, a bullet or a capital, since reports are often hard-wrapped.
_LINE_END = re.compile(r"\n(?=[ \t]{0,8}(?:[\r\n*•-]|[A-Z][a-z]))")
_ANSWERED_NO = re.compile(r":[ \t]{0,8}(?:no|negative)(?=[.;\r\n]|$)")
_TOKEN = re.compile(r"[^\W\d_]+|\.(?!\d)|[,;!?]")
_LONGEST = {phrase[0]: len(phrase) for phrase in sorted(PHRASES, key=len)}
_REACH = 5
"""Two terms can be related only if they are at most this many terms apart."""
_STRENGTH: dict[Status | None, int] = {None: 0, "absent": 1, "uncertain": 2, "present": 3}


@dataclass(slots=True)
class _Mention:
    term: Term
    status: Status

    @property
    def is_place(self) -> bool:
        return self.term.kind in ("anatomy", "side")


def read(text: str) -> Reading:
    entities: dict[Entity, None] = {}
    labels: dict[str, Status] = {}
    for phrase in _Scopes().phrases(_terms_and_cues(text)):
        for place, mention in enumerate(phrase):
            near = _nearest_first(phrase, place)
            entities[_entity(mention, near)] = None
            if (label := _label(mention, near)) and _STRENGTH[label[1]] > _STRENGTH[labels.get(label[0])]:
                labels[label[0]] = label[1]
    if entities and all(status == "absent" for name, status in labels.items() if name != DEVICES):
        labels[NO_FINDING] = "present"
    return Reading(tuple(entities), labels)


def _terms_and_cues(text: str) -> Iterator[Term | Cue]:
    """Yield the term or cue of the lexicon's longest phrase at each position in the text."""
    text = _ANSWERED_NO.sub(" none ", _LINE_END.sub(". ", text).lower())
    tokens, place = _TOKEN.findall(text), 0
    while place < len(tokens):
        for length in range(_LONGEST.get(tokens[place], 0), 0, -1):
            if found := PHRASES.get(tuple(tokens[place : place + length])):
                yield found
                place += length - 1
                break
        place += 1


class _Scopes:
    """This tracks the scope of negations and hedges to give each term its status, and groups terms into phrases."""

    def __init__(self) -> None:
        self._phrases: list[list[_Mention]] = [[]]
        self._clause: list[_Mention] = []
        """The observations that a later cue can still negate or hedge."""
        self._status: Status = "present"
        self._observed = False
        """This is true if the last phrase has an observation."""
        self._joined_by = Cue.END
        self._listed: list[_Mention] = []
        """The observations before the sentence's commas, while it has no verb."""
        self._conjunction: Cue | None = None

    def phrases(self, items: Iterator[Term | Cue]) -> list[list[_Mention]]:
        before: Term | Cue = Cue.END
        for item in items:
            if isinstance(item, Term):
                self._term(item, before)
            else:
                self._cue(item)
            before = item
        return self._phrases

    def _term(self, term: Term, before: Term | Cue) -> None:
        if term.name in AFFIRMING and before in (Cue.COMMA, Cue.AND) and self._status == "absent":
            self._status = "present"
        mention = _Mention(term, self._status)
        if mention.is_place or (term.kind == "normal" and self._status == "absent" and before is not Cue.DENIES):
            mention.status = "present"
        if not mention.is_place:
            self._clause.append(mention)
            self._observed = True
        self._phrases[-1].append(mention)

    def _cue(self, cue: Cue) -> None:
        if cue in (Cue.END, Cue.COMMA):
            self._listed += self._clause
            self._clause = []
            if cue is Cue.END:
                self._status, self._listed, self._conjunction = "present", [], None
            self._next_phrase(cue)
        elif cue in (Cue.AND, Cue.OR):
            self._conjunction = cue
            if self._observed:
                self._next_phrase(cue)
        elif cue is Cue.VERB:
            self._verb()
        elif cue is Cue.DENIES:
            if self._observed:
                self._next_phrase(cue)
            self._status, self._clause = "absent", []
        elif cue is Cue.DENIES_BACK:
            if self._conjunction is Cue.OR:  # "Edema, effusion or pneumothorax is not seen" denies all three.
                self._clause, self._listed = self._listed + self._clause, []
            self._reach_back("absent", and_on=False)
        elif cue in (Cue.HEDGES_BACK, Cue.HEDGES_BOTH):
            self._reach_back("uncertain", and_on=cue is Cue.HEDGES_BOTH)
        elif cue is Cue.HEDGES and self._status != "absent":  # "No opacity to suggest pneumonia" denies both.
            self._status, self._clause = "uncertain", []

    def _verb(self) -> None:
        if self._phrases[-1] and not self._observed and self._joined_by in (Cue.COMMA, Cue.AND):
            # In "no effusion, and the heart is enlarged", a new subject has begun.
            self._status, self._clause = "present", []
        elif self._status == "absent" and self._joined_by is Cue.COMMA and self._conjunction is None:
            # So it has in "no effusion, cardiomegaly is present", since a list would end with a conjunction.
            self._status = "present"
            for mention in self._clause:
                mention.status = "present"
        if self._conjunction is None:
            self._listed = []

    def _reach_back(self, status: Status, and_on: bool) -> None:
        for mention in self._clause:
            if mention.status != "absent" and mention.term.kind != "normal":
                mention.status = status
        if (and_on or not self._clause) and self._status != "absent":
            self._status = status
        self._clause = []

    def _next_phrase(self, joined_by: Cue) -> None:
        self._phrases.append([])
        self._observed, self._joined_by = False, joined_by


def _nearest_first(phrase: Sequence[_Mention], place: int) -> list[_Mention]:
    around = (place + sign * distance for distance in range(1, _REACH + 1) for sign in (1, -1))
    return [phrase[other] for other in around if 0 <= other < len(phrase)]


def _entity(mention: _Mention, near: Sequence[_Mention]) -> Entity:
    def to_nearest(relation: str, kind: str) -> list[tuple[str, str]]:
        return [(relation, each.term.name) for each in near if each.term.kind == kind][:1]

    term = mention.term
    if mention.is_place:
        return Entity(term.name, "anatomy", "present")
    modifies = to_nearest("modify", "finding") if term.kind == "quality" else []
    relations = modifies or to_nearest("located_at", "anatomy") + to_nearest("located_at", "side")
    return Entity(term.name, "observation", mention.status, tuple(relations))


def _label(mention: _Mention, near: Sequence[_Mention]) -> tuple[str, Status] | None:
    name = mention.term.name
    if mention.term.pathology:
        return mention.term.pathology, mention.status
    if name not in IN_TWO_WORDS:
        return None
    if name in DENIED_BY_NORMAL and any(each.term.kind == "normal" and each.status != "absent" for each in near):
        return DENIED_BY_NORMAL[name], "absent"
    for each in near:
        if pathology := IN_TWO_WORDS[name].get(each.term.name):
            return pathology, "uncertain" if (each.term.name, each.status) == ("borderline", "present") else each.status
        if each.term.kind == "finding":
            break
    return None
