"""A training case that repeats a held-out one is left out, and equal texts of different patients are not."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data_builders.test_image_sets import scan
from tests.data_builders.test_tables import OWN_TASK
from tests.images import encoded, manifest, put, rows

OUT = Path("d")
NOTE = "A {} man has had a cough and a fever for three days. His chest is clear. He is given rest and fluids."
TEXTS = {
    "consultation": lambda text: {"complaint": "I cough.", "facts": text, "diagnosis": "flu"},
    "qa": lambda text: {"question": text, "answer": "yes"},
    "rubric": lambda text: {"prompt": text, "rubrics": [{"criterion": "Is kind.", "points": 1}]},
    "notes": lambda text: {"note": text},
    "cases": lambda text: {"facts": text, "grade": "None"},
}


@pytest.fixture
def build(medrl, tmp_path, monkeypatch):
    """Build two training rows and a test row, and return the number of cases in train."""
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(OWN_TASK)

    def call(source, table, *options):
        table = [row | {"split": split} for row, split in zip(table, ("train", "train", "test"), strict=True)]
        pq.write_table(pa.Table.from_pylist(table), "t.parquet")
        own = ["env.name=own.py:Grading"] * (source == "cases")
        status, printed = medrl(
            "data", source, "--data_path", "t.parquet", "--output_dir", OUT, "--val_share", 0, *own, *options
        )
        assert (status, len(rows(OUT, "test"))) == (0, 1), printed
        assert ("repeat" in printed) == ("overlap" in manifest(OUT)), printed
        return len(rows(OUT, "train"))

    return call


@pytest.mark.parametrize("source", TEXTS)
def test_a_test_case_under_another_patients_name_is_not_trained_on(build, source):
    texts = (
        "Is this rash of the wrist harmless?",
        "Is a sore knee a sign of gout?",
        "Is this RASH of the  wrist harmless?",
    )
    table = [TEXTS[source](text) | {"patient": f"p{n}"} for n, text in enumerate(texts)]
    assert build(source, table) == 1
    assert "rash" not in json.dumps(rows(OUT, "train", "sft_train"))
    assert (manifest(OUT)["cases"], [each["shares"] for each in manifest(OUT)["overlap"]]) == (2, ["text"])
    whole = (OUT / "test.parquet").read_bytes()
    assert build(source, table, "--allow_overlap") == 2
    assert (OUT / "test.parquet").read_bytes() == whole


def test_a_test_notes_twin_is_left_out_unless_it_is_another_patients(build):
    table = [{"note": text} for text in (NOTE.format("young"), "She has gout.", NOTE.format("tall"))]
    assert build("notes", table) == 1
    assert build("notes", [row | {"patient": f"p{n}"} for n, row in enumerate(table)]) == 2


def test_a_resaved_image_within_a_table_is_left_out(build):
    images = (encoded(scan(0).resize((70, 70)), "JPEG"), encoded(scan(1)), encoded(scan(0)))
    table = [{"question": "Is it normal?", "answer": "no", "image": {"bytes": each}} for each in images]
    assert build("qa", table) == 1


def test_patients_with_equal_reports_or_categories_are_all_kept(build):
    report = {"findings": "Clear lungs.", "impression": "No acute disease."}
    assert build("reports", [report | {"image": put(Path(f"{n}.png")).name} for n in range(3)]) == 2
    assert build("cases", [TEXTS["cases"]("smoker") | {"patient": f"p{n}"} for n in range(3)]) == 2
