"""Parse and write replies: `<findings>...</findings><thinking>...</thinking><impression>...</impression>`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from rewards.reports.reading import Status

SECTIONS = ("findings", "thinking", "impression")

_TAG = re.compile(rf"(</?(?:{'|'.join(SECTIONS)})>)")
_IN_ORDER = [tag for name in SECTIONS for tag in (f"<{name}>", f"</{name}>")]
_REMARKS = {"present": "I see {}.", "uncertain": "I wonder about possible {}.", "absent": "I find no {}."}


@dataclass(frozen=True)
class Sections:
    """This holds a reply's sections. A section is empty unless it occurs exactly once and has a letter in it."""

    findings: str
    thinking: str
    impression: str
    well_formed: bool

    @property
    def complete(self) -> bool:
        return bool(self.findings and self.thinking and self.impression)


def parse(text: str) -> Sections:
    pieces = _TAG.split(text)
    tags, between = pieces[1::2], pieces[0::2]

    def section(name: str) -> str:
        if tags.count(f"<{name}>") != 1 or tags.count(f"</{name}>") != 1:
            return ""
        opened = tags.index(f"<{name}>")
        inside = between[opened + 1].strip() if tags.index(f"</{name}>") == opened + 1 else ""
        return inside if any(map(str.isalpha, inside)) else ""

    findings, thinking, impression = found = [section(name) for name in SECTIONS]
    well_formed = tags == _IN_ORDER and all(found) and not "".join(between[0::2]).strip()
    return Sections(findings, thinking, impression, well_formed)


def write(findings: str, thinking: str, impression: str) -> str:
    return f"<findings>{findings}</findings><thinking>{thinking}</thinking><impression>{impression}</impression>"


def joined(findings: str, impression: str) -> str:
    """Join the two sections. A full stop keeps a negation at the end of the first from applying to the second."""
    findings, impression = findings.strip(), impression.strip()
    stop = "." if findings and impression and not findings.endswith((".", "!", "?")) else ""
    return f"{findings}{stop} {impression}".strip()


def remarks(things: Iterable[tuple[str, Status]]) -> str:
    """Write a thinking section by rule, with a sentence for each pair of a name and its status."""
    return " ".join(dict.fromkeys(_REMARKS[status].format(name.lower()) for name, status in things))
