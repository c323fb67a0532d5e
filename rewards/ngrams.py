"""Compute BLEU and ROUGE with sacrebleu and rouge-score. Each takes a second to import, so that waits for first use."""

from collections.abc import Iterable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

from rewards.tokens import spaced, tokens

ORDER = 4


@cache
def _bleu() -> Any:
    from sacrebleu.metrics import BLEU

    return BLEU(lowercase=True, effective_order=True)


@cache
def _rouge() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    # On ASCII text these tokens are rouge-score's own, which drops every other letter.
    return RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=SimpleNamespace(tokenize=tokens))


def rouge(answer: str, reference: str) -> dict[str, float]:
    """Return the F-measures of ROUGE-1, ROUGE-2 and ROUGE-L, from 0 to 1, without stemming."""
    return {name: float(score.fmeasure) for name, score in _rouge().score(reference, answer).items()}


def bleu_counts(answer: str, reference: str) -> list[int]:
    """Return what one answer adds to corpus BLEU: both lengths, and its matching and total n-grams."""
    score = _bleu().sentence_score(spaced(answer), [spaced(reference)])
    return [score.sys_len, score.ref_len, *score.counts, *score.totals]


def corpus_bleu(counts: Iterable[Sequence[int]], order: int = ORDER) -> float:
    """Return BLEU from 0 to 1. If no answer has `order` words, it is taken over the n-gram orders that occur."""
    length, reference_length, *ngrams = map(sum, zip(*counts, strict=True))
    matching, total = ngrams[:order], ngrams[ORDER : ORDER + order]
    return float(_bleu().compute_bleu(matching, total, length, reference_length, "exp", None, True, order).score / 100)
