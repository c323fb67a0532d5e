"""Decide whether a stated diagnosis is the reference's disease, under any of its names.

Every word of the statement must be accounted for: as part of a name, as a qualifier, or as a way to introduce a
diagnosis. So a denial or a second disease earns nothing, in any wording and any language, with no list of denials.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from rewards import terminology
from rewards.names import name_key
from rewards.terminology import GENERIC, SITES, Terms, in_mondo, is_kind_of, term_set, terms

Synonyms = tuple[tuple[str, ...], ...]
"""A user's own synonyms. The names of each group mean the same."""

_FRAMING = term_set("""
it this that you your he she they patient child is are be has have having appears seems looks sounds like think believe
suspect suspected would say my our am likely most very highly probably probable possibly possible presumed presumptive
may might could diagnosis diagnosed final working impression consistent compatible suggestive suggest indicate
indicative points suffering experiencing symptoms findings presentation clinical picture case episode attack flare
exacerbation classic typical confirmed
""")
_OPENING = re.compile(r"^\W*(?:based on|given|from) [^,]{1,80},|(?:^|, )\W*I\b(?!-)|['’](?:d|m|re|ve)\b", re.IGNORECASE)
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
    "recurrent new onset acquired active symptomatic simple lobe lobar wall side joint big great first infection"
)
_NARROWER = [
    terms(pair) for pair in ("cancer carcinoma", "cancer adenocarcinoma", "eczema dermatitis", "dermatitis eczema")
]
"""In any name, the second word of a pair may stand for the first."""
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
_CONTRAST = re.compile(r"^\W*(?:and |but )?(?:not|rather than) ", re.IGNORECASE)
DOUBT = re.compile(
    r"\b(?:no|not|cannot|never|neither|nor|unlikely|less likely|improbable|doubt\w*|rul\w+ (?:\w+ )?out"
    r"|exclu\w+|negative|absent|wrong|incorrect|resolved|instead)\b|n['’]t\b",
    re.IGNORECASE,
)
ALTERNATIVE = re.compile(r"\b(?:or|vs|versus|differentials?|alternative\w*)\b", re.IGNORECASE)
LISTS = re.compile(r"[,;\n](?! (?:an?|which|that|also|as|since|with|due|caused|not|\w+ly|\w+ing) )")
"""What follows may be the next item of a list."""
_MAX_TERMS, _MAX_CHARACTERS = 24, 1000


@lru_cache(maxsize=65536)
def same_disease(stated: str, reference: str, own_synonyms: Synonyms = ()) -> bool | None:
    """Return whether `stated` is the reference or a kind of it, or None if it has no name that is known."""
    if name_key(stated) == name_key(reference):
        return bool(stated.strip())
    if not stated.strip():
        return False
    if len(stated) > _MAX_CHARACTERS:
        return None
    names, stated = _names(reference, own_synonyms), _OPENING.sub(" ", stated)
    for said, *others in _readings(stated):
        if _is_one_of(said, names) and all(_is_aside(each, names) for each in others):
            return True
    return False if terminology.mentions(stated) else None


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
    ends = [found.start() for found in _EXPLANATION.finditer(text[:_MAX_CHARACTERS])]
    for is_enough in (lambda name: in_mondo(terms(name)) or name.isupper(), bool):  # A symptom will do if need be.
        for end in (*ends, len(text)):
            if any(map(is_enough, diseases_in(text[:end]))):
                return text[:end], text[end:]
    return text, ""


def _readings(stated: str) -> Iterator[tuple[str, ...]]:
    """Yield each part that may be the diagnosis, followed by the other parts."""
    for end in (len(stated), *(found.start() for found in _EXPLANATION.finditer(stated))):
        head, rest = stated[:end], stated[end:]
        if head.count("(") == head.count(")"):
            yield head, rest
            outside, asides = _ASIDE.sub(" ", head), _ASIDE.findall(head)
            if asides:
                yield outside, *asides, rest
            if len(asides) == 1 and not DOUBT.search(outside) and not re.search(r"\b[Nn]on\b", outside):
                yield asides[0], outside, rest


def _is_aside(text: str, names: tuple[str, ...]) -> bool:
    """Return whether a further part of a statement neither takes the diagnosis back nor offers another."""
    if not re.search(r"\w", text):
        return True
    named = diseases_in(text)
    if contrast := _CONTRAST.match(text):
        return (
            bool(named)
            and not any(_is_one_of(each, names) for each in named)
            and not DOUBT.search(text, contrast.end())
        )
    if DOUBT.search(text) or has_opposites(terms(text), term_set(names[0])):
        return False
    unrelated = (each for each in named if not any(_is_one_of(each, (n,)) or _is_one_of(n, (each,)) for n in names))
    diseases = [each for each in unrelated if in_mondo(terms(each))]
    if (opening := _EXPLANATION.match(text)) and opening["cause"]:
        return len(diseases) < 3 and not (diseases and ALTERNATIVE.search(text))
    # An item after a comma may be a disease that the terminology lacks.
    return not diseases and not ALTERNATIVE.search(text) and (not LISTS.match(text) or _is_one_of(text, names))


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
        pairs = {(said, name), (_spelt_out(said, name), _spelt_out(name, said))}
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
    return any(_qualifies(words, variant, truth) for variant in _variants(name)) or _is_narrower(bare, name, truth)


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
    words = term_set(text)
    return next(
        (
            name
            for name in (disease, *terminology.synonyms(terms(disease)))
            if frozenset() < term_set(name) <= words and not terminology.is_acronym(name)
        ),
        None,
    )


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


def _qualifies(said: frozenset[str], name: frozenset[str], truth: frozenset[str]) -> bool:
    """Return whether `said` is `name`, with at most qualifiers and a site."""
    if not (name - GENERIC if name - GENERIC - SITES - QUALIFIERS else name) <= said:
        return False
    added = said - name - GENERIC - _FRAMING - QUALIFIERS
    if not added <= SITES or len(added) > 1 or (added and name & SITES - term_set("artery vein")):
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
    """Replace each acronym by the words of `other` that it stands for, unless it is well known for something else.

    So too for the initial of a genus, as in "C. difficile".
    """
    words = [word for word in re.findall(r"[^\W_]+", re.sub(r"['’]s\b", "", other.casefold())) if terms(word)]

    def meaning(found: re.Match[str]) -> str:
        letters, is_taken = found[0].casefold(), bool(terminology.by_acronym(found[0]))
        for size in (len(letters), len(letters) - 1):
            for run in (words[start : start + size] for start in range(len(words) - size + 1 if size > 1 else 0)):
                initials = "".join(word[0] for word in run)
                # One letter may come from inside a word, as in DKA.
                inner = (initials[:n] + letter + initials[n:] for n, word in enumerate(run, 1) for letter in word[3:])
                if (letters == initials and (size > 2 or not is_taken)) or (not is_taken and letters in inner):
                    return " ".join(run)
        return found[0]

    def genus(found: re.Match[str]) -> str:
        written = re.search(rf"\b({found[1]}[a-z]{{3,}}) {found[2]}", other, re.IGNORECASE)
        return f"{written[1]} {found[2]}" if written else found[0]

    return re.sub(r"\b[A-Z]{2,6}\b", meaning, re.sub(r"\b([A-Z])\.? ([a-z]{4,})", genus, text))
