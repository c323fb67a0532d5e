"""Decide whether a stated diagnosis is the reference's disease, under any of its names.

Every word of the diagnosis must be accounted for: as part of a name, as a qualifier, or as a way to introduce one. So a
denial or a second disease earns nothing, in any wording and any language. An explanation may follow, and is never paid.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from rewards import terminology
from rewards.terminology import GENERIC, LIMBS, SITES, Terms, in_mondo, is_kind_of, term_set, terms
from rewards.words import name_key

Synonyms = tuple[tuple[str, ...], ...]
"""A user's own synonyms. The names of each group mean the same."""

_FRAMING = term_set("""
it this that you your he she they patient child is are be has have having appears seems looks sounds like think believe
suspect suspected would say my our am likely most very highly probably probable possibly possible presumed presumptive
may might could diagnosis diagnosed final working impression consistent compatible suggestive suggest indicate
indicative points suffering experiencing symptoms findings presentation clinical picture case episode attack flare
exacerbation classic typical confirmed form variant arising involving
""")
_OPENING = re.compile(
    r"^\W*(?:(?:based on|given|from) [^,]{1,80},|(?:your|the|these) [^.]{1,120}? (?:points? to|suggests?|indicates?)\b)"
    r"|^(?P<signs>[^.,;(]{1,120}?) "
    r"(?:(?:consistent|compatible|in keeping) with|criteria for|(?:diagnostic|suggestive) of)\b"
    r"|^\W*(?:your|the|these) [^.]{1,120}? are (?:(?:most )?\w+ly )?(?:due to|caused by|explained by)\b"
    r"|(?:^|, )\W*I\b(?!-)|['’](?:d|m|re|ve)\b",
    re.IGNORECASE,
)
_OPPOSED = tuple(
    map(
        term_set,
        (
            *("acute subacute chronic", "mild moderate severe", "early late advanced", "left right bilateral"),
            *("upper middle lower", "anterior posterior inferior lateral medial", "proximal distal", "1 2 3 4"),
            *("viral bacterial fungal streptococcal pneumococcal staphylococcal", "benign malignant"),
            *("primary secondary idiopathic", "community hospital", "complicated uncomplicated"),
            *("localized generalized", "controlled uncontrolled", "unilateral bilateral"),
        ),
    )
)
"""Qualifiers. Two of one group contradict each other, or hedge between two diagnoses."""
QUALIFIERS = frozenset().union(*_OPPOSED) - term_set("benign malignant 1 2 3 4") | term_set(
    "recurrent new onset acquired active symptomatic simple lobe lobar wall side joint big great first infection "
    "decompensated persistent suppurative untreated established massive newly extremity congenital"
)
_NARROWER = [
    terms(pair) for pair in ("cancer carcinoma", "cancer adenocarcinoma", "eczema dermatitis", "dermatitis eczema")
]
"""In any name, the second word of a pair may stand for the first."""
_KINDS = term_set("inflammation cancer tumor ulcer fracture failure stone obstruction")
_EPONYM = re.compile(r"(?<=[a-z]) of ([A-Z][a-z]{3,})\W*$")
_STAGE = re.compile(r"\b(?:stage|grade|class) (?:\d|[IV]{1,3})[a-c]?\b", re.IGNORECASE)
_ASIDE = re.compile(r"[(（]([^()（）]*)[)）]")
_LAST_ASIDE = re.compile(r"([^()]+?) ?\(([A-Z][A-Z\d-]+|[^()\d]+)\)\W*")
_CAUSE = (
    r"due to|(?:caused|triggered|complicated|induced|aggravated|exacerbated) by|secondary to|because|from|following"
    r"|after|with|related to|causing|leading to|resulting|given|based on|as (?:shown|suggested|evidenced)"
)
_EXPLANATION = re.compile(
    rf"(?<!\bsuffering)(?<!\bconsistent)(?<!\bdiagnosed)(?<!\bcompatible),? (?:(?:most )?\w+ly )?(?:(?P<cause>{_CAUSE})"
    r"|which|that is|also (?:known as|called)|(?=not |rather than ))\b"
    r"|[,:;] | [-\u2013\u2014] |\u2014|(?<=\w[\w)])\. |\n",
    re.IGNORECASE,
)
_OFFERS = re.compile(
    r"\b(?:also(?! known| called)|possibl[ey]|(?<!the )likely|maybe|perhaps|(?:may|might|could) (?:\w+ )?be)\b",
    re.IGNORECASE,
)
_CLAUSE_END = re.compile(r"[,;.!\n]| but ")
_OF_ANOTHER = re.compile(
    r"(?!.*\b(?:it|this|that)\b).*\b(?:no|not|without|rather than|unlikely|less likely|ruled out)\b", re.IGNORECASE
)
DOUBT = re.compile(
    r"\b(?:no|not|cannot|never|neither|nor|unlikely|less likely|improbable|doubt\w*|rul\w+ (?:\w+ )?out"
    r"|exclu\w+|negative|absent|wrong|incorrect|resolved|instead)\b|n['’]t\b",
    re.IGNORECASE,
)
ALTERNATIVE = re.compile(r"\b(?:or|vs|versus|differentials?|alternative\w*)\b", re.IGNORECASE)
LISTS = re.compile(r"[,;\n](?! (?:an?|which|that|also|as|since|with|due|caused|not|\w+ly|\w+ing) )")
"""What follows may be the next item of a list."""
_MAX_TERMS, _MAX_CHARACTERS, _MAX_CLAUSES, _SENTENCE_WORDS = 24, 1000, 8, 5


@lru_cache(maxsize=65536)
def same_disease(stated: str, reference: str, own_synonyms: Synonyms = ()) -> bool | None:
    """Return whether `stated` is the reference or a kind of it, or None if it has no name that is known."""
    if name_key(stated) == name_key(reference):
        return bool(stated.strip())
    if not stated.strip():
        return False
    if len(stated) > _MAX_CHARACTERS:
        return None
    names, stated = _names(reference, own_synonyms), without_opening(stated)
    for said, *others in _readings(stated):
        if _is_one_of(said, names) and all(_is_aside(each, names) for each in others):
            return True
    return False if terminology.mentions(stated) else None


def without_opening(text: str) -> str:
    """Return a statement without what leads up to its diagnosis, as "Your cough and fever point to" does."""

    def rest(found: re.Match[str]) -> str:
        is_diagnosis = any(map(terminology.is_disease, diseases_in(found["signs"] or "")))
        return found[0] if is_diagnosis or DOUBT.search(found[0]) else " "

    return _OPENING.sub(rest, text)


def diseases_in(text: str, own_synonyms: Synonyms = ()) -> tuple[str, ...]:
    """Return the diseases that a text names, as they are written, with the qualifiers in front of them."""
    words, found = text.replace("/", " / ").split(), []
    own = frozenset(term_set(name) for group in own_synonyms for name in group)
    for start, end in terminology.mentions(" ".join(words), own):
        while start and words[start - 1][-1].isalpha() and frozenset() < term_set(words[start - 1]) <= QUALIFIERS:
            start -= 1
        found.append(" ".join(words[start:end]).strip(".,;:!?()"))
    return tuple(dict.fromkeys([each for each in found if not term_set(each) <= QUALIFIERS] or found))


@lru_cache(maxsize=8192)
def main_clause(text: str) -> tuple[str, str]:
    """Split a statement into the part that gives the diagnosis, and the part that explains it."""
    ends = [found.start() for found in _EXPLANATION.finditer(text[:_MAX_CHARACTERS])][:_MAX_CLAUSES]
    for is_enough in (terminology.is_disease, bool):  # A symptom will do if need be.
        for end in (*ends, len(text)):
            if any(map(is_enough, diseases_in(text[:end]))):
                return text[:end], text[end:]
    return text, ""


def _readings(stated: str) -> Iterator[tuple[str, ...]]:
    """Yield each part that may be the diagnosis, followed by the other parts."""
    for end in [len(stated), *(found.start() for found in _EXPLANATION.finditer(stated))][:_MAX_CLAUSES]:
        head, rest = stated[:end], stated[end:]
        if head.count("(") == head.count(")"):
            yield head, rest
            outside = _ASIDE.sub(" ", head)
            initials = "".join(word[0] for word in re.findall(r"[^\W_]{2,}", outside)).upper()
            asides = [each for each in _ASIDE.findall(head) if len(each) < 2 or each not in initials]
            if outside != head:
                yield outside, *asides, rest
            # A known disease in brackets may explain another name. It is then a rival to that, so only one can be paid.
            if len(asides) == 1 and any(map(terminology.is_disease, diseases_in(asides[0]))) and _is_medical(outside):
                yield asides[0], outside, rest


def _is_medical(text: str) -> bool:
    words = set(terminology.corrected(terms(text))) - _FRAMING - QUALIFIERS
    is_denied = DOUBT.search(text) or re.search(r"\b(?:non|without)\b", text, re.IGNORECASE)
    return not is_denied and all(map(terminology.in_vocabulary, words))


def _is_aside(text: str, names: tuple[str, ...]) -> bool:
    """Return whether a further part of a statement neither takes the diagnosis back nor offers another."""

    def is_related(name: str) -> bool:
        own, theirs = in_mondo(terms(name)), in_mondo(terms(names[0]))
        is_one = any(_is_one_of(name, (each,)) or _is_one_of(each, (name,)) for each in names)
        return is_one or is_kind_of(theirs, own)

    def denies_another(clause: str) -> bool:
        named = diseases_in(clause)
        return bool(named and _OF_ANOTHER.match(clause)) and not any(map(is_related, named))

    said = ", ".join(clause for clause in _CLAUSE_END.split(text) if not denies_another(clause))
    if not re.search(r"\w", said):
        return True
    if DOUBT.search(said) or has_opposites(terms(said), term_set(names[0])):
        return False
    rivals = [each for each in diseases_in(said) if terminology.is_disease(each) and not is_related(each)]
    if (opening := _EXPLANATION.match(text)) and opening["cause"]:
        return len(rivals) < 2 and not (rivals and ALTERNATIVE.search(said))
    if rivals or ALTERNATIVE.search(said) or not all(map(is_related, diseases_in(alternatives(text)))):
        return False
    if len(next(filter(str.strip, _CLAUSE_END.split(said))).split()) >= _SENTENCE_WORDS:
        return True
    # The next item of a list may be a disease that the terminologies lack.
    return _is_one_of(said, names) if LISTS.match(text) else _is_medical(said) and len(said.strip()) > 1


def alternatives(explanation: str) -> str:
    """Return the clauses of an explanation that offer something else, as "It may also be asthma" does."""
    offers = (each for each in re.split(r"[.;\n]", explanation) if not re.search(rf"\b(?:{_CAUSE})\b", each))
    return ", ".join(each for each in offers if _OFFERS.search(each))


@lru_cache(maxsize=4096)
def _names(reference: str, own_synonyms: Synonyms) -> tuple[str, ...]:
    """Return the reference's own names: without its brackets, the name in them, and the user's synonyms of those."""
    names = [reference]
    if (last := _LAST_ASIDE.fullmatch(reference)) and not term_set(last[2]) <= QUALIFIERS | SITES:
        names = [last[1], reference, *[last[2]] * (terminology.is_acronym(last[2]) or " " in last[2])]
    for group in own_synonyms:
        for own in map(terms, group):
            whole = [found for found in map(terms, names) if own and set(own) <= set(found)]
            names += [" ".join([*(t for t in found if t not in own), other]) for found in whole[:1] for other in group]
    return tuple(dict.fromkeys(names))


@lru_cache(maxsize=65536)
def _is_one_of(stated: str, names: tuple[str, ...]) -> bool:
    if not 0 < len(terms(stated)) <= _MAX_TERMS:
        return False
    for name in names:
        said = stated if _STAGE.search(name) else _STAGE.sub("", stated)
        spellings = (name, *terminology.synonyms(terms(name))[:_MAX_TERMS]) if said != said.lower() else (name,)
        pairs = {(said, name), *((_spelt_out(said, each), _spelt_out(name, said)) for each in spellings)}
        if (eponym := _EPONYM.search(said)) and not (terminology.is_known(terms(said)) or SITES & term_set(eponym[1])):
            pairs.add((said[: eponym.start()], name))
        if any(_is_name(terms(own), terms(theirs)) for own, theirs in pairs):
            return True
    return False


def _is_name(said: Terms, name: Terms) -> bool:
    if not said or has_opposites(said, frozenset(name)) or _is_reordered(said, name):
        return False
    numbers = [[term for term in each if term.isdigit()] for each in (said, name)]
    if all(numbers) and sorted(numbers[0]) != sorted(numbers[1]):
        return False
    if set(said) == set(name):
        return True
    said, name = terminology.corrected(said), terminology.corrected(name)
    words, truth = frozenset(said), in_mondo(name)
    bare = words - (_FRAMING - set(name))
    if (own := in_mondo(bare)) and truth and bare - GENERIC == set(name) - GENERIC:
        return is_kind_of(own, truth)
    # An organ in front may make another disease, as in stomach flu.
    sites = SITES - ({next((term for term in said if term in bare - QUALIFIERS), "")} - LIMBS)
    return any(_qualifies(words, each, truth, sites) for each in _variants(name)) or _is_narrower(bare, name, truth)


def has_opposites(said: Terms, name: frozenset[str], hedges: bool = True) -> bool:
    """Return whether `said` has the opposite of a qualifier of `name`. With `hedges`, so do two of its own."""
    for group in _OPPOSED:
        if (new := group & set(said) - name) and (
            len(new) + bool(group & name) > 1 if hedges else group & name - set(said)
        ):
            return True
    return False


def in_pieces(text: str, disease: str) -> str | None:
    """Return a name of the disease whose words are all in the text, as in "Your stomach is inflamed"."""
    names = (name for name in (disease, *terminology.synonyms(terms(disease))) if not terminology.is_acronym(name))
    return next((name for name in names if frozenset() < term_set(name) <= term_set(text)), None)


def implied_diseases(text: str) -> Iterator[str]:
    """Yield the diseases that two words of a text make, wherever they stand: an organ and "inflamed", for one."""
    words = term_set(text)
    for kind in sorted(words & _KINDS):
        yield from (f"{word} {kind}" for word in sorted(words - _KINDS - QUALIFIERS) if in_mondo((word, kind)))


def _is_reordered(said: Terms, name: Terms) -> bool:
    """Return whether two opposites have changed places, as in a left-to-right shunt."""
    orders = (([t for t in said if t in group], [t for t in name if t in group]) for group in _OPPOSED)
    return any(own != theirs and set(own) == set(theirs) and len(set(own)) > 1 for own, theirs in orders)


@lru_cache(maxsize=4096)
def _variants(name: Terms) -> tuple[frozenset[str], ...]:
    """Return the name's terms, and the same with any one run of them replaced by a synonym."""
    found = {frozenset(name)}
    for start in range(len(name := name[:_MAX_TERMS])):
        for end in range(start + 1, len(name) + 1):
            if set(run := name[start:end]) - QUALIFIERS - SITES - GENERIC or len(run) == len(name):
                rest = frozenset(name[:start] + name[end:])
                found |= {rest | term_set(other) for other in terminology.synonyms(run)}
    found |= {each - {broad} | {narrow} for broad, narrow in _NARROWER for each in found if broad in each}
    return tuple(each for each in found if each - GENERIC)


def _qualifies(said: frozenset[str], name: frozenset[str], truth: frozenset[str], sites: frozenset[str]) -> bool:
    """Return whether `said` is `name`, with at most qualifiers and one of the `sites`."""
    if not (name - GENERIC if name - GENERIC - SITES - QUALIFIERS else name) <= said:
        return False
    added = said - name - GENERIC - _FRAMING - QUALIFIERS
    if not added <= sites or len(added) > 1 or (added and name & SITES - term_set("artery vein")):
        return False
    # A site may make another disease, as in ocular hypertension. The hierarchy then decides.
    return not added or not terminology.is_known(name | added) or is_kind_of(in_mondo(name | added), truth)


def _is_narrower(said: frozenset[str], name: Terms, truth: frozenset[str]) -> bool:
    """Return whether MONDO has `said` below the reference, under a name that shares a word with it."""
    telling = frozenset().union(*_variants(name)) - GENERIC - QUALIFIERS
    for core in (said, *(said - {word} for word in said & QUALIFIERS), said - QUALIFIERS):
        own = in_mondo(core) or (terminology.by_acronym(*core) if len(core) == 1 else frozenset())
        if own and is_kind_of(own, truth) and any(telling & term_set(n) for n in terminology.synonyms(tuple(core))):
            return True
    return False


def _spelt_out(text: str, other: str) -> str:
    """Replace each acronym by the words of `other` that it stands for, if it has three letters or more.

    So too for the initial of a genus, as in "C. difficile".
    """
    words = [word for word in re.findall(r"[^\W_]+", re.sub(r"['’]s\b", "", other.casefold())) if terms(word)]

    def meaning(found: re.Match[str]) -> str:
        letters, is_taken = found[0].casefold(), bool(terminology.by_acronym(found[0]))
        for size in (len(letters), len(letters) - 1):
            for run in (words[start : start + size] for start in range(len(words) - size + 1)):
                initials = "".join(word[0] for word in run)
                # One letter may come from inside a word, as in DKA.
                inner = (initials[:n] + letter + initials[n:] for n, word in enumerate(run, 1) for letter in word[3:])
                if letters == initials or (not is_taken and letters in inner):
                    return " ".join(run)
        return found[0]

    def genus(found: re.Match[str]) -> str:
        written = re.search(rf"\b({found[1]}[a-z]{{3,}}) {found[2]}", other, re.IGNORECASE)
        return f"{written[1]} {found[2]}" if written else found[0]

    return re.sub(r"\b[A-Z]{3,6}\b", meaning, re.sub(r"\b([A-Z])\.? ([a-z]{4,})", genus, text))
