"""The cases of labelled images: one for each image alone, and comparisons of images from the same fold."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from data_builders.dataset import Dataset, Example, dialogue_of
from data_builders.images.phantoms import CREDIT, phantom
from data_builders.images.store import StoredImage
from data_builders.rl_share import draw_rl_patients
from data_builders.splits import SPLITS, Shares, assign
from data_builders.task import SampleRequest
from envs.comparative import replies
from envs.comparative.case import LETTERS, ComparativeCase
from envs.comparative.env import TaskPrompts
from envs.core import Message
from envs.core.episode import derive_seed
from envs.core.errors import UserError

_SAMPLE_CLASSES = ("benign", "malignant")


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


@dataclass(frozen=True)
class Mix:
    """How many comparisons to draw, and which images each one shows."""

    images: int = 2
    fixed_first: bool = False
    per_training_fold: int = 1000
    seed: int = 0


def add_cases(
    data: Dataset,
    scans: Sequence[Scan],
    splits: Mapping[str, str],
    classes: Sequence[str],
    mix: Mix,
    task_prompts: TaskPrompts,
    shares: Shares,
) -> None:
    """Add each fold's cases to the split that `splits` maps it to. Held-out comparisons get files of their own."""

    def example(case: ComparativeCase, split: str, rl_only: bool | None = None, suffix: str = "") -> Example:
        prompt = [Message("user", task_prompts.question(case))]
        dialogues = [] if suffix else [dialogue_of(prompt, replies.write(case.ground_truth))]
        return Example(case, prompt, dialogues, split, file_suffix=suffix, rl_only=rl_only)

    def alone(scan: Scan) -> ComparativeCase:
        names = {"id": scan.name, "patient": scan.patient, "group": scan.label}
        return ComparativeCase(**names, images=(scan.picture,), ground_truth=scan.label, classes=tuple(classes))

    train = (example(alone(scan), "train") for scan in scans if splits[scan.fold] == "train")
    for pool in _pools(scans, splits, mix, draw_rl_patients(data, train, shares)):
        split = pool.split
        for scan in pool.scans:
            data.examples.append(example(alone(scan), split, pool.rl_only))
            data.counts[f"{split} images of the class {scan.label}"] += 1
        comparisons = list(_comparisons(pool.scans, pool.name, classes, mix, pool.comparisons))
        if len(comparisons) < pool.comparisons and split == "train":
            wanted = classes[0] if mix.fixed_first else "one class"
            which, way_out = f"Fold {pool.name}", "use fewer folds"
            if pool.rl_only is not None:
                which, way_out = f"{pool.name}'s part of train", "change --rl_share"
            raise UserError(
                f"{which} cannot make a comparison, which needs an image of {wanted} and {mix.images - 1} of other "
                f"classes. Lower --num_images, {way_out}, or set --num_comparative_samples 0."
            )
        for case in comparisons:
            data.examples.append(example(case, split, pool.rl_only, "" if split == "train" else "_comparisons"))
        data.counts[f"{split} comparisons"] += len(comparisons)


@dataclass(frozen=True)
class _Pool:
    """Scans that may be shown together, and how many comparisons to draw from them."""

    name: str
    split: str
    scans: list[Scan]
    comparisons: int
    rl_only: bool | None = None


def _pools(scans: Sequence[Scan], splits: Mapping[str, str], mix: Mix, for_rl: set[str]) -> Iterator[_Pool]:
    """Yield the folds. If patients are kept for RL, they and SFT's take the place of the training folds."""
    if for_rl:
        train = [scan for scan in scans if splits[scan.fold] == "train"]
        kept = [scan for scan in train if scan.patient in for_rl]
        total = mix.per_training_fold * [*splits.values()].count("train")
        count = round(total * len(kept) / len(train))
        yield _Pool("SFT", "train", [scan for scan in train if scan.patient not in for_rl], total - count, False)
        yield _Pool("RL", "train", kept, count, True)
    for fold, split in splits.items():
        own = [scan for scan in scans if scan.fold == fold]
        if split != "train":
            yield _Pool(fold, split, own, len(own))
        elif not for_rl:
            yield _Pool(fold, split, own, mix.per_training_fold)


def _comparisons(
    scans: Sequence[Scan], fold: str, classes: Sequence[str], mix: Mix, count: int
) -> Iterator[ComparativeCase]:
    rng = random.Random(derive_seed("comparisons", mix.seed, fold))
    # Copies of an image count once, and not at all if they disagree on its class.
    labels: dict[str, set[str]] = {}
    for scan in scans:
        labels.setdefault(scan.picture.digest, set()).add(scan.label)
    scans = list({each.picture.digest: each for each in scans if len(labels[each.picture.digest]) == 1}.values())
    pools = {
        name: ([scan for scan in scans if scan.label == name], [scan for scan in scans if scan.label != name])
        for name in (classes[:1] if mix.fixed_first else classes)
    }
    targets = [name for name, (own, others) in pools.items() if own and len(others) >= mix.images - 1]
    for number in range(count if targets else 0):
        target = rng.choice(targets)
        chosen, shown = rng.choice(pools[target][0]), rng.sample(pools[target][1], mix.images - 1)
        shown.insert(place := rng.randrange(mix.images), chosen)
        yield ComparativeCase(
            id=f"comparison-{fold}-{number}",
            patient=chosen.patient,
            group=f"find {target}",
            images=tuple(scan.picture for scan in shown),
            ground_truth=LETTERS[place],
            classes=tuple(classes),
            target=target,
        )


def sample(request: SampleRequest) -> Dataset:
    """Build phantoms whose lesion is smooth or spiculated. The training split has as many comparisons as images."""
    image_store, shares = request.image_store, request.shares
    data = Dataset("comparative-sample", "comparative", CREDIT, synthetic=True, image_store=image_store)
    rng = random.Random(derive_seed("comparative", shares.seed))
    splits = assign((f"phantom-{number}" for number in range(request.cases)), {}, shares)
    scans = [
        Scan(name, image_store.add(phantom(rng, bool(number % 2))[0]), _SAMPLE_CLASSES[number % 2], name, split)
        for number, (name, split) in enumerate(splits.items())
    ]
    mix = Mix(per_training_fold=sum(scan.fold == "train" for scan in scans), seed=shares.seed)
    add_cases(data, scans, {split: split for split in SPLITS}, _SAMPLE_CLASSES, mix, request.env.prompts, shares)
    return data
