"""Rows that a study, an image or a DICOM header links stay in one split."""

import csv
import io
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.images import dicom, put, rows

OWN_TASK = """
from envs.core import Env, ImageCase, Message

class Scan(ImageCase):
    label: str

class Task(Env):
    ability, roles, case_type = "scans", ("reader",), Scan
    def opening(self, case): return [Message("user", "What is it?")]
    async def play(self, case, episode): ...
"""
COLUMNS = {
    "reports": lambda mark: {"findings": f"Clear {mark}.", "impression": "Normal."},
    "comparative": lambda mark: {"label": "cyst" if mark % 4 < 2 else "mass"},
    "cases": lambda mark: {"label": "cyst", "id": mark},
    "boxes": lambda mark: {"label": "cyst", "x1": 2, "y1": 2, "x2": 20, "y2": 20},
    "qa": lambda mark: {"question": f"Is it {mark}?", "answer": "yes"},
    "consultation": lambda mark: {"complaint": f"Pain {mark}.", "facts": "Fever.", "diagnosis": "flu"},
}
OPTIONS = {"comparative": ["--num_comparative_samples", 0], "cases": ["env.name=task.py:Task"]}
WITH_IMAGES = [source for source in COLUMNS if source != "consultation"]


@pytest.fixture
def build(medrl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("task.py").write_text(OWN_TASK)

    def call(source, table, *options):
        table = [COLUMNS[source](mark) | row for mark, row in enumerate(table)]
        with Path("table.csv").open("w") as file:
            writer = csv.DictWriter(file, dict.fromkeys(name for row in table for name in row))
            writer.writeheader()
            writer.writerows(table)
        own = [*OPTIONS.get(source, ()), *options]
        return medrl("data", source, "--data_path", "table.csv", "--output_dir", "out", *own)

    return call


def scan(mark, **tags):
    """Its first pixel is its mark, by which `splits_by_mark` knows it again."""
    pixels = np.random.default_rng(mark).integers(0, 256, (32, 32), dtype=np.uint8)
    pixels[0, :3] = mark, 0, 255
    return put(Path(f"{mark}.dcm"), dicom(pixels, **tags)).name


def splits_by_mark():
    found = defaultdict(set)
    for row in rows(Path("out")):
        if row.get("images"):
            mark = Image.open(io.BytesIO(row["images"][0]["bytes"])).getpixel((0, 0))
        else:
            mark = int(row["reward_model"]["complaint"].strip("Pain ."))
        found[mark].add(row["extra_info"]["split"])
    return found


def assert_whole(size, count):
    """Each `size` marks in a row are one patient's."""
    found = splits_by_mark()
    assert sorted(found) == list(range(size * count))
    splits = [set().union(*(found[size * patient + each] for each in range(size))) for patient in range(count)]
    assert {len(own) for own in splits} == {1} and {"train", "val"} <= set().union(*splits)


@pytest.mark.parametrize("source", COLUMNS)
def test_a_study_that_names_its_patient_in_one_row_is_in_that_patients_split(build, source):
    table = [{"image": scan(n), "study": f"S{n // 2}", "mrn": f"P{n // 4}" * (n % 2)} for n in range(40)]
    if source == "reports":  # Its rows become one case.
        table = [row | {"findings": "Clear."} for row in table]
    status, printed = build(source, table)
    assert status == 0, printed
    if source == "reports":
        assert sorted(row["extra_info"]["patient"] for row in rows(Path("out"))) == [f"P{n // 2}" for n in range(20)]
    else:
        assert_whole(4, 10)


@pytest.mark.parametrize("source", WITH_IMAGES)
def test_links_of_every_kind_are_followed_one_after_another(build, source):
    table = []
    for patient in range(10):
        first, header, study = 5 * patient, {"PatientID": str(patient)}, {"StudyInstanceUID": f"1.2.{patient}"}
        copy = put(Path(f"copy{patient}.dcm"), Path(scan(first + 3)).read_bytes()).name
        table += [
            {"image": scan(first, **header)},
            {"image": scan(first + 1, **header, **study)},
            {"image": scan(first + 2, **study), "patient": f"old-{patient}"},
            {"image": scan(first + 3), "patient": f"old-{patient}"},
            {"image": copy, "patient": f"new-{patient}"},
            {"image": scan(first + 4), "patient": f"new-{patient}"},
        ]
    status, printed = build(source, table)
    assert status == 0, printed
    assert_whole(5, 10)


@pytest.mark.parametrize("source", WITH_IMAGES)
def test_a_header_that_contradicts_the_stated_splits_is_refused(build, source):
    table = [{"image": scan(n, PatientID=f"P{n % 7}"), "split": "train" if n < 6 else "val"} for n in range(8)]
    status, printed = build(source, table)
    assert (status, "patient" in printed, Path("out/train.parquet").exists()) == (2, True, False), printed


@pytest.mark.parametrize("header", [lambda n: "12345", lambda n: "Anonymous" if n % 2 else f"P{n}"])
def test_a_placeholder_in_the_header_links_nobody(build, header):
    assert build("reports", [{"image": scan(n)} for n in range(20)])[0] == 0
    unlinked = splits_by_mark()
    assert build("reports", [{"image": scan(n, PatientID=header(n))} for n in range(20)])[0] == 0
    assert splits_by_mark() == unlinked


def test_linked_boxes_are_split_alike_whichever_splits_are_built(build):
    table = [{"image": scan(n, PatientID=f"P{n // 4}")} for n in range(40)]
    assert build("boxes", table)[0] == 0
    tested = {mark: splits for mark, splits in splits_by_mark().items() if splits == {"test"}}
    assert build("boxes", table, "--splits", "test")[0] == 0
    assert (splits_by_mark(), len(tested)) == (tested, 4)


def test_a_study_links_two_record_numbers_and_a_visits_number_links_none(build):
    assert build("consultation", [{"mrn": f"P{n}", "study": f"S{n // 2}"} for n in range(40)])[0] == 0
    assert_whole(2, 20)
    assert build("consultation", [{"mrn": f"P{n // 2}"} for n in range(40)])[0] == 0
    unlinked, visits = splits_by_mark(), [{"mrn": f"P{n // 2}", "study": 1 + n % 2} for n in range(40)]
    assert build("consultation", visits)[0] == 0
    assert splits_by_mark() == unlinked
    status, printed = build("consultation", [*visits, {"study": 1}])
    assert (status, "names no patient" in printed, "--column study=" in printed) == (2, True, True), printed


@pytest.mark.parametrize("source", WITH_IMAGES)
def test_a_dicom_file_with_text_in_its_pixels_is_refused_or_skipped(build, source):
    table = [{"image": scan(n, BurnedInAnnotation="YES" if n == 3 else "NO")} for n in range(12)]
    status, printed = build(source, table)
    assert status == 2 and all(text in printed for text in ("3.dcm", "BurnedInAnnotation", "--skip_bad_rows")), printed
    assert build(source, table, "--skip_bad_rows")[0] == 0
    assert sorted(splits_by_mark()) == [n for n in range(12) if n != 3]
