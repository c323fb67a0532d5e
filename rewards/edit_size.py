"""Measure how much an edit changes a note, in time linear in its length."""

from dataclasses import dataclass
from itertools import chain

import regex
from rapidfuzz.distance import Levenshtein

from rewards.sets import jaccard
from rewards.tokens import SPACED_LETTER, UNSPACED_LETTER

_SIGNS = "+<>≤≥=%±↑↓"
_LETTER = rf"(?:[a-z0-9]|{SPACED_LETTER})"
# A word or a number; one character of a script without spaces; a sign; or a minus, which a hyphen in a word is not.
_TOKEN = regex.compile(
    rf"{_LETTER}+(?:(?<=\d)[.,](?=\d){_LETTER}+)*|(?<![\w.])\.\d+|{UNSPACED_LETTER}|[{_SIGNS}]|(?<!\w)-|-(?!\w)"
)
_NO_WORDS = frozenset(f"{_SIGNS}-")
# Not after "Dr.", "e.g." or the "S." of "S. Aureus", and not before a small letter.
_SENTENCE_END = regex.compile(
    r"\n|(?<=[。！？؟।])| (?<=[.!?] )(?<!\b(?:[DM]r|Ms|Mrs)\. )(?<![ .]\w\. )(?=[\p{Lu}\p{Lo}0-9])"
)


def split_sentences(text: str) -> list[str]:
    """Split a text into sentences. A line break always ends one."""
    lines = "\n".join(" ".join(line.split()) for line in text.splitlines())
    return [sentence for piece in _SENTENCE_END.split(lines) if (sentence := piece.strip())]


def words(text: str) -> set[str]:
    """Return the distinct words and numbers, in lower case."""
    return set(_TOKEN.findall(text.lower())) - _NO_WORDS


@dataclass(frozen=True)
class EditSize:
    jaccard: float
    word_edits: int
    """The number of insertions, deletions and substitutions of words, numbers and signs."""
    sentences_changed: int
    new_words: frozenset[str]
    hidden_from_sets: bool
    """True if Jaccard misses the edit: a sign has changed, or no word has come or gone, as in a swap."""


def edit_size(original: str, edited: str, count_up_to: int) -> EditSize:
    """Measure an edit. A count above `count_up_to` is given as one more than that, which keeps the time linear."""
    lines = original.splitlines(), edited.splitlines()
    # Most lines are in both, and are read once.
    read = {
        line: [tokens for sentence in split_sentences(line) if (tokens := tuple(_TOKEN.findall(sentence.lower())))]
        for line in {*lines[0], *lines[1]}
    }
    sentences = [[tokens for line in side for tokens in read[line]] for side in lines]
    before, after = (list(chain.from_iterable(side)) for side in sentences)
    old_words, new_words = set(before) - _NO_WORDS, set(after) - _NO_WORDS
    old_signs, new_signs = (list(filter(_NO_WORDS.__contains__, side)) for side in (before, after))
    return EditSize(
        jaccard(old_words, new_words),
        Levenshtein.distance(before, after, score_cutoff=count_up_to),
        Levenshtein.distance(sentences[0], sentences[1], score_cutoff=count_up_to),
        frozenset(new_words - old_words),
        old_signs != new_signs or old_words == new_words,
    )
