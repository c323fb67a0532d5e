"""The `rules` scorer on IU X-ray: its agreement with published labels and scores, and its speed in this one thread."""

import csv
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from scipy.stats import spearmanr

from data_builders.reader import Reader
from rewards.reports import rules
from rewards.reports.agreement import LEVELS, entity_f1, finding_agreement, pathology_f1
from rewards.reports.reading import NO_FINDING

_SHARED = {
    name: name for name in ("Atelectasis", "Cardiomegaly", "Pneumonia", "Pneumothorax", "Consolidation", "Edema")
}
_SHARED["Pleural Effusion"] = "Effusion"
_NO_DISEASE = {
    *("No Indexing", "Technical Quality of Image Unsatisfactory", "Catheters, Indwelling", "Tube, Inserted"),
    *("Implanted Medical Device", "Medical Device", "Stents"),
}
_SHORT, _LONG = 20_000, 200_000


def negbio_f1(folder: Path, held_out: bool) -> float:
    """Micro F1 on the findings. The rules were written with the even uids in view, and the odd ones are held out."""
    gold = {row.text("filename"): row for row in Reader().rows(folder / "negbio_openi_gold14.csv", ["filename"])}
    pairs = []
    for row in Reader().rows(folder / "indiana_reports.csv", ["uid", "findings"]):
        if row.text("findings") and int(row.text("uid")) % 2 == held_out:
            labels = gold[f"CXR{row.text('uid')}"]
            truth = [name for name, column in _SHARED.items() if labels.text(column) == "1"]
            pairs.append((_SHARED.keys() & rules.read(row.text("findings")).positives, truth))
    return pathology_f1(pairs)["micro14"]


def no_finding_counts(folder: Path, held_out: bool) -> Counter[str]:
    """Count the reports that IU's indexers call normal or abnormal, and those of each that the rules misread."""
    counts = Counter[str]()
    for row in Reader().rows(folder / "indiana_reports.csv", ["uid", "Problems", "findings", "impression"]):
        problems = {each.strip() for each in row.text("Problems").split(";")} - _NO_DISEASE
        text = f"{row.text('findings')}. {row.text('impression')}"
        if problems and text.strip(". ") and int(row.text("uid")) % 2 == held_out:
            kind = "normal" if problems == {"normal"} else "abnormal"
            counts[kind] += 1
            counts[f"{kind}_misread"] += (NO_FINDING in rules.read(text).labels) != (kind == "normal")
    return counts


def pair_scores(meaning: str) -> list[float]:
    """Score the model-written pairs of short reports whose meaning is `same` or `different`."""
    with (Path(__file__).parent / "report_pairs.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["meaning"] == meaning]
    return [finding_agreement(*(rules.read(row[side]).findings for side in ("reply", "reference"))) for row in rows]


def _rank_correlations(folder: Path) -> dict[str, float]:
    rows = list(Reader().rows(folder / "radgraph_pairs.csv", ["reference", "hypothesis", *LEVELS]))
    read = [[rules.read(row.text(side)).entities for side in ("hypothesis", "reference")] for row in rows]
    return {
        f"spearman_{level}": spearmanr(
            [entity_f1(said, truth, level) for said, truth in read], [float(row.text(level)) for row in rows]
        ).statistic
        for level in LEVELS
    }


def _seconds(texts: Sequence[str]) -> float:
    def once() -> float:
        began = time.perf_counter()
        for text in texts:
            rules.read(text)
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(5))


def measure(folder: Path) -> dict[str, float]:
    rows = Reader().rows(folder / "indiana_reports.csv", ["findings", "impression"])
    reports = [f"{row.text('findings')} {row.text('impression')}" for row in rows]
    result = {"negbio_f1_tuned_on": negbio_f1(folder, False), "negbio_f1_held_out": negbio_f1(folder, True)}
    result |= _rank_correlations(folder) | {"reports_a_second": len(reports) / _seconds(reports)}
    for name, held_out in (("tuned_on", False), ("held_out", True)):
        result |= {f"{key}_{name}": count for key, count in no_finding_counts(folder, held_out).items()}
    result["same_pairs_paid"] = statistics.fmean(score >= 0.8 for score in pair_scores("same"))
    result["different_pairs_paid"] = statistics.fmean(score > 0.2 for score in pair_scores("different"))
    prose = " ".join(reports)
    shapes: dict[str, Callable[[int], str]] = {
        "prose": lambda size: prose[:size],
        "one_sentence": lambda size: "left heart mass not seen " * (size // 25),
        "no_spaces": lambda size: "a" * size,
    }
    return result | {
        f"ten_times_{name}": _seconds([make(_LONG)]) / _seconds([make(_SHORT)]) for name, make in shapes.items()
    }
