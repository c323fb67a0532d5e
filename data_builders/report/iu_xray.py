"""Read the Indiana University chest X-ray collection, in the layout of Kaggle, Open-i or R2Gen."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from data_builders.decoding import read_text
from data_builders.images.files import find_image
from data_builders.locating import look_for, require
from data_builders.reader import Reader, Row
from data_builders.report.source import Source, Study, View, merged, view_named
from data_builders.splits import split_named
from envs.core.errors import UserError

CREDIT = (
    "The Indiana University chest X-ray collection, from Open-i: Demner-Fushman et al., JAMIA 2016. CC BY-NC-ND 4.0."
)
_IMAGE_FOLDERS = ("", "images/images_normalized", "images_normalized", "NLMCXR_png")


def read(path: Path, reader: Reader, image_dirs: Sequence[Path], text_only: bool) -> Source:
    file = require(path, ("indiana_reports.csv", "annotation.json", "*.xml"))
    layout = file.suffix.lower()
    roots = [*image_dirs, file.parent, *([file.parent.parent] if layout == ".xml" else [])]
    folders = [folder for root in roots for inner in _IMAGE_FOLDERS if (folder := root / inner).is_dir()]
    if layout in (".xml", ".json") and (reader.columns or reader.where):
        raise UserError(f"--column and --where are for tables, and {file} is none.")
    if layout == ".xml":
        records = [file] if path.is_file() else sorted(file.parent.glob("*.xml"))
        return Source("iu-xray", CREDIT, records, merged(_from_xml(each, folders) for each in records))
    if layout == ".json":
        studies = merged(_from_r2gen(file, folders, reader.encoding))
        return Source("iu-xray", CREDIT, [file], studies, findings_only=True)
    source = Source("iu-xray", CREDIT, [file], merged(_from_kaggle(file, reader)))
    if not text_only:
        _add_projections(source, file.parent, folders, reader.for_other_table())
    return source


def _from_kaggle(file: Path, reader: Reader) -> Iterator[Study]:
    for row in reader.rows(file, ["uid", "findings", "impression"], ["indication"]):
        if not row.text("uid"):
            raise UserError(f"{row.place}: it has no uid.")
        name = f"CXR{row.text('uid')}"
        yield Study(row.place, name, name, row.text("findings"), row.text("impression"), row.text("indication"))


def _add_projections(source: Source, folder: Path, image_folders: Sequence[Path], reader: Reader) -> None:
    file = look_for(folder, ["indiana_projections.csv"])
    if file is None:
        raise UserError(f"{folder} has no indiana_projections.csv, which names the images. Add it, or --text_only.")
    source.files.append(file)
    studies = {study.name: study for study in source.studies}
    source.studies = list(studies.values())  # A spool yields copies, so views added to those would be lost.
    for row in reader.rows(file, ["uid", "filename", "projection"]):
        if study := studies.get(f"CXR{row.text('uid')}"):
            image = find_image(row.text("filename"), image_folders)
            study.views.append(View(image, view_named(row.text("projection"))))


def _from_xml(file: Path, folders: Sequence[Path]) -> Study:
    try:
        record = ElementTree.parse(file).getroot()
    except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
        return Study(str(file), file.name, file.name, "", "", problem=f"it is not readable XML: {error}")
    texts = {each.get("Label", "").lower(): "".join(each.itertext()) for each in record.iter("AbstractText")}
    name = next((each.get("id") for each in record.iter("uId")), None) or f"CXR{file.stem}"
    findings, impression, indication = (texts.get(part, "") for part in ("findings", "impression", "indication"))
    views = [View(find_image(f"{each.get('id')}.png", folders), "") for each in record.iter("parentImage")]
    return Study(str(file), name, name, findings, impression, indication, views=views)


def _from_r2gen(file: Path, folders: Sequence[Path], encoding: str | None) -> Iterator[Study]:
    """Yield the studies in R2Gen's annotation.json. Each has a single text, which is taken as the findings."""
    try:
        parts = {name: list(items) for name, items in json.loads(read_text(file, encoding)).items()}
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise UserError(f"{file} is not JSON with a list for each of train, val and test: {error}") from error
    for part, items in parts.items():
        for number, item in enumerate(items, 1):
            place = f"{file}, item {number} of {part}"
            with Row(place, {}).parsing():
                name, images = str(item["id"]), item["image_path"]
                patient, split = name.partition("_")[0], split_named(part, place)
                study = Study(place, name, patient, item["report"] or "", "", split=split)
                paths = [images] if type(images) is str else images
                study.views = [View(find_image(each, folders), "") for each in paths]
            yield study
