"""Build the built-in sample: synthetic images whose lesion is smooth or spiculated."""

import random

from data_builders.comparative.examples import Mix, add_cases
from data_builders.comparative.folds import Scan
from data_builders.dataset import Dataset
from data_builders.images.phantoms import CREDIT, phantom
from data_builders.images.store import ImageStore
from data_builders.splits import SPLITS, Shares, assign
from envs.comparative.wording import Wording
from envs.core.episode import derive_seed

_CLASSES = ("benign", "malignant")


def build(cases: int, image_store: ImageStore, wording: Wording, shares: Shares) -> Dataset:
    """Build a sample of `cases` images. The training split has as many comparisons as images."""
    data = Dataset("comparative-sample", "comparative", CREDIT, synthetic=True, image_store=image_store)
    rng = random.Random(derive_seed("comparative", shares.seed))
    splits = assign((f"phantom-{number}" for number in range(cases)), {}, shares)
    scans = [
        Scan(name, image_store.add(phantom(rng, bool(number % 2))[0]), _CLASSES[number % 2], name, split)
        for number, (name, split) in enumerate(splits.items())
    ]
    mix = Mix(per_training_fold=sum(scan.fold == "train" for scan in scans), seed=shares.seed)
    add_cases(data, scans, {split: split for split in SPLITS}, _CLASSES, mix, wording)
    return data
