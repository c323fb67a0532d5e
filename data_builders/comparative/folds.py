"""Folds of patients."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.cluster.hierarchy import DisjointSet

from data_builders.images.store import Stored
from envs.core.episode import derive_seed


@dataclass(frozen=True, slots=True)
class Scan:
    name: str
    picture: Stored
    label: str
    patient: str
    fold: str


def stratified(scans: Sequence[Scan], count: int, seed: int) -> dict[str, str]:
    """Each patient's fold. The patients of each class in turn are shuffled, and dealt out like cards."""
    # Patients who share an image stay together.
    names = sorted({scan.patient for scan in scans})
    linked = DisjointSet(names)
    owners: dict[str, str] = {}
    for scan in scans:
        linked.merge(owners.setdefault(scan.picture.digest, scan.patient), scan.patient)
    labels: dict[str, Counter[str]] = defaultdict(Counter)
    for scan in scans:
        labels[linked[scan.patient]][scan.label] += 1
    order = sorted(
        labels, key=lambda name: (max(sorted(labels[name]), key=labels[name].__getitem__), derive_seed(seed, name))
    )
    folds = {name: str(place % count) for place, name in enumerate(order)}
    return {name: folds[linked[name]] for name in names}


def in_several_folds(scans: Sequence[Scan]) -> list[tuple[Scan, Scan]]:
    """For each patient, and each identical image, that lies in two folds: two scans that show it."""
    first: dict[str, Scan] = {}
    found: dict[str, tuple[Scan, Scan]] = {}
    for scan in scans:
        for key in (f"patient {scan.patient}", scan.picture.digest):
            if first.setdefault(key, scan).fold != scan.fold:
                found.setdefault(scan.patient, (first[key], scan))
    return list(found.values())
