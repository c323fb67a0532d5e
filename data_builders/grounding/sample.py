"""Build the built-in sample: synthetic images with a lesion that may be anywhere, and some with none."""

import random
from pathlib import Path

from data_builders.grounding.examples import Groundings, new_dataset
from data_builders.grounding.source import Sample, Source
from data_builders.images.phantoms import CREDIT, phantom
from data_builders.images.store import ImageStore
from data_builders.splits import Shares, assign
from envs.core.episode import derive_seed
from envs.grounding.wording import Wording

_EMPTY_EVERY = 20


def build(cases: int, image_store: ImageStore, wording: Wording, shares: Shares) -> Groundings:
    source = Source("phantoms", CREDIT, [], [])
    data = new_dataset([source], image_store, wording)
    data.synthetic = True
    rng = random.Random(derive_seed("grounding", shares.seed))
    names = [f"phantom-{number}" for number in range(cases)]
    splits = assign(names, {}, shares)
    for number, name in enumerate(names, 1):
        image, box = phantom(rng, False if number % _EMPTY_EVERY else None)
        sample = Sample(name, Path(name), name, "lesion", "the lesion", name, None)
        data.add(source, sample, image_store.add(image), [box] if box else [], splits[name])
    return data
