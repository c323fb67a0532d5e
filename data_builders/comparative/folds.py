"""Assign patients to cross-validation folds, and find the patients who are in several."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from data_builders.images.store import StoredImage
from envs.core.episode import derive_seed


@dataclass(frozen=True, slots=True)
class Scan:
    name: str
    picture: StoredImage
    label: str
    patient: str
    fold: str


def stratified(scans: Sequence[Scan], count: int, seed: int) -> dict[str, str]:
    """Return each patient's fold. The patients of each class are shuffled and assigned to the folds in turn."""
    labels: dict[str, Counter[str]] = defaultdict(Counter)
    for scan in scans:
        labels[scan.patient][scan.label] += 1
    main_label = {name: max(sorted(counts), key=counts.__getitem__) for name, counts in labels.items()}
    order = sorted(labels, key=lambda name: (main_label[name], derive_seed(seed, name)))
    return {name: str(place % count) for place, name in enumerate(order)}


def in_several_folds(scans: Sequence[Scan]) -> list[tuple[Scan, Scan]]:
    """Return a pair of scans from different folds for each patient who is in several folds."""
    first: dict[str, Scan] = {}
    found: dict[str, tuple[Scan, Scan]] = {}
    for scan in scans:
        if first.setdefault(scan.patient, scan).fold != scan.fold:
            found.setdefault(scan.patient, (first[scan.patient], scan))
    return list(found.values())
