"""Parse and write replies: `<findings>...</findings><thinking>...</thinking><impression>...</impression>`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from envs.core import Reply, read_fields
from envs.core.reader import plain
from rewards.answers import only
from rewards.reports import rules
from rewards.reports.reading import Status

SECTIONS = ("findings", "thinking", "impression")

_TAG = re.compile(rf"(</?(?:{'|'.join(SECTIONS)})>)")
_IN_ORDER = [tag for name in SECTIONS for tag in (f"<{name}>", f"</{name}>")]
_LABELS = {"findings": r"(?<!\w )findings", "thinking": "thinking|reasoning", "impression": "impressions?|conclusion"}
_REMARKS = {"present": "I see {}.", "uncertain": "I wonder about possible {}.", "absent": "I find no {}."}
by_rules = lru_cache(maxsize=4096)(rules.read)


@dataclass(frozen=True)
class Sections:
    """A reply's sections. A section is empty unless the reply has one text for it, with a letter in it."""

    findings: str
    thinking: str
    impression: str
    well_formed: bool
    undivided: bool = False
    """Whether the reply has no sections, so that `findings` is the whole report."""

    @property
    def complete(self) -> bool:
        return bool(self.findings and self.thinking and self.impression)


def parse(text: str, cut: bool = False) -> Sections:
    """Return the sections of a reply without its reasoning: by their tags, or else by labels such as `Findings:`.

    A report without either is all findings. Of one that the token limit `cut`, only sections that ended are read.
    """
    pieces = _TAG.split(text)
    tags, between = pieces[1::2], pieces[0::2]
    found = [each.strip() for each in between[1::2]]
    if tags == _IN_ORDER and all(map(_has_letters, found)) and not "".join(between[0::2]).strip():
        return Sections(found[0], found[1], found[2], True)
    # Here <thinking> is a section, which the reader would take for reasoning.
    fields = read_fields(Reply(_TAG.sub(lambda tag: tag[0].replace("thinking", "reasoning"), text)), _LABELS)
    if not any(fields[name] for name in SECTIONS):
        whole = fields[""][0] if _has_letters(fields[""][0]) and not (tags or cut) else ""
        return Sections(whole, "", "", False, undivided=bool(whole))
    found = [only(filter(_has_letters, fields[name])) or "" for name in SECTIONS]
    ending = plain(text)
    findings, thinking, impression = ("" if cut and ending.endswith(each) else each for each in found)
    return Sections(findings, thinking, impression, False)


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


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
