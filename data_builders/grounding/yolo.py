"""Read a YOLO folder, which has a text file of normalised boxes for each image, and its classes in data.yaml."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from data_builders.decoding import read_text
from data_builders.grounding.annotated import AnnotatedFolder, files_under, mirrored
from data_builders.images.files import is_image
from data_builders.locating import look_for
from data_builders.reader import Row, as_number
from data_builders.splits import SPLITS, as_split
from envs.core.errors import UserError

CONFIG_SUFFIXES = (".yaml", ".yml")
_CONFIGS = ("data.yaml", "dataset.yaml", "[!.]*.yaml", "[!.]*.yml")
_CLASS_LISTS = ("classes.txt", "[!.]*.names")


def read(path: Path, encoding: str | None) -> AnnotatedFolder | None:
    """Return a record for each box and for each image without any, or None if `path` is no YOLO folder or config."""
    file = path if path.is_file() else look_for(path, _CONFIGS)
    config = _config(file, encoding) if file else {}
    if file and config.keys() & {"names", "train"}:
        found, names = AnnotatedFolder(file.parent, files=[file]), _names(config.get("names", []), file)
    elif file and (file == path or file.name in _CONFIGS):
        raise UserError(f"{file} is no YOLO config: it has neither `names` nor `train`.")
    else:
        found, names, config = AnnotatedFolder(path), {}, {}
        if file := look_for(path, _CLASS_LISTS):
            found.files.append(file)
            names = _names(read_text(file, encoding).rstrip().splitlines(), file)
    entries = {split: entry for key, entry in config.items() if (split := as_split(key)) and entry not in ("", "null")}
    lists = (file.parent if file else path).glob("*.txt")  # Darknet keeps train.txt and valid.txt beside its classes.
    entries = entries or {split: str(each) for each in sorted(lists) if (split := as_split(each.stem))}
    images = list(_listed_images(found, entries, str(config.get("path", "")), encoding) if entries else _all(found))
    labels = {image: _label_file(image) for image, _ in images}
    if not any(labels.values()):
        if config:
            raise UserError(f"No image of {file} has a label file, such as labels/NAME.txt for images/NAME.jpg.")
        return None
    labelled = {split for image, split in images if labels[image]}
    unlabelled = [found.name_of(image) for image, split in images if split and split not in labelled]
    found.note("image(s) are in a split that has no label file at all, and are left out", unlabelled)
    images = [(image, split) for image, split in images if not split or split in labelled]
    for image, split in images:
        own, label = {"image": found.name_of(image), "split": split}, labels[image]
        boxes = list(_boxes(label, found.name_of(label), names, "kpt_shape" in config, encoding)) if label else []
        found.records += [(place, own | box) for place, box in boxes or [(found.name_of(image), {"label": None})]]
    used = dict.fromkeys(filter(None, labels.values()))
    bare = [found.name_of(image) for image, _ in images if labels[image] is None]
    found.note("image(s) have no label file, which in YOLO means that they show nothing", bare)
    beside = {each for folder in {label.parent for label in used} for each in folder.glob("[!.]*.txt")}
    unused = sorted(map(found.name_of, beside - used.keys() - set(found.files)))
    found.note("label file(s) belong to no image of the splits, and are left out", unused)
    found.files += used
    return found


def _config(file: Path, encoding: str | None) -> dict[str, Any]:
    try:
        # This loader leaves every value as text, so a class named `no` or `007` keeps its name.
        whole = yaml.load(read_text(file, encoding), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not readable YAML: {error}") from error
    return whole if isinstance(whole, dict) else {}


def _names(listed: Any, file: Path) -> dict[str, str]:
    """Return the classes' names by their numbers."""
    names = {str(number): name for number, name in enumerate(listed)} if isinstance(listed, list) else listed
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise UserError(f"{file}: `names` must be a list of the classes, or map each number to its class.")
    return names


def _images_under(folder: Path) -> list[Path]:
    return [file for file in files_under(folder) if file.suffix and is_image(file)]


def _all(found: AnnotatedFolder) -> Iterator[tuple[Path, str | None]]:
    yield from ((image, found.split_of(image)) for image in _images_under(found.root))


def _listed_images(
    found: AnnotatedFolder, entries: Mapping[str, Any], base: str, encoding: str | None
) -> Iterator[tuple[Path, str]]:
    """Yield the images of each split of a config, which names folders or text files of paths."""
    taken: dict[Path, str] = {}
    for split in (split for split in SPLITS if split in entries):
        for entry in map(str, entries[split] if isinstance(entries[split], list) else [entries[split]]):
            place = _located(entry, found.root, base)
            if not place.exists() and split == "train":
                raise UserError(f"{found.files[0]}: its train split is in {entry}, and there is no {place}.")
            if not place.exists():
                found.notes.append(f"The config's {split} split, {entry}, does not exist, and is not used.")
            elif taken.setdefault(place, split) != split:
                found.notes.append(f"The config's {split} split is its {taken[place]} split again, and is not used.")
            elif place.is_dir():
                yield from ((image, split) for image in _images_under(place))
            else:
                found.files.append(place)
                lines = filter(None, map(str.strip, read_text(place, encoding).splitlines()))
                yield from ((_located(line, place.parent, base), split) for line in lines)


def _located(entry: str, home: Path, base: str) -> Path:
    """Find a path of a config. It often starts on another machine, and then its end is looked for in `home`."""
    given = Path(entry.replace("\\", "/"))
    parts = [part for part in given.parts if part not in ("/", "..")]
    ends = [home.joinpath(*parts[start:]) for start in range(max(1, len(parts) - 1))]
    places = [home / base / given, home / given, *ends]
    return Path(os.path.normpath(next((place for place in places if place.exists()), places[0])))


def _label_file(image: Path) -> Path | None:
    folders = mirrored(image.parent, ("images", "jpegimages"), ("labels", "Labels"))
    return next((file for folder in folders if (file := folder / f"{image.stem}.txt").is_file()), None)


def _boxes(
    file: Path, name: str, names: Mapping[str, str], has_keypoints: bool, encoding: str | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each line's box. A line has a class, and then a centre and a size, or the points of an outline."""
    for number, line in enumerate(read_text(file, encoding).splitlines(), 1):
        if not line.strip():
            continue
        with Row(f"{file}, line {number}", {}).parsing():
            kind, *values = map(as_number, line.split())
            values = values[:4] if has_keypoints or len(values) == 5 else values  # A fifth is a confidence.
            if len(values) < 4 or len(values) % 2 or not kind.is_integer() or not all(-1 < each < 2 for each in values):
                raise ValueError("expected a class's number, and then x, y, width and height as shares of the image")
            if names and str(int(kind)) not in names:
                raise ValueError(f"there is no class {int(kind)} among the {len(names)} names, which count from 0")
        xs, ys = values[::2], values[1::2]
        if len(values) == 4:
            xs, ys = ([centre - size / 2, centre + size / 2] for centre, size in (xs, ys))
        box = {"x1": min(xs), "y1": min(ys), "x2": max(xs), "y2": max(ys), "image_width": 1, "image_height": 1}
        yield f"{name}, line {number}", {"label": names.get(str(int(kind)), int(kind)), **box}
