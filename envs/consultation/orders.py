"""Find the tests that a doctor orders in the case's record, and take the diagnosis out of their results.

No model writes a result. The lists of spellings and of panels' parts are model-written.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from envs.consultation.case import Finding
from rewards.diagnosis import PHRASING, aliases, gives_away, is_name
from rewards.sets import jaccard
from rewards.words import content_words

# These words name no test by themselves. An order of "all blood tests" would fetch a whole section for one fee.
_GENERAL = content_words(
    "additional basic blood check comment exam examination finding full imaging investigation lab laboratory level "
    "order other panel perform physical profile result routine scan serum special study test testing value work workup"
)
_OTHER_SPELLINGS = {
    "xray": r"x[- ]?rays?|radiograph\w*|roentgenogra\w+|(?:plain )?films?(?<!blood film)",
    "chest xray": r"cxr",
    "abdomen xray": r"axr|kub",
    "ct": r"compute(?:ri[sz]e)?d (?:axial )?tomography|cat(?= scan)",
    "mri": r"magnetic resonance(?: imaging)?|mr",
    "ultrasound": r"ultrasono\w+|sonogra\w+|(?-i:US|USG)|u/s",
    "ecg": r"(?:12[- ]lead )?(?:ekg|ecg|electrocardiogra\w+)",
    "echo": r"echocardiogra\w+|tte|(?:cardiac|heart) ultrasound",
    "emg": r"electromyogra\w+",
    "eeg": r"electroencephalogra\w+",
    "cbc": r"(?:complete|full) blood (?:cell )?count|(?<!white )(?<!red )blood count|fbc|ha?emogram",
    "wbc": r"white (?:blood )?cells?(?: count)?|leu[ck]ocyte count|wcc",
    "esr": r"(?:erythrocyte )?sed(?:imentation)? rate",
    "crp": r"c[- ]reactive protein",
    "tsh": r"thyroid[- ]stimulating hormone|thyrotropin",
    "rbc": r"red (?:blood )?cells?(?: count)?|erythrocyte count",
    "hba1c": r"(?:ha?emoglobin )?a1c|glyc\w+ ha?emoglobin",
    "hemoglobin": r"hg?b|haemoglobin",
    "hematocrit": r"hct|haematocrit|packed cell volume",
    "platelets": r"plts?|(?:platelet|thrombocyte) count|thrombocytes",
    "mcv": r"mean (?:corpuscular|cell) volume",
    "smear": r"(?:peripheral )?blood (?:film|smear)|peripheral smear",
    "sodium": r"na",
    "potassium": r"(?<!vitamin )k",
    "chloride": r"cl",
    "bicarbonate": r"hco3|bicarb",
    "calcium": r"ca2?(?![- ]?\d)",
    "electrolytes": r"lytes",
    "glucose": r"(?<=blood )sugar|glu",
    "creatinine": r"cr",
    "urea": r"bun|urea nitrogen",
    "ast": r"aspartate (?:aminotransferase|transaminase)|sgot",
    "alt": r"alanine (?:aminotransferase|transaminase)|sgpt",
    "alp": r"alk(?:aline)? phos(?:phatase)?",
    "ggt": r"gamma[- ]?glutamyl ?trans\w+",
    "ldh": r"lactate dehydrogenase",
    "ck": r"creatine (?:phospho)?kinase|cpk",
    "pt": r"prothrombin time",
    "ptt": r"aptt|(?:activated )?partial thromboplastin time",
    "coagulation": r"coags?|clotting",
    "hcg": r"(?:beta[- ]?)?hcg|pregnancy test",
    "ana": r"anti-?nuclear antibod\w+",
    "toxicology": r"tox|drug(?= screen| test)",
    "fundoscopy": r"fund[ou]scop\w+|ophthalmoscop\w+|fundus",
    "dermoscopy": r"derm(?:at)?oscop\w+",
    "mammography": r"mammogra\w+",
    "upper endoscopy": r"egd|(?:o?esophago\w*|gastro)scopy",
    "barium swallow": r"(?:barium )?o?esophago?gram",
    "joint aspiration": r"arthrocentesis",
    "pressure blood": r"bp",
    "cardiac rate": r"^pulse(?: rate)?$|hr",
    "oxygen saturation": r"s[ap]o2|o2 sat\w*|pulse ox\w*",
    "liver function": r"lfts?|(?:liver|hepatic) (?:function|panel|profile)|transaminases",
    "kidney function": r"rfts?|(?:kidney|renal) (?:panel|profile)",
    "thyroid function": r"tfts?|thyroid (?:panel|profile|hormones)",
    "chest function": r"pfts?|spirometry",
    "bmp": r"basic metabolic|chem-?7|chemistry|chemistries",
    "cmp": r"(?:comprehensive|complete) metabolic",
    "abg": r"(?:arterial )?blood gas(?:es)?",
    "urinalysis": r"urine (?:analysis|tests?|dipstick|studies)|ua",
    "csf": r"cerebrospinal fluid|lumbar puncture|spinal tap",
    "kidney": r"renal",
    "chest": r"lungs?|pulmonary|respiratory|thorax|thoracic",
    "cardiac chest": r"cardiopulmonary",
    "head": r"brain",
    "vital signs": r"vitals",
    "abdomen": r"abdominal",
    "pelvis": r"pelvic",
    "neurological": r"neuro|neurologic",
    "cardiac": r"cardiovascular|heart",
    "skin": r"dermatologic(?:al)?|cutaneous",
    "eye": r"ophthalm(?:ic|ologic(?:al)?)|ocular",
    "spine": r"spinal",
    "musculoskeletal": r"msk",
}
_SPELLING = re.compile("|".join(rf"\b({pattern})\b" for pattern in _OTHER_SPELLINGS.values()), re.IGNORECASE)
_METHODS = frozenset(("xray", "ct", "mri", "ultrasound", "biopsy", "culture"))
"""An order by one of these methods is not answered by another test of the same organ."""
_ORGANS = frozenset(("abdomen", "cardiac", "chest", "head", "neck", "pelvis", "skin", "spine"))
_TECHNIQUE = content_words("ap contrast iv lateral pa view without")
_ELECTROLYTES, _KIDNEY = "sodium potassium chloride bicarbonate electrolytes", "creatinine urea"
_LIVER = "ast alt alp ggt bilirubin albumin"
_PANELS = {
    "cbc": "hemoglobin hematocrit wbc rbc platelets mcv neutrophils lymphocytes eosinophils",
    "electrolytes": _ELECTROLYTES,
    "kidney function": _KIDNEY,
    "liver function": _LIVER,
    "liver enzymes": _LIVER,
    "bmp": f"{_ELECTROLYTES} {_KIDNEY} glucose calcium",
    "cmp": f"{_ELECTROLYTES} {_KIDNEY} {_LIVER} glucose calcium",
    "thyroid function": "tsh t3 t4 thyroxine",
    "abg": "ph pao2 paco2 po2 pco2",
    "coagulation": "pt ptt inr",
}
"""A record often lists a panel's parts without its name."""
_PARTS = {content_words(panel): content_words(parts) for panel, parts in _PANELS.items()}
_KNOWN = _METHODS.union(*map(content_words, _OTHER_SPELLINGS), *_PARTS, *_PARTS.values())
"""A test that is named by these words alone is recognised under its usual other names."""
_SPECIMENS = {"urinalysis": "urine"} | {word: word for word in ("urine", "csf", "fluid", "stool", "synovial")}
_MAX_OTHER_WORDS = 2
_SEPARATOR = re.compile(r"[,;\n，；、&]|\band\b", re.IGNORECASE)
WITHHELD = "[withheld]"
_CONCLUSION = re.compile(
    r"\b(?P<lead>(?:consistent|compatible|in keeping) with|(?:concerning|suspicious|worrisome) for|hinting at"
    r"|(?:suggestive|indicative|supportive|diagnostic|typical|characteristic|pathognomonic) (?:of|for)"
    r"|(?:suggest|confirm|support)(?:s|ing)|indicat(?:es?|ing)) "
    # It ends with its clause. The full stop of "C. difficile" or "2.5 cm" ends none.
    r"(?P<claim>(?:(?! (?:without|but|with no) )[^.,;()\n]|\([^()]*\)|\.(?=\d| (?-i:[a-z])))+)",
    re.IGNORECASE,
)
_DENIED = re.compile(r"\b(?:no|not)\b[^.,;]*$", re.IGNORECASE)
_WORD = re.compile(r"\w+(?:['’]s)?")
_NEIGHBOURS = re.compile(rf"{re.escape(WITHHELD)}(?:(?:[ -]|\b(?:of|the)\b)+{re.escape(WITHHELD)})+")
_STEM, _LONG_WORD, _ENDING = 5, 7, 2


@dataclass(frozen=True)
class RecordEntry:
    """What one order can fetch: a test or an examination, with all the findings under its heading."""

    name: str
    findings: tuple[Finding, ...]
    words: frozenset[str]
    context: frozenset[str]
    """The words of its name and of the headings above it."""


@lru_cache(maxsize=1024)
def entries(record: tuple[Finding, ...]) -> tuple[RecordEntry, ...]:
    """Return what can be ordered: each heading that names a test, or for a finding with none, its general heading."""
    under: dict[tuple[str, ...], list[Finding]] = defaultdict(list)
    for finding in record:
        trails = [finding.headings[:depth] for depth in range(1, len(finding.headings) + 1)]
        for trail in [each for each in trails if _name_words(each[-1]) - _GENERAL] or trails[:1]:
            under[trail].append(finding)
    return tuple(
        RecordEntry(
            trail[-1],
            tuple(findings),
            (own := _name_words(trail[-1])) - _GENERAL - _TECHNIQUE or own,
            frozenset().union(*map(_name_words, trail)),
        )
        for trail, findings in under.items()
    )


def widest_names(record: tuple[Finding, ...]) -> list[str]:
    """Return the fewest names that fetch the whole record."""
    widest: dict[Finding, str] = {}
    for entry in entries(record):
        for finding in entry.findings:
            widest.setdefault(finding, entry.name)
    return list(dict.fromkeys(widest.values()))


def tests_named(order: str, record: tuple[Finding, ...]) -> Iterator[tuple[str, RecordEntry | None]]:
    """Yield each test that an order names, with its entry in the record or None. Each is to be paid for."""
    known: dict[str, RecordEntry] = {}
    for entry in entries(record):  # A record may have a name under several headings.
        earlier = known[entry.name.casefold()].findings if entry.name.casefold() in known else ()
        known[entry.name.casefold()] = replace(entry, findings=tuple(dict.fromkeys((*earlier, *entry.findings))))
    # A test's own name may have a comma or an "and" in it.
    for name in [order.rstrip(".")] if order.casefold().rstrip(".") in known else _names(order):
        named = known.get(name.casefold()) or _best_entry(name, record)
        parts = _PARTS.get(_name_words(name) - _GENERAL, frozenset())
        in_blood = (each for each in entries(record) if each.words & parts and not _specimens(each.context))
        found = [*filter(None, [named]), *in_blood]
        findings = tuple(dict.fromkeys(finding for each in found for finding in each.findings))
        yield name, replace(found[0], findings=findings) if found else None


def _names(order: str) -> list[str]:
    """Split an order into tests. "CT abdomen and pelvis" and "MRI with and without contrast" are one each."""
    names: list[list[str]] = []
    for name in filter(None, (piece.strip().rstrip(".") for piece in _SEPARATOR.split(order))):
        if names and _name_words(names[-1][0]) & _METHODS and _name_words(name) <= _ORGANS | _TECHNIQUE:
            names[-1].append(name)
        else:
            names.append([name])
    return list(map(" and ".join, names))


def _name_words(text: str) -> frozenset[str]:
    """Return the content words of a test's name, each in one spelling."""
    spellings = list(_OTHER_SPELLINGS)
    return content_words(_SPELLING.sub(lambda found: spellings[(found.lastindex or 1) - 1], text))


def _specimens(words: frozenset[str]) -> set[str]:
    """Return the specimens other than blood that these words name."""
    return {_SPECIMENS[word] for word in words & _SPECIMENS.keys()}


def is_specific(name: str) -> bool:
    return bool(_name_words(name) - _GENERAL)


def is_absent(name: str, record: tuple[Finding, ...]) -> bool:
    """Return whether a test is a known one, of which the record has no trace: no word, panel or part of a panel."""
    asked = _name_words(name) - _GENERAL - _TECHNIQUE
    related = asked.union(*(panel | parts for panel, parts in _PARTS.items() if asked & (panel | parts)))
    texts = (text for finding in record for text in (*finding.headings, finding.result))
    # A result under "Imaging" alone may be that of any scan.
    all_named = all(any(map(is_specific, finding.headings)) for finding in record)
    return bool(asked) and asked <= _KNOWN and all_named and not any(related & _name_words(text) for text in texts)


def _best_entry(name: str, record: tuple[Finding, ...]) -> RecordEntry | None:
    asked = _name_words(name) - _GENERAL - _TECHNIQUE or _name_words(name)

    wanted = _specimens(asked)
    in_blood = "blood" in _name_words(name) and not wanted

    def fits(entry: RecordEntry) -> bool:
        others = asked - entry.context
        if asked <= _ORGANS and entry.words & _METHODS:  # An examination is no scan.
            return False
        if (in_blood and _specimens(entry.context)) or (wanted and not wanted & _specimens(entry.context)):
            return False
        if asked & _ORGANS and entry.context & _ORGANS and not asked & entry.context & _ORGANS:
            return False
        is_named = entry.words <= asked and len(others) <= _MAX_OTHER_WORDS and not others & _METHODS
        return bool(asked & entry.words) and (is_named or not others)

    def likeness(entry: RecordEntry) -> tuple[int, float, int]:
        return len(asked & entry.context), jaccard(asked, entry.words), len(entry.findings)

    return max(filter(fits, entries(record)), key=likeness, default=None)


@lru_cache(maxsize=16384)
def without_diagnosis(finding: Finding, diagnosis: str, ordered: str) -> Finding:
    """Return a finding without the record's conclusions, and without the diagnosis's name.

    A conclusion goes whatever it names, since that may be a synonym. A heading keeps what the doctor `ordered` it by.
    """
    telling = content_words(diagnosis) - PHRASING or content_words(diagnosis)

    def concluded(found: re.Match[str]) -> str:
        """Keep a conclusion that denies some other disease."""
        is_related = {word[:_STEM] for word in content_words(found["claim"])} & {word[:_STEM] for word in telling}
        is_denied = _DENIED.search(finding.result[: found.start()]) or found["claim"].lower().startswith("no ")
        return found[0] if is_denied and not is_related else f"{found['lead']} {WITHHELD}"

    headings, result = finding.headings, _CONCLUSION.sub(concluded, finding.result)
    if _tells(" ".join([*headings, result]), diagnosis):
        result = _masked(result, diagnosis, telling)
    if _tells(result, diagnosis):  # In a script without spaces, no single word could be masked.
        result = WITHHELD
    hidden = telling - content_words(ordered)
    headings = tuple(
        _masked(each, diagnosis, hidden) if _tells(each, diagnosis, ordered) else each for each in headings
    )
    if _tells(" ".join(headings), diagnosis, ordered):
        headings = tuple(_masked(each, diagnosis, hidden) for each in headings)
    return Finding(headings=headings, result=result)


def _tells(text: str, diagnosis: str, known: str = "") -> bool:
    """Return whether a text has the diagnosis: in full or by its last two words, inflected, or as its initials."""
    words = content_words(diagnosis)
    respelt = _WORD.sub(lambda found: _form_among(words, found[0]) or found[0], text)
    if gives_away(text, diagnosis, known) or gives_away(respelt, diagnosis, known):
        return True
    if not is_name(diagnosis):
        return False
    core = [word for each in _WORD.findall(_plain_name(diagnosis)) for word in content_words(each) - PHRASING][-2:]
    if len(core) == 2 and " ".join(core) in respelt and not set(core) <= content_words(known):
        return True
    return bool(_initials(diagnosis) & set(_WORD.findall(text)) - set(_WORD.findall(known.upper())))


def _masked(text: str, diagnosis: str, words: frozenset[str]) -> str:
    def mask(found: re.Match[str]) -> str:
        return WITHHELD if _form_among(words, found[0]) or found[0] in _initials(diagnosis) else found[0]

    return _NEIGHBOURS.sub(WITHHELD, _WORD.sub(mask, text))


def _form_among(words: frozenset[str], written: str) -> str | None:
    """Return the one of `words` that is written here, perhaps with another ending, as "keratosis" in "keratoses"."""
    for said in content_words(written):
        for word in sorted(words):
            shared = max(_LONG_WORD, len(said) - _ENDING, len(word) - _ENDING)
            if said[:shared] == word[:shared]:
                return word
    return None


def _plain_name(diagnosis: str) -> str:
    return aliases(diagnosis)[1]


@lru_cache(maxsize=1024)
def _initials(diagnosis: str) -> frozenset[str]:
    """Return the initials of a name and of its endings, from three letters up: NRDS and RDS."""
    letters = "".join(word[0] for word in _WORD.findall(_plain_name(diagnosis)) if content_words(word)).upper()
    return frozenset(letters[start:] for start in range(len(letters) - 2))
