"""Build a comparative classification data set from a user's own labelled images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from data_builders.comparative.examples import Mix, add_cases
from data_builders.comparative.folds import Scan, in_several_folds, stratified
from data_builders.comparative.labels import Labelled
from data_builders.dataset import Dataset
from data_builders.images.copies import original_name
from data_builders.images.store import ImageStore
from data_builders.links import joined_by_images
from data_builders.splits import SPLITS, as_split
from envs.comparative.wording import Wording
from envs.core.errors import UserError, suggestion
from rewards.names import name_key


@dataclass(frozen=True)
class FoldSettings:
    folds_of: Mapping[str, Sequence[str]]
    """This maps each split to its folds."""
    folds: int = 5
    """This many folds are made if the input has none."""
    allow_shared_patients: bool = False

    def for_input(self, labelled: Sequence[Labelled]) -> "FoldSettings":
        """Return a copy in which input folds named train, val or test go to that split, unless options name them."""
        folds = sorted({each.fold for each in labelled} - {""})
        named = set(chain(*self.folds_of.values()))
        only_split_names = all(map(as_split, folds))
        if folds and only_split_names and not any(map(as_split, named)):
            by_name = {split: [each for each in folds if as_split(each) == split] for split in SPLITS}
            return replace(self, folds_of=by_name)
        tests = [each for each in folds if as_split(each) == "test" and each not in named and not only_split_names]
        return replace(self, folds_of={**self.folds_of, "test": [*self.folds_of.get("test", ()), *tests]})

    def splits(self) -> dict[str, str]:
        """Return the split of each fold."""
        found: dict[str, str] = {}
        for split, folds in self.folds_of.items():
            for fold in folds:
                if found.setdefault(fold, split) != split:
                    raise UserError(f"Fold {fold} is in both --{found[fold]}_splits and --{split}_splits.")
        if "train" not in found.values():
            raise UserError("--train_splits names no fold.")
        return found


def build(
    labelled: Sequence[Labelled],
    files: list[Path],
    classes: Sequence[str],
    division: FoldSettings,
    mix: Mix,
    image_store: ImageStore,
    wording: Wording,
) -> Dataset:
    data = Dataset("comparative", "comparative", "The user's own images.", files, image_store=image_store)
    division = division.for_input(labelled)
    splits, spelling = division.splits(), _classes(labelled, classes)
    if not files:
        labelled = _without_masks(labelled, data)
    kept = _deduplicated([each for each in labelled if name_key(each.label) in spelling], data)
    data.counts["images of other classes"] = sum(name_key(each.label) not in spelling for each in labelled)
    _require_folds(kept, division)
    for each in kept:
        if each.is_test and not as_split(each.fold) and splits.get(each.fold, "test") != "test":
            raise UserError(
                f"{each.place}: its split is test, and its fold {each.fold} is in {splits[each.fold]}. Leave such "
                "rows' folds empty, or ignore one column with --column split= or --column fold="
            )

    image_store.load({each.image: each.place for each in kept})
    scans, unknown = [], 0
    for each in kept:
        with image_store.row(each.place):
            picture = image_store.picture(each.image, each.place)
            label = spelling[name_key(each.label)]
            original = original_name(each.name)  # Copies of an image share a patient, and so a new fold.
            own = picture.digest if original == each.name else f"{each.fold}/{original}"
            scans.append(Scan(each.name, picture, label, each.patient or own, each.fold))
            unknown += not (each.patient or picture.header_ids)
    if unknown:
        data.notes.append(f"{unknown} images name no patient, so each counts as its own. Folds may share patients.")
    shown = [(scan.patient, [scan.picture]) for scan in scans]
    # A repeated row may name an image's patient where the first does not.
    shown += [(each.patient, image_store.readable([each.image])) for each in labelled if each.patient]
    names = joined_by_images(shown, data.notes)
    scans = [replace(scan, patient=names.get(scan.patient, scan.patient)) for scan in scans]
    if not kept[0].fold:
        folds = stratified(scans, division.folds, mix.seed)
        scans = [replace(scan, fold=folds[scan.patient]) for scan in scans]
    used = [scan for scan in scans if scan.fold in splits]
    data.counts["images of folds that are in no split"] = len(scans) - len(used)
    if empty := sorted(splits.keys() - {scan.fold for scan in used}):
        raise UserError(f"Fold {empty[0]} has no image: there are {len({scan.patient for scan in scans})} patient(s).")

    shared = in_several_folds(used)
    data.counts["patients in several folds"] = len(shared)
    if shared and not division.allow_shared_patients:
        first, second = shared[0]
        raise UserError(
            f"{len(shared)} patient(s) or identical images lie in several folds, as {first.name} in "
            f"fold {first.fold} and {second.name} in "
            f"fold {second.fold}. Make new folds with --new_folds, or accept the leak with --allow_shared_patients."
        )
    add_cases(data, used, splits, list(spelling.values()), mix, wording)
    return data


def _classes(labelled: Sequence[Labelled], asked: Sequence[str]) -> dict[str, str]:
    """Map each class's key to its spelling, in the order of `asked`, or else alphabetically."""
    found = {name_key(each.label): each.label for each in reversed(labelled)}
    for name in asked:
        if name_key(name) not in found:
            listed, hint = ", ".join(sorted(found.values()))[:300], suggestion(name, found.values())
            raise UserError(f"--classes: no image is of the class {name}.{hint} There are: {listed}.")
    alphabetical = sorted(found, key=lambda key: found[key].casefold())
    chosen = {key: found[key] for key in [name_key(name) for name in asked] or alphabetical}
    if len(chosen) < 2:
        raise UserError(f"Classification needs two classes or more, and there is only: {', '.join(chosen) or 'none'}.")
    return chosen


def _without_masks(labelled: Sequence[Labelled], data: Dataset) -> list[Labelled]:
    """Drop segmentation masks from folders of classes, where X_mask.png lies beside X.png."""
    stems = {(each.image.parent, each.image.stem) for each in labelled}

    def is_mask(image: Path) -> bool:
        scan, mask, _ = image.stem.rpartition("_mask")
        return bool(mask) and (image.parent, scan) in stems

    scans = [each for each in labelled if not is_mask(each.image)]
    data.counts["masks beside their images, which are no scans"] = len(labelled) - len(scans)
    return scans


def _deduplicated(labelled: Sequence[Labelled], data: Dataset) -> list[Labelled]:
    found: dict[Path, Labelled] = {}
    for each in labelled:
        first = found.setdefault(each.image, each)
        if (name_key(first.label), first.fold) != (name_key(each.label), each.fold):
            raise UserError(f"{each.place}: {each.name} has another label or fold than in {first.place}.")
    data.counts["repeated rows dropped"] = len(labelled) - len(found)
    return list(found.values())


def _require_folds(labelled: Sequence[Labelled], division: FoldSettings) -> None:
    present = {each.fold for each in labelled} - {""}
    if present and (bare := next((each for each in labelled if not each.fold), None)):
        raise UserError(f"{bare.place}: it has no fold, and other rows have. Fill it in, or use --new_folds.")
    present = present or set(map(str, range(division.folds)))
    for fold, split in division.splits().items():
        if fold not in present:
            listed = ", ".join(sorted(present))[:200]
            raise UserError(f"--{split}_splits: there is no fold {fold}. There are: {listed}.")
