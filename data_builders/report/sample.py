"""The sample: synthetic chest images, each with the report of what was drawn in it."""

import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from data_builders.dataset import Dataset
from data_builders.images.phantoms import CREDIT
from data_builders.report.examples import ReportSet, Study, View, add, new_dataset
from data_builders.splits import assign
from data_builders.task import SampleRequest
from envs.core.episode import derive_seed

_SIDE = 128
_PREVALENCE = 0.4
_LATERAL_EVERY = 5
_BODY, _LUNG, _DENSE, _METAL = 120, 25, 190, 255


@dataclass(frozen=True)
class Chest:
    large_heart: bool
    effusion: str | None
    """An effusion is named by the patient's side, which is the opposite side of the image."""
    nodule: bool

    @property
    def findings(self) -> str:
        return (
            f"The heart is {'enlarged' if self.large_heart else 'normal'}. "
            f"There is {self.effusion or 'no'} effusion. There is {'a' if self.nodule else 'no'} nodule."
        )

    @property
    def impression(self) -> str:
        found = {"Cardiomegaly.": self.large_heart, "Effusion.": self.effusion, "Nodule.": self.nodule}
        return " ".join(name for name, drawn in found.items() if drawn) or "Normal chest."


def build(request: SampleRequest) -> Dataset:
    image_store, shares, task_prompts = request.image_store, request.shares, request.env.prompts
    data = new_dataset(ReportSet("report-sample", CREDIT, [], []), image_store)
    data.synthetic = True
    rng = random.Random(derive_seed("report", shares.seed))
    names = [f"phantom-{number}" for number in range(request.cases)]
    splits = assign(names, {}, shares)
    for number, name in enumerate(names, 1):
        large_heart, effusion, nodule = (rng.random() < _PREVALENCE for _ in range(3))
        chest = Chest(large_heart, rng.choice(("left", "right")) if effusion else None, nodule)
        kinds = ["frontal"] if number % _LATERAL_EVERY else ["frontal", "lateral"]
        study = Study(name, name, name, chest.findings, chest.impression, views=[View(Path(), kind) for kind in kinds])
        add(data, study, [image_store.add(draw(chest, kind, rng)) for kind in kinds], splits[name], task_prompts)
    return data


def draw(chest: Chest, view: str, rng: random.Random) -> Image.Image:
    image = Image.new("L", (_SIDE, _SIDE))
    pen, shift = ImageDraw.Draw(image), (rng.uniform(-0.03, 0.03), rng.uniform(-0.03, 0.03))

    def around(x: float, y: float, across: float, down: float) -> list[float]:
        x, y = x + shift[0], y + shift[1]
        return [_SIDE * share for share in (x - across, y - down, x + across, y + down)]

    frontal = view == "frontal"
    lungs, width = ({"right": 0.28, "left": 0.72}, 0.17) if frontal else ({"right": 0.5, "left": 0.5}, 0.3)
    pen.rounded_rectangle(around(0.5, 0.52, 0.46 if frontal else 0.36, 0.46), _SIDE / 6, fill=_BODY)
    for middle in lungs.values():
        pen.rounded_rectangle(around(middle, 0.5, width, 0.37), _SIDE / 8, fill=_LUNG)
    if chest.effusion:
        depth = rng.uniform(0.11, 0.15)
        pen.rectangle(around(lungs[chest.effusion], 0.88 - depth, width, depth), fill=_METAL)
    heart = rng.uniform(0.23, 0.27) if chest.large_heart else rng.uniform(0.08, 0.1)
    pen.ellipse(around(0.52 if frontal else 0.42, 0.6, heart, heart * 0.5 + 0.06), fill=_DENSE)
    if chest.nodule:
        radius, middle = rng.uniform(0.06, 0.08), rng.choice(list(lungs.values()))
        pen.ellipse(around(middle + rng.uniform(-0.04, 0.04), rng.uniform(0.25, 0.33), radius, radius), fill=_METAL)
    speckle = np.random.default_rng(rng.getrandbits(32)).normal(0, 4, (_SIDE, _SIDE))
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(1))) * rng.uniform(0.85, 1) + speckle
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
