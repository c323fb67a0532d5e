"""Split text of any script into words."""

import unicodedata

import regex

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
"""The scripts that put no spaces between words, as the inside of a character class of the `regex` package."""
SPACED_LETTER = rf"[^\P{{L}}{UNSPACED}]|[^\P{{N}}{UNSPACED}]|[^\P{{M}}{UNSPACED}]"
UNSPACED_LETTER = rf"(?=[\p{{L}}\p{{N}}])[{UNSPACED}]\p{{M}}*"

_TOKEN = regex.compile(rf"[a-z0-9]++(?![^\0-\x7f])|(?:{SPACED_LETTER})+|{UNSPACED_LETTER}")
_APART = regex.compile(rf"{UNSPACED_LETTER}|[\u3000-\u303f\uff01-\uff0f\uff1a-\uff20،؛؟।]")


def tokens(text: str) -> list[str]:
    """Return the words and numbers, in lower case. In a script without spaces, each character counts as one."""
    return _TOKEN.findall(unicodedata.normalize("NFC", text.lower()))


def spaced(text: str) -> str:
    """Return the text with spaces round each character of an unspaced script, and round non-Latin punctuation."""
    return _APART.sub(r" \g<0> ", text)
