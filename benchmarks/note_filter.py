"""The speed of self-play's filter, in this one thread."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from data_builders.reader import Reader
from data_builders.selfplay.sources import build_medec
from data_builders.splits import Shares
from envs.selfplay.case import NoteCase, as_text
from envs.selfplay.vcf import Filter, FilterSettings

_SHORT, _LONG = 20_000, 200_000


def _seconds(vcf: Filter, pairs: Sequence[tuple[str, str]]) -> float:
    def once() -> float:
        began = time.perf_counter()
        for original, edited in pairs:
            vcf.check(original, edited)
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(15))


def _shuffled(text: str) -> str:
    words = text.split(" ")
    return " ".join(random.Random(0).sample(words, len(words)))


def speed(medec: Path) -> dict[str, float]:
    """On MEDEC's real errors; and how much longer ten times the text takes, with the limit on its length lifted."""
    cases = [example.case for example in build_medec(medec, Reader(), Shares(), None, resplit=True).examples]
    pairs = [(as_text(c.clean or ()), as_text(c.sentences)) for c in cases if isinstance(c, NoteCase) and c.error]
    result = {"pairs": len(pairs), "pairs_a_second": len(pairs) / _seconds(Filter(), pairs)}

    unlimited, prose = Filter(FilterSettings.model_validate({"max_chars": 2 * _LONG})), "\n".join(a for a, _ in pairs)
    shapes: dict[str, Callable[[int], tuple[str, str]]] = {
        "one_edit": lambda size: (prose[:size], f"{prose[: size // 2]} not {prose[size // 2 : size]}"),
        "shuffled": lambda size: (prose[:size], _shuffled(prose[:size])),
        "one_word_repeated": lambda size: ("no " * (size // 3), "no. No " * (size // 7)),
        "no_spaces": lambda size: ("1." * (size // 2), "1," * (size // 2)),
    }
    for name, make in shapes.items():
        result[f"ten_times_{name}"] = _seconds(unlimited, [make(_LONG)]) / _seconds(unlimited, [make(_SHORT)])
    return result
