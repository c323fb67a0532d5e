"""Read a Pascal VOC folder, which has an XML file for each image and may list its splits in ImageSets/Main."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from data_builders.decoding import read_text
from data_builders.grounding.annotated import AnnotatedFolder, files_under, mirrored
from data_builders.images.files import find_image, is_image
from data_builders.splits import as_split
from envs.core.errors import UserError

_XML_FOLDERS, _IMAGE_FOLDERS = ("annotations", "labels", "xmls"), ("JPEGImages", "images", "Images")
_CORNERS = {"xmin": "x1", "ymin": "y1", "xmax": "x2", "ymax": "y2"}
_FLAGS = ("difficult", "truncated")
_NOTHING = {"label": None} | dict.fromkeys(_FLAGS, "0")


def read(root: Path, encoding: str | None, image_dirs: Sequence[Path]) -> AnnotatedFolder | None:
    """Return a record for each object and for each image without any, or None if the folder has no XML file."""
    files = [file for file in files_under(root) if file.suffix.lower() == ".xml"]
    found, unlisted, unseen = AnnotatedFolder(root, counts_from_1=True), list[str](), dict[tuple[Path, str], None]()

    @cache
    def lists_in(home: Path) -> dict[str, list[str]]:
        listed = _listed_splits(home / "ImageSets" / "Main", encoding, found.files)
        unseen.update(dict.fromkeys((home, name) for name in listed))
        return listed

    for file in files:
        listed, place = lists_in(home := file.parent.parent), found.name_of(file)
        unseen.pop((home, file.stem), None)
        if listed and file.stem not in listed:
            unlisted.append(place)
            continue
        whole = _parsed(file, encoding)
        image = {"image": _image_name(file, whole, found, image_dirs), **_canvas(whole)}
        objects = {f"{place}, object {n}": _box(each, file, n) for n, each in enumerate(whole.findall("object"), 1)}
        for split in listed.get(file.stem) or [found.split_of(file) or ""]:
            found.records += [
                (at, image | box | {"split": split}) for at, box in (objects or {place: _NOTHING}).items()
            ]
        found.files.append(file)
    found.note("XML file(s) are in no list of ImageSets/Main, and are left out", unlisted)
    found.note("image(s) of ImageSets/Main have no XML file, and are left out", [name for _, name in unseen])
    if files and not found.records:
        raise UserError(f"The lists in ImageSets/Main of {root} name none of its XML files, such as {unlisted[0]}.")
    return found if files else None


def _listed_splits(folder: Path, encoding: str | None, read: list[Path]) -> dict[str, list[str]]:
    """Return the splits that list each image, by its name without a suffix. `trainval` fills in for train."""
    splits, trainval = defaultdict[str, list[str]](list), list[str]()
    for file in sorted(folder.glob("*.txt")):
        if (split := as_split(file.stem)) or file.stem == "trainval":
            read.append(file)
            lines = [Path(line.strip().replace("\\", "/")) for line in read_text(file, encoding).splitlines()]
            for name in dict.fromkeys(line.stem if is_image(line) else line.name for line in lines if line.name):
                if split:
                    splits[name].append(split)
                else:
                    trainval.append(name)
    for name in (name for name in trainval if not {"train", "val"} & set(splits[name])):
        splits[name].append("train")
    return dict(splits)


def _parsed(file: Path, encoding: str | None) -> ElementTree.Element:
    try:
        whole = ElementTree.fromstring(read_text(file, encoding).strip())
    except ElementTree.ParseError as error:
        raise UserError(f"{file} is not readable XML: {error}.") from error
    if whole.tag != "annotation":
        raise UserError(f"{file} is not in Pascal VOC's layout: it starts with <{whole.tag[:40]}>, not <annotation>.")
    return whole


def _image_name(file: Path, whole: ElementTree.Element, found: AnnotatedFolder, image_dirs: Sequence[Path]) -> str:
    """Name the image. The XML file's own name comes first, since `filename` goes stale when files are renamed."""
    names = [file.stem, Path(whole.findtext("filename", "").strip().replace("\\", "/")).name or file.stem]
    for name in names:
        if image_dirs and (image := find_image(name, image_dirs)).is_file():
            return image.name
        if (image := find_image(name, list(mirrored(file.parent, _XML_FOLDERS, _IMAGE_FOLDERS)))).is_file():
            return found.name_of(image)
    return names[-1]


def _canvas(whole: ElementTree.Element) -> dict[str, str]:
    """Return the size that the file states. Some tools write 0 where they do not know it."""
    size = {f"image_{side}": whole.findtext(f"size/{side}", "").strip() for side in ("width", "height")}
    return size if all(side.strip("0.") for side in size.values()) else {}


def _box(element: ElementTree.Element, file: Path, number: int) -> dict[str, Any]:
    corners = {ours: element.findtext(f"bndbox/{theirs}", "").strip() for theirs, ours in _CORNERS.items()}
    if not all(corners.values()):
        raise UserError(f"{file}, object {number}: it needs a bndbox with {', '.join(_CORNERS)}.")
    flags = {name: element.findtext(name) or "0" for name in _FLAGS}
    return {"label": element.findtext("name"), **corners, **flags}
