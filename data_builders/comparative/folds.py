"""Assign patients to cross-validation folds, and find the patients who are in several."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.cluster.hierarchy import DisjointSet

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
    # Patients who share an image stay together.
    names = sorted({scan.patient for scan in scans})
    linked = DisjointSet(names)
    owners: dict[str, str] = {}
    for scan in scans:
        linked.merge(owners.setdefault(scan.picture.digest, scan.patient), scan.patient)
    labels: dict[str, Counter[str]] = defaultdict(Counter)
    for scan in scans:
        labels[linked[scan.patient]][scan.label] += 1
    main_label = {name: max(sorted(counts), key=counts.__getitem__) for name, counts in labels.items()}
    order = sorted(labels, key=lambda name: (main_label[name], derive_seed(seed, name)))
    folds = {name: str(place % count) for place, name in enumerate(order)}
    return {name: folds[linked[name]] for name in names}


def in_several_folds(scans: Sequence[Scan]) -> list[tuple[Scan, Scan]]:
    """Return a pair of scans from different folds for each patient whose id or image is in several folds."""
    first: dict[str, Scan] = {}
    found: dict[str, tuple[Scan, Scan]] = {}
    for scan in scans:
        for key in (f"patient {scan.patient}", scan.picture.digest):
            if first.setdefault(key, scan).fold != scan.fold:
                found.setdefault(scan.patient, (first[key], scan))
    return list(found.values())
