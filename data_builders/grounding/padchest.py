"""Read PadChest-GR, which has the sentences of reports with their boxes."""

from collections.abc import Sequence
from pathlib import Path

from data_builders.grounding.source import Region, Sample, Source, merged
from data_builders.images.files import find_image
from data_builders.locating import require
from data_builders.reader import Reader, as_text
from data_builders.splits import split_named
from envs.core.errors import UserError

PATTERNS = ("grounded_reports_*.json",)
CREDIT = "PadChest-GR, by Castro et al., from BIMCV's PadChest. Its research agreement applies."


def read(path: Path, reader: Reader, image_dirs: Sequence[Path] = ()) -> Source:
    file = require(path, PATTERNS)
    table = require(file.parent, ("master_table.csv",))
    studies = {
        row.text("StudyID"): (row.text("PatientID"), split_named(row.text("split"), row.place))
        for row in reader.for_other_table().rows(table, ["StudyID", "PatientID", "split"])
    }
    folders = [*image_dirs, file.parent / "Padchest_GR_files", file.parent / "PadChest_GR_files", file.parent]
    samples, unboxed = [], 0
    for row in reader.rows(file, ["StudyID", "ImageID", "findings"]):
        if row.text("StudyID") not in studies:
            raise UserError(f"{row.place}: the study {row.text('StudyID')} is not in {table}.")
        (patient, split), name = studies[row.text("StudyID")], row.text("ImageID")
        with row.parsing():
            for number, finding in enumerate(row.get("findings"), 1):
                if not finding.get("boxes"):
                    unboxed += 1
                    continue
                place, label = f"{row.place}, finding {number}", (finding.get("labels") or ["finding"])[0]
                regions = [Region(place, tuple(map(as_text, box)), canvas=("1", "1")) for box in finding["boxes"]]
                image, phrase = find_image(name, folders), finding["sentence_en"].strip()
                samples.append(Sample(place, image, name, label, phrase, patient or name, split, regions))
    return Source("PadChest-GR", CREDIT, [file, table], merged(samples), counts={"findings without a box": unboxed})
