"""Users' tables as people really save them: column names, missing values, encodings and lists. All model-written."""

import json
import re
from collections import defaultdict
from pathlib import Path

import openpyxl
import pytest

from data_builders.consultation.sources import split_facts
from data_builders.reader import Reader
from data_builders.report.sources import sections
from envs.core.errors import UserError
from tests import images

OWN_TASK = """
from typing import Literal
from envs.core import Case, Env

class Graded(Case):
    facts: str
    grade: Literal["None", "Mild"]

class Grading(Env):
    ability, roles, case_type = "grading", ("reader",), Graded
    async def play(self, case, episode): ...
    def opening(self, case): return []
"""
SOURCES = {
    "consultation": lambda n: {"complaint": f"Complaint {n}", "facts": f"Fact {n}", "diagnosis": "gout"},
    "notes": lambda n: {"note": " ".join(f"w{n}x{word}" for word in range(9))},
    "boxes": lambda n: {"image": str(images.put(Path(f"{n}.png"))), "label": "mass", "x": 1, "y": 1, "w": 9, "h": 9},
    "reports": lambda n: {"image": str(images.put(Path(f"{n}.png"))), "findings": f"Clear {n}.", "impression": "Fine."},
    "comparative": lambda n: {"image": str(images.put(Path(f"{n}.png"))), "label": "ab"[n % 2]},
    "cases": lambda n: {"facts": f"Fact {n}", "grade": "None"},
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(OWN_TASK)


def build(medrl, source, records, *options):
    Path("t.json").write_text(json.dumps(records))
    own = {"cases": ["env.name=own.py:Grading"], "comparative": ["--num_comparative_samples", 0]}.get(source, [])
    return medrl("data", source, "--data_path", "t.json", "--output_dir", "d", *own, *options)


def read(content, names=("complaint",), name="t.csv", columns=(), where=(), encoding=None):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [tuple(map(row.text, names)) for row in Reader.from_flags(columns, where, encoding).rows(Path(name), names)]


@pytest.mark.parametrize(
    ("source", "column"),
    [*((source, "Patient ID") for source in SOURCES), ("notes", "subject_id"), ("consultation", "study_id")],
)
def test_a_patient_stays_in_one_split_under_any_usual_name(medrl, source, column):
    status, printed = build(medrl, source, [SOURCES[source](n) | {column: f"P{n // 4}", "Ward": 1} for n in range(24)])
    assert status == 0 and f"{column} (as " in printed and "Ignored: Ward." in printed, printed
    splits = defaultdict(list)
    for row in images.rows(Path("d")):
        splits[row["extra_info"]["patient"]].append(row["extra_info"]["split"])
    assert len(splits) == 6 and all(len(own) == 4 and len(set(own)) == 1 for own in splits.values())


@pytest.mark.parametrize("source", SOURCES)
def test_a_tables_own_splits_are_kept(medrl, source):
    stated = ["Test"] * 6 + ["valid"] * 2 + ["train"] * 4
    status, printed = build(medrl, source, [SOURCES[source](n) | {"Split": each} for n, each in enumerate(stated)])
    assert status == 0, printed
    assert [len(images.rows(Path("d"), split)) for split in ("train", "val", "test")] == [4, 2, 6]


def test_a_split_that_is_none_or_divides_a_patient_is_refused(medrl):
    records = [SOURCES["consultation"](n) | {"subset": "north", "patient": n // 2} for n in range(8)]
    assert "To ignore the column, add --column split=" in build(medrl, "consultation", records)[1]
    assert build(medrl, "consultation", records, "--column", "split=")[0] == 0
    records = [each | {"subset": ("train", "test")[n == 1]} for n, each in enumerate(records)]
    assert "item 2: this patient is in test, and in train" in build(medrl, "consultation", records)[1]


def test_a_builders_own_column_wins_over_another_name(medrl):
    records = [
        {"image_id": n, "images": [str(images.put(Path(f"{n}.png")))], "class": "ct", "answer": "ab"[n % 2]}
        for n in range(10)
    ]
    assert "Ignored: image_id, class." in build(medrl, "comparative", records)[1]
    assert {row["reward_model"]["ground_truth"] for row in images.rows(Path("d"))} == {"a", "b"}


def test_test_rows_beside_folds_never_reach_train(medrl):
    records = [SOURCES["comparative"](n) | {"fold": n % 5, "split": ("train", "test")[n > 9]} for n in range(12)]
    assert "item 11: its split is test, and its fold 0 is in train" in build(medrl, "comparative", records)[1]
    assert build(medrl, "comparative", [*records[:10], *(each | {"fold": ""} for each in records[10:])])[0] == 0
    assert len(images.rows(Path("d"), "test")) == 2


def test_a_study_column_that_starves_train_is_named(medrl):
    studies = [
        ["Evaluator A"] * 28 + ["Evaluator B", "Evaluator C"],
        ["Evaluator B"] * 28 + ["Evaluator A", "Evaluator C"],
    ]
    printed = [
        build(medrl, "consultation", [SOURCES["consultation"](n) | {"study": s} for n, s in enumerate(own)])[1]
        for own in studies
    ]
    assert any("Warning: train has only 1 of the 30 cases" in each for each in printed)


def test_a_merged_cell_fills_its_rows_and_carriage_returns_go():
    book = openpyxl.Workbook()
    for row in (["Export"], ["patient", "facts"], ["P1", "a_x000D_\nb"], [None, "c"], [None, "d"]):
        book.active.append(row)
    for cells in ("A1:B1", "A3:A4"):
        book.active.merge_cells(cells)
    book.save("t.xlsx")
    found = read(Path("t.xlsx").read_bytes(), ("patient", "facts"), "t.xlsx")
    assert found == [("P1", "a\nb"), ("P1", "c"), ("", "d")]


def test_a_filter_takes_whole_numbers_and_missing_values_however_written():
    table = "excluded,complaint\n1.0,toe\n,ear\n0.0,eye\nNA,nose"
    assert read(table, where=["excluded!=1"]) == [("ear",), ("eye",), ("nose",)]
    assert read(table, where=["excluded="]) == [("ear",), ("nose",)]
    assert read(table, where=["excluded=NA"]) == [("nose",)]


@pytest.mark.parametrize("cell", ["NA", "#N/A", "nan", "NULL", "None", "n/a", "<NA>", "#VALUE!"])
def test_a_missing_value_is_an_empty_cell(cell):
    assert read(f"id,complaint\n1,{cell}\n2,Na\n3,None of it") == [("",), ("Na",), ("None of it",)]


def test_a_missing_class_is_no_class_unless_it_is_asked_for(medrl):
    records = [SOURCES["comparative"](n) | {"label": ("mild", "None")[n % 2]} for n in range(10)]
    assert "item 2: it has no label" in build(medrl, "comparative", records)[1]
    assert build(medrl, "comparative", records, "--classes", "None,mild")[0] == 0
    assert {row["reward_model"]["ground_truth"] for row in images.rows(Path("d"))} == {"None", "mild"}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Boli mnie głowa i mam gorączkę od trzech dni oraz zapalenie płuc", "cp1250"),
        ("Болит голова со вчерашнего утра", "cp1251"),  # noqa: RUF001
        ("咳嗽发烧三天了", "gb18030"),
        ("Takes 50 µg for Ménière disease", "cp1252"),
    ],
)
def test_a_legacy_encoding_is_read_and_shown(capsys, text, encoding):
    assert read(f"complaint\n{text}".encode(encoding)) == [(text,)]
    assert f"is read as {encoding}:\n      {text!r}" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["½ tablet", "BSA 1.8 m²", "10³ cells", "fièvre à 39°C"])
def test_a_lone_western_letter_is_read_however_late_it_appears(text):
    assert read(("complaint\n" + "A cough since Monday\n" * 11_000 + text).encode("cp1252"))[-1] == (text,)


def test_a_doubtful_encoding_is_never_silent_and_can_be_named(capsys):
    mixed = "complaint\n50 µg\n".encode() + "39°C".encode("cp1252")
    read(mixed)
    assert re.search("is not UTF-8, and is read as .*:\\s+.50 .+g", capsys.readouterr().err)
    with pytest.raises(UserError, match="line 3 is not text in utf-8"):
        read(mixed, encoding="utf-8")
    assert read("complaint\n頭痛".encode("shift_jis"), encoding="shift_jis") == [("頭痛",)]
    assert read("complaint\nMénière".encode("utf-8-sig"), encoding="utf-8") == [("Ménière",)]
    assert capsys.readouterr().err == ""
    with pytest.raises(UserError, match="--encoding rot13 is unknown"):
        read("", encoding="rot13")


@pytest.mark.parametrize(
    ("cell", "facts"),
    [
        ("['No fever' 'Has a rash'\n \"Can't sleep\"]", ["No fever", "Has a rash", "Can't sleep"]),
        ("['No fever', 'nan']", ["No fever"]),
        ("[]", []),
        ("[np.str_('No fever'), np.str_('Smokes')]", ["No fever", "Smokes"]),
        ('{"fever": "none at night", "rash": "NA", "age": null}', ["none at night"]),
        ("1. Fever (grade 2) at night\n1. Cough\nSmokes", ["Fever (grade 2) at night", "Cough", "Smokes"]),
        ("History: 1.Diabetes type 2. On 2.5 mg 2.Cough", ["Diabetes type 2. On 2.5 mg", "Cough"]),
        ("1. Fever 2. Takes Vit. D 3. Saw Prof. Li, St. Louis", ["Fever", "Takes Vit. D", "Saw Prof. Li, St. Louis"]),
        ("1) Has type 1. Diet only\n2) Smokes", ["Has type 1.", "Diet only", "Smokes"]),
        ("Takes Vit. D daily. Grew E. coli; smokes", ["Takes Vit. D daily.", "Grew E. coli", "smokes"]),
        ("发烧。咳嗽；胸痛", ["发烧。", "咳嗽", "胸痛"]),
        ("Болит голова. Тошнит.", ["Болит голова.", "Тошнит."]),
    ],
)
def test_a_cell_is_divided_into_its_facts(cell, facts):
    assert [fact.text for fact in split_facts(cell)] == facts


def test_a_run_on_cases_in_another_language_says_what_knows_only_english(medrl):
    records = [{"complaint": f"我咳嗽{n}天了", "facts": "发烧。胸痛。", "diagnosis": "肺炎"} for n in range(6)]
    build(medrl, "consultation", records)
    printed = medrl("audit", "experiment=consultation", "data.train_files=d/train.parquet", "run_dir=run")[1]
    assert "Warning: The cases do not seem to be in English" in printed


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        ("CLINICAL INDICATION: Cough.\n REFERENCE EXAM: None.\n FINDINGS: Clear.", ("Clear.", "", "Cough.")),
        ("PATIENT HISTORY: Cough.\n CHEST, TWO VIEWS: Clear.\n IMPRESSION: Fine.", ("Clear.", "Fine.", "Cough.")),
        ("HISTORY: Cough.\n STUDY: Film.\n PA AND LATERAL VIEWS OF THE CHEST: Clear.", ("Clear.", "", "Cough.")),
        (
            "FINDINGS:\n AP VIEW: Clear.\n CHEST WALL: Whole.\n IMPRESION: Fine.",
            ("Clear. CHEST WALL: Whole.", "Fine.", ""),
        ),
        ("CHEST RADIOGRAPH: Two views.\n REASON FOR EXAM: Cough.\n FINDINGS: Clear.", ("Clear.", "", "Cough.")),
        ("INDICATION:\n CHEST PAIN: A day.\n CHEST, 2 VIEWS: Clear.", ("Clear.", "", "CHEST PAIN: A day.")),
        ("IMPRESSION: Fine.\n RECOMMENDATION(S): CT.\n COMPARISONS: None.", ("", "Fine.", "")),
    ],
)
def test_a_reports_sections_are_found_under_their_usual_headings(report, expected):
    assert tuple(" ".join(text.split()) for text in sections(report)) == expected
