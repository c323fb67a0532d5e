"""Grade a reply against a reference in sentences: by the reference's claims that follow from it.

A model of entailment reads the grammar. It knows no medicine and no arithmetic, so drugs, diseases and quantities
are compared by the terminologies and by `quantities`.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations
from typing import Literal, get_args

from rapidfuzz import fuzz

from rewards import terminology
from rewards.language import is_english
from rewards.quantities import Quantity, quantities
from rewards.same_disease import (
    ALTERNATIVE,
    DOUBT,
    LISTS,
    QUALIFIERS,
    Synonyms,
    alternatives,
    diseases_in,
    has_opposites,
    implied_diseases,
    in_pieces,
    main_clause,
    same_disease,
    without_opening,
)
from rewards.terminology import term_set, terms
from rewards.words import name_key

Relation = Literal["entailment", "neutral", "contradiction"]
RELATIONS = get_args(Relation)
Relate = Callable[[str, str], Awaitable[Relation]]
"""A model's relation of a premise to a hypothesis."""


@dataclass(frozen=True)
class Grade:
    share: float
    """From 0 to 1."""
    can_tell: bool = True
    """False if the reply earned nothing because the grader does not know its words."""


MAIN_SHARE = 0.75
"""What the diseases of a diagnosis earn, where the reference goes on to explain them."""

# The lists are model-written. A verb that they lack only makes a claim longer.
_NEUTRAL_VERBS = "administer arrange begin do get give have initiate obtain order perform prescribe start take try use"
_OTHER_VERBS = """
add adjust admit apply ask avoid book call check come consider consult continue cut decrease discharge discontinue drink
eat elevate ensure exercise focus follow go hold incorporate increase keep limit lower maintain make manage measure
monitor practice quit raise recheck reduce refer remove repeat replace rest restrict return review rinse schedule see
seek send stay stick stop switch treat undergo visit watch withhold
"""
_VERBS = f"{_NEUTRAL_VERBS} {_OTHER_VERBS}".split()
_BY_GERUND = {f"{stem}ing": verb for verb in _VERBS for stem in (verb, verb.removesuffix("e"), verb + verb[-1])}
_NEUTRAL = term_set(
    f"{_NEUTRAL_VERBS} i you your he she his her they their patient should must need needs please some course "
    "treatment therapy drug for it is be this that recommend advise suggest also any"
)
_ACTIONS = term_set(f"{_OTHER_VERBS} not up off down more less higher before after if now left right upper lower")
_ACTIONS |= term_set("plenty lots enough adequate regular regularly well closely")
_OPPOSITE_WORDS = """
left right, upper lower, before after, increase decrease, increase reduce, raise lower, high low, more less,
larger smaller, positive negative, above below, continue stop
"""
_OPPOSITES = list(map(term_set, _OPPOSITE_WORDS.split(",")))
_NEGATION = re.compile(r"\b(?:(?:do )?not|don['’]t|never|no|avoid)\b", re.IGNORECASE)
_SENTENCE_END = re.compile(
    r"(?:^|(?<=[.:] )|(?<=\n))\d[.)] |(?<=[^\W\d]{2}[.!?])\s+|(?<=[\d)][.!?])\s+(?=[A-Z])|[;\n\u2014]"
)
_JOINT = re.compile(r"(?:,? (?:and then|and|but|then|while)|,) (?=(?:also |please )?(\w+)\b(?![-,]))")
_RETRACTION = term_set("not actually wait following these all")
_CONDITION = re.compile(r"(?:If|Should) ")
_NEXT_ITEM = re.compile(r"(?:,? (?:and|or)|,) (?!(?:as|at|for|if|in|since|so|to|which|with|\w+ly)\b)|/(?=[^\W\d]{3})")
_LEAD_IN = re.compile(
    rf"^\W*(?:(?:to|for|based on|given|in) [^,.\d]{{1,70}}, (?=(?:I|please|{'|'.join(_VERBS)})\b))?"
    r"(?:(?:additionally|also|finally|meanwhile|in addition|in the meantime|please),? )*"
    r"(?:(?:I|we)(?: would|['’]d)? (?:\w+ly |also )?(?:recommend|suggest|advise)(?: that)?(?: you)?(?: to)?"
    r"(?: the following:)?(?: |$)(?!not|against)|you (?:should|must|need to) (?!not)|(?:make|be) sure to |"
    r"try to |it(?: is|['’]s) (?:also )?(?:important|best) to )?",
    re.IGNORECASE,
)
_TECHNICAL = re.compile(
    r"(\w{3})\w*?(scop|ectom|tom|plast|gra[mp]|olog|iti|osi|emia|biotic|viru|fungu)(?:y|hy|ist|ic)?"
)
_MAX_CLAIMS, _MAX_CHARACTERS, _CLAIMS_IN_A_PREMISE, _FREE_WORDS = 30, 4000, 3, 4


@lru_cache(maxsize=8192)
def claims(text: str) -> tuple[str, ...]:
    """Split advice into its actions: "I recommend resting and drinking water" is "Rest." and "Drink water."."""
    found = []
    for sentence in _SENTENCE_END.split(text):
        for clause in _clauses(_LEAD_IN.sub("", sentence.strip()).rstrip(".!")):
            first, _, rest = clause.partition(" ")
            if term_set(clause) - _NEUTRAL:
                first = _BY_GERUND.get(first.lower(), first)
                found.append(f"{first[:1].upper()}{first[1:]} {rest}".strip() + ".")
    return tuple(dict.fromkeys(found))


def _clauses(sentence: str) -> Iterator[str]:
    """Split a plain order before each further verb. Any other opening, such as "If" or "Never", may cover them all."""
    start, first = 0, sentence.partition(" ")[0].strip(",").lower()
    verbs = _BY_GERUND if first in _BY_GERUND else _VERBS
    for joint in _JOINT.finditer(sentence) if first in verbs or first == "don't" else ():
        is_negated = re.match(r"do not|don't", sentence[start:], re.IGNORECASE)
        if joint[1].lower() in verbs and (not is_negated or joint[0].startswith((", and", ", but", " but"))):
            yield sentence[start : joint.start()]
            start = joint.end()
    yield sentence[start:]


@lru_cache(maxsize=16384)
def _wording(claim: str) -> tuple[str, ...]:
    """Return the words that make a claim what it is, in order, with one word for every negation."""
    return tuple(word for word in terms(_NEGATION.sub("not", claim)) if word not in _NEUTRAL)


def _gist(claim: str) -> frozenset[str]:
    return frozenset(_wording(claim))


@lru_cache(maxsize=16384)
def _topic(claim: str) -> frozenset[str]:
    """Return what a claim is about, without what is to be done with it."""
    for each in reversed(quantities(claim)):
        claim = f"{claim[: each.span[0]]} {claim[each.span[1] :]}"
    return frozenset(word[:6] for word in _gist(claim) - _ACTIONS)


@lru_cache(maxsize=16384)
def _drugs(text: str) -> dict[str, str]:
    return {drug: word for word in re.findall(r"[^\W\d]{4,}", text) if (drug := terminology.drug_named(word))}


def _in_the_words_of(reference: str, reply: str) -> str:
    """Return the reply with the reference's own words for the same drugs and quantities."""
    wanted = quantities(reference)
    for said in reversed(quantities(reply) if wanted else ()):
        if same := next((each for each in wanted if said.equals(each) and each.equals(said)), None):
            reply = reply[: said.span[0]] + reference[slice(*same.span)] + reply[said.span[1] :]
    names = _drugs(reference)
    return re.sub(r"[^\W\d]{4,}", lambda word: names.get(terminology.drug_named(word[0]) or "", word[0]), reply)


def _other_quantity(said: str, claim: str) -> bool:
    """Return whether a quantity of the claim is missing, and another of its kind is there."""
    wanted, given = quantities(claim), quantities(said)
    others = [each for each in given if not any(map(each.equals, wanted))]
    missing = [each for each in wanted if not any(own.equals(each) for own in given)]
    if any(other.value_in(each.unit) is not None for other in others for each in missing):
        return True
    ours, theirs = (_doses(text) if len(wanted) > 1 else {} for text in (said, claim))
    return len(theirs) > 1 and any(drug in ours and not ours[drug].equals(dose) for drug, dose in theirs.items())


def _doses(text: str) -> dict[str, Quantity]:
    """Return each drug's dose, where the text has as many of the one as of the other."""
    doses = [each for each in quantities(text) if each.value_in("gram") is not None]
    return dict(zip(_drugs(text), doses, strict=True)) if len(doses) == len(_drugs(text)) else {}


def _may_follow(premise: str, claim: str) -> bool:
    """Return False where the model would confuse two drugs, two doses, or a gastroscopy with a colonoscopy."""
    if _drugs(claim).keys() - _drugs(premise).keys() or _other_quantity(premise, claim):
        return False
    said, wanted = (
        {found.groups() for t in terms(text) if (found := _TECHNICAL.fullmatch(t))} for text in (premise, claim)
    )
    return {ending for _, ending in wanted - said}.isdisjoint(ending for _, ending in said - wanted)


async def _follows(said: tuple[str, ...], claim: str, relate: Relate | None) -> bool:
    if _wording(claim) in map(_wording, said):
        return True
    nearest = sorted(said, key=lambda each: -_likeness(each, claim))[:_CLAIMS_IN_A_PREMISE]
    for premise in dict.fromkeys([nearest[0], " ".join(each for each in said if each in nearest)]):
        if relate and _may_follow(premise, claim) and await relate(premise, claim) == "entailment":
            return True
    return False


def _likeness(said: str, claim: str) -> float:
    return len(_topic(said) & _topic(claim)) + fuzz.token_set_ratio(said.lower(), claim.lower()) / 100


async def _conflict(said: str, wanted: tuple[str, ...], relate: Relate | None) -> tuple[str, bool] | None:
    """Return the reference's claim that this one conflicts with, and whether both are about the very same thing."""
    if _wording(said) in map(_wording, wanted):
        return None
    topic = _topic(said)
    claim = max(wanted, key=lambda each: _likeness(said, each))
    theirs = _topic(claim)
    is_same_thing = (topic <= theirs or theirs <= topic) if topic and theirs else bool(_gist(said) & _gist(claim))
    changed = _gist(said) ^ _gist(claim)
    is_reversed = changed == {"not"} or (
        bool(changed) and changed == frozenset().union(*(each for each in _OPPOSITES if each <= changed))
    )
    is_both_ways = any(pair <= _gist(said) and len(pair & _gist(claim)) == 1 for pair in _OPPOSITES) and is_same_thing
    if is_reversed or is_both_ways or (topic & theirs and _other_quantity(said, claim)):
        return claim, True
    if not relate or not (is_same_thing or topic & theirs or terms(said)[:1] == terms(claim)[:1]):
        return None
    if _drugs(said) and _drugs(claim) and _drugs(said).keys().isdisjoint(_drugs(claim)):
        return claim, False
    return (claim, is_same_thing) if await relate(said, claim) == "contradiction" else None


async def grade_claims(reply: str, reference: str, relate: Relate | None) -> Grade:
    """Return the share of the reference's claims that the reply makes, or nothing if it contradicts one.

    A claim for which the reply has a rival, such as another drug, counts against it. Further claims and words dilute
    it, so that saying everything earns little. Without a model, a claim counts only if it has the same words.
    """
    if name_key(reply) == name_key(reference) or not reply.strip():
        return Grade(float(bool(reply.strip())))
    if len(reply) > _MAX_CHARACTERS or not is_english([reply]):
        return Grade(0.0, can_tell=False)
    wanted, said = claims(reference), claims(_in_the_words_of(reference, reply) if relate else reply)
    if not wanted or not 0 < len(said) <= _MAX_CLAIMS:
        return Grade(0.0, can_tell=False)
    if any("not" in _gist(each) and _gist(each) <= _RETRACTION for each in {*said} - {*wanted}):
        return Grade(0.0)
    conflicts = await asyncio.gather(*(_conflict(each, wanted, relate) for each in said))
    if any(is_same_thing for _, is_same_thing in filter(None, conflicts)):
        return Grade(0.0)
    if not any(map(_CONDITION.match, wanted)):  # What to do if it gets worse is then neither paid nor padding.
        said = tuple(each for each in said if not _CONDITION.match(each)) or said
    follows = await asyncio.gather(*(_follows(said, claim, relate) for claim in wanted))
    made = {claim for claim, holds in zip(wanted, follows, strict=True) if holds}
    rivalled = {claim for claim, _ in filter(None, conflicts)} - made
    share = max(0, len(made) - len(rivalled)) / len(wanted) * _brevity(said, wanted)
    return Grade(share, can_tell=bool(relate or made))


def _brevity(said: tuple[str, ...], wanted: tuple[str, ...]) -> float:
    """Return 1, or less for a reply with more items than the reference has, or with many more words."""

    def items(some: tuple[str, ...]) -> list[frozenset[str]]:
        return [topic for claim in some for item in _NEXT_ITEM.split(claim) if (topic := _topic(item)) or item == claim]

    own, theirs = items(said), items(wanted)
    topics = frozenset().union(*theirs)
    further = min(len(own) - len(theirs), sum(map(topics.isdisjoint, own)))
    by_items = len(theirs) / (len(theirs) + further) if further > 0 and theirs else 1.0
    return by_items * min(1.0, (2 * len(topics) + _FREE_WORDS) / max(1, len(frozenset().union(*own))))


@lru_cache(maxsize=8192)
def _main_diseases(reference: str, synonyms: Synonyms) -> tuple[str, ...]:
    """Return the diseases of the main clause, once each, and without its symptoms if it has both."""
    named = diseases_in(re.sub(r"\([^()]*\)", "", main_clause(reference)[0]), synonyms)
    return tuple(each for each in named if terminology.is_disease(each)) or named


def named_share(reply: str, reference: str, synonyms: Synonyms = ()) -> float:
    """Return the share of the reference's main diseases that the reply commits to, by the terminologies alone."""
    if name_key(reply) == name_key(reference):
        return 1.0
    wanted, said = _main_diseases(reference, synonyms), diseases_in(main_clause(reply)[0], synonyms)
    if not wanted or not _commits(reply, reference, synonyms):
        return 0.0
    return sum(_credit(said, disease, reference, synonyms) for disease in wanted) / len(wanted)


def _credit(said: tuple[str, ...], disease: str, reference: str, synonyms: Synonyms) -> float:
    """Return 1 for the disease, and a half for its name without a qualifier, as "gastritis" for "chronic gastritis"."""
    if any(_is_covered(each, disease, reference, synonyms) for each in said):
        return 1.0
    return 0.5 * any(term_set(disease) ^ term_set(each) <= QUALIFIERS for each in said)


def _is_covered(said: str, disease: str, reference: str, synonyms: Synonyms) -> bool:
    """Return whether a name is the disease, perhaps with words that the reference has too, as its cause."""
    return bool(same_disease(said, disease, synonyms)) or term_set(disease) < term_set(said) <= term_set(reference)


def _uncompounded(reply: str, reference: str) -> str:
    """Write "gastroenteritis" as "gastritis and enteritis", if the reference has those two."""
    wanted = re.findall(r"\b(\w+)itis\b", reference.lower())
    for first, second in permutations(set(wanted[:4]), 2):
        reply = re.sub(rf"\b{first}o-?{second}itis\b", f"{first}itis and {second}itis", reply, flags=re.IGNORECASE)
    return reply


def _commits(reply: str, reference: str, synonyms: Synonyms) -> bool:
    """Return whether the reply's main clause neither denies, nor hedges, nor names a disease of its own."""
    (main, rest), theirs = main_clause(reply), main_clause(reference)[0]
    if DOUBT.search(main) or (ALTERNATIVE.search(main) and not ALTERNATIVE.search(theirs)):
        return False
    if has_opposites(terms(reply), term_set(reference), hedges=False):
        return False
    known = diseases_in(reference, synonyms)
    listed = f"{main}, {rest if LISTS.match(rest) else alternatives(rest)}"
    return all(
        term_set(each) <= term_set(reference)
        or any(same_disease(each, other, synonyms) or same_disease(other, each, synonyms) for other in known)
        for each in (*diseases_in(listed, synonyms), *implied_diseases(listed))
        if terminology.is_disease(each)
    )


async def _affirmed(reply: str, disease: str, reference: str, relate: Relate | None, synonyms: Synonyms) -> float:
    """Return the credit for one of the reference's diseases. Unless the reply is just its name, the model is asked."""
    if same_disease(reply, disease, synonyms):
        return 1.0
    said = main_clause(reply)[0]
    for name in diseases_in(said, synonyms):
        if credit := _credit((name,), disease, reference, synonyms):
            # It may be named only to be denied, in words that DOUBT lacks.
            return credit * (not relate or await relate(reply, f"The diagnosis is {name}.") != "contradiction")
    if relate and (described := in_pieces(said, disease)):
        return float(await relate(reply, f"There is {described}.") == "entailment")
    return 0.0


async def grade_diagnosis(reply: str, reference: str, relate: Relate | None, synonyms: Synonyms = ()) -> Grade:
    """Grade against a diagnosis in sentences. Its diseases earn `MAIN_SHARE`, and what it says of them the rest."""
    if name_key(reply) == name_key(reference) or not reply.strip():
        return Grade(float(bool(reply.strip())))
    main, rest = main_clause(reference)
    if DOUBT.search(main) or not (wanted := _main_diseases(reference, synonyms)):
        return await grade_claims(reply, reference, relate)
    if len(reply) > _MAX_CHARACTERS or not is_english([reply]):
        return Grade(0.0, can_tell=False)
    reply = _uncompounded(without_opening(reply).strip(), main)
    if not _commits(reply, reference, synonyms):
        return Grade(0.0)
    if not (share := sum([await _affirmed(reply, each, reference, relate, synonyms) for each in wanted]) / len(wanted)):
        return Grade(0.0, can_tell=bool(diseases_in(reply, synonyms)))
    details = _details(rest)
    conflicts = [await _conflict(each, details, relate) for each in _details(main_clause(reply)[1]) if details]
    if any(is_same_thing for _, is_same_thing in filter(None, conflicts)):
        return Grade(0.0)
    is_explained = len(term_set(reply) - term_set(" ".join(wanted)) - _NEUTRAL) > 1
    follows = await asyncio.gather(*(_follows((reply,), each, relate) for each in details if is_explained))
    return Grade(share * (MAIN_SHARE + (1 - MAIN_SHARE) * sum(follows) / len(details)) if details else share)


def _details(rest: str) -> tuple[str, ...]:
    """Return the claims that follow a main clause as sentences: ", likely due to stress" is "It is due to stress."."""
    if not rest.startswith("."):
        rest = re.sub(
            r"^\W*(?:(which|that) (?:(is|are) )?|(?:most )?\w+ly )?",
            lambda each: "It " if each[1] and not each[2] else "It is ",
            rest,
        )
    return claims(rest)
