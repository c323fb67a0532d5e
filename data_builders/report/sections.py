"""Find the findings, the impression and the indication in a report's text, by MIMIC-CXR's headings."""

import re
from difflib import get_close_matches
from functools import lru_cache

_HEADINGS = {
    "findings": ("FINDINGS", "FINDING"),
    "impression": ("IMPRESSION", "CONCLUSION", "FINDINGS AND IMPRESSION", "FINDINGS/IMPRESSION"),
    "indication": (
        *("INDICATION", "CLINICAL INDICATION", "HISTORY", "CLINICAL HISTORY", "PATIENT HISTORY"),
        *("CLINICAL INFORMATION", "CLINICAL INFORMATION & QUESTIONS TO BE ANSWERED"),
    ),
    "reason": ("REASON FOR EXAM", "REASON FOR EXAMINATION"),
    "other": (
        *("EXAMINATION", "EXAM", "TYPE OF EXAMINATION", "TECHNIQUE", "DATE", "PFI", "WET READ", "ADDENDUM", "COMMENT"),
        *("COMPARISON", "COMPARISON EXAM", "COMPARISON FILM", "REFERENCE EXAM", "NOTIFICATION", "RECOMMENDATION"),
    ),
}
_SECTION_OF = {heading: section for section, headings in _HEADINGS.items() for heading in headings}
_HEADING = re.compile(r"^[ \t]*([A-Z][A-Z0-9 ()/,&-]*):", re.MULTILINE)
_VIEW = re.compile(r"\b(CHEST(?! PAIN)|PORTABLE|VIEWS?|(PA|AP|FRONTAL|LATERAL) AND|FRONTAL (SEMI-)?UPRIGHT)\b")
_REPORTED = ("findings", "impression")


@lru_cache(maxsize=4096)
def _section_of(heading: str) -> str | None:
    """Return the section that a heading opens, allowing plurals and typos. A heading that names views gives `view`."""
    if known := get_close_matches(heading.replace("(S)", "").strip(), _SECTION_OF, 1, cutoff=0.88):
        return _SECTION_OF[known[0]]
    return "view" if _VIEW.search(heading) else None


def sections(report: str) -> tuple[str, str, str]:
    """Return the findings, the impression and the indication. Those that the report lacks are empty."""
    pieces, found = _HEADING.split(report), [("other", "")]
    for heading, text in zip(pieces[1::2], pieces[2::2], strict=True):
        section, (current, so_far) = _section_of(heading), found[-1]
        has_findings = any(name in ("findings", "view") and own.strip() for name, own in found)
        if section == "view" and current in _REPORTED and not so_far.strip():
            found[-1] = current, text
        elif (current in (*_REPORTED, "view") and (section is None or (section == "view" and has_findings))) or (
            section is None and not so_far.strip()
        ):
            found[-1] = current, f"{so_far}{heading}:{text}"  # Such as LUNGS, which heads a part of the findings.
        else:
            found.append((section or "other", text))
    # Of two, the later is the final one: a wet read and an addendum stand above the report.
    texts = {section: text for section, text in found if any(map(str.isalpha, text))}
    return (
        texts.get("findings") or texts.get("view", ""),
        texts.get("impression", ""),
        texts.get("indication") or texts.get("reason", ""),
    )
