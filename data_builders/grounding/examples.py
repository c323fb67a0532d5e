"""Turn grounding samples into a data set: assign splits, load images, normalise boxes and write the prompts."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from data_builders.dataset import Dataset, Example, dialogue_of
from data_builders.grounding.source import Sample, Source
from data_builders.images.store import ImageStore, StoredImage
from data_builders.links import joined_by_images
from data_builders.reader import Row
from data_builders.splits import SPLITS, Shares, SplitLeakCheck, draw_splits
from envs.core import Message
from envs.core.imaging import Size
from envs.grounding.case import GroundingCase
from envs.grounding.conventions import Convention
from envs.grounding.wording import Wording
from rewards.boxes import Box, fuse


@dataclass
class Groundings(Dataset):
    wording: Wording = field(default_factory=Wording)
    _numbers: Counter[tuple[str, str]] = field(default_factory=Counter)

    def add(
        self, source: Source, sample: Sample, picture: StoredImage, boxes: Sequence[Box], split: str, **unscored: Any
    ) -> None:
        """Add a case. `unscored` has its `difficult` boxes and `crowds`, which all rows of a file store, or none."""
        case = GroundingCase(
            id=f"{source.name}_{split}_{self._numbers[source.name, split]}",
            patient=sample.patient,
            group=f"{source.name}: {sample.label}",
            images=(picture,),
            question=self.wording.question(sample.phrase, sample.name),
            source=source.name,
            ground_truth=tuple(sorted(boxes)),
            label=sample.label,
            **unscored,
        )
        self._numbers[source.name, split] += 1
        reply = Convention("radvlm").write(case.taught_boxes, picture.original_size, case.label)
        dialogue = dialogue_of([Message("user", self.wording.request(case.question, "radvlm"))], reply)
        columns = {"data_source": source.name, "ability": source.ability}
        info = {"image_path": sample.name, "dataset_source": source.name}
        prompt, fields = [Message("user", case.question)], case.task_fields() | unscored
        self.examples.append(Example(case, prompt, [dialogue], split, columns, info, fields=fields))
        self.counts["difficult boxes and crowds, which are not scored"] += sum(map(len, unscored.values()))
        self.counts.update(
            {f"samples of {source.name}": 1, "boxes": len(boxes), "samples without a box": not case.taught_boxes}
        )


def new_dataset(sources: Sequence[Source], image_store: ImageStore, wording: Wording) -> Groundings:
    credit = " ".join(dict.fromkeys(source.credit for source in sources))
    data = Groundings(", ".join(source.name for source in sources), sources[0].ability, credit, wording=wording)
    data.files = [file for source in sources for file in source.files]
    data.reward_style, data.image_store, data.sft_stores_case = "iou", image_store, True
    return data


def build(
    sources: Sequence[Source],
    image_store: ImageStore,
    wording: Wording,
    shares: Shares,
    wanted: Collection[str] = SPLITS,
) -> Groundings:
    data = new_dataset(sources, image_store, wording)
    cohorts: dict[str, list[Sample]] = defaultdict(list)
    for source in sources:
        cohorts[source.cohort or source.name] += source.samples
        data.counts.update(source.counts)
        data.notes += source.notes
    splits = {name: _splits(samples, image_store, shares, wanted, data.notes) for name, samples in cohorts.items()}
    placed = [(s, sample, splits[s.cohort or s.name][sample.patient]) for s in sources for sample in s.samples]
    chosen = [each for each in placed if each[2] in wanted]
    data.counts["samples of splits that were not asked for"] = len(placed) - len(chosen)

    if "train" in wanted and "val" not in wanted and shares.val:
        data.notes.append("No validation patients are drawn, so train has them. Take no val from another build.")
    leak_check = SplitLeakCheck()
    uses = sorted({"ground_truth", *(region.use for _, sample, _ in chosen for region in sample.regions)})
    for source, sample, split in chosen:
        with image_store.row("; ".join(dict.fromkeys([sample.place, *(region.place for region in sample.regions)]))):
            picture = image_store.picture(sample.image, sample.place)
            leak_check.require(picture.digest, split, sample.place)
            with Row(sample.place, {}).parsing():
                boxes = {use: _boxes(sample, use, picture.original_size, source.fuse_at) for use in uses}
                data.add(source, sample, picture, boxes.pop("ground_truth"), split, **boxes)
    return data


def _splits(
    samples: Sequence[Sample], image_store: ImageStore, shares: Shares, wanted: Collection[str], notes: list[str]
) -> dict[str, str]:
    """Load the images, give one name to the patients whom they link, and return each patient's split."""
    splits = draw_splits(samples, shares, "val" in wanted)
    needed = {each.image: each.place for each in samples if splits[each.patient] in wanted}
    image_store.load(needed)
    stated = {each.patient: each.split for each in samples if each.split}
    if any(stated.get(patient) != split for patient, split in splits.items()):
        # A drawn split must be the same whichever splits are asked for, and any image can alter it.
        image_store.load({each.image: each.place for each in samples if each.image not in needed}, required=False)
    names = joined_by_images(((each.patient, image_store.readable([each.image])) for each in samples), notes, stated)
    for each in samples:
        each.patient = names.get(each.patient, each.patient)
    return draw_splits(samples, shares, "val" in wanted)


def _boxes(sample: Sample, use: str, size: Size, fuse_at: float | None) -> list[Box]:
    by_kind = defaultdict(list)
    for region in (region for region in sample.regions if region.use == use):
        by_kind[region.kind].append(region.box(size))
    found = (box for boxes in by_kind.values() for box in (boxes if fuse_at is None else fuse(boxes, fuse_at)))
    return list(dict.fromkeys(found))
