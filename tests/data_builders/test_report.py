import csv
import gzip
import json

import pytest

from data_builders.loader import load_dialogues
from rewards.reports.rules import read
from tests.envs.one_turn import env_of
from tests.images import manifest, put, rows
from verl_ext.runs.run_folder import read_lines

ALL_TRAIN = ("--val_share", 0, "--test_share", 0)


@pytest.fixture
def build(medrl, tmp_path):
    def run(source, path, *more):
        status, printed = medrl("data", source, "--data_path", path, "--output_dir", tmp_path / "out", *more)
        assert status == 0, printed
        return {row["extra_info"]["sample_id"]: row for row in rows(tmp_path / "out")}

    return run


def table(path, header, *lines):
    path.parent.mkdir(exist_ok=True)
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", newline="") as file:
        csv.writer(file).writerows([header.split(), *lines])
    return path


def parts(row, *names):
    return [row["reward_model"][name] for name in names]


def test_iu_in_kaggles_and_open_is_layout_agree_and_the_reward_passes_the_audit(build, medrl, real_data, tmp_path):
    from_xml = build("iu-xray", real_data / "iu_xray/ecgen-radiology", "--text_only")
    from_csv = build("iu-xray", real_data / "iu_xray", "--text_only")
    assert len(from_csv) + sum(manifest(tmp_path / "out")["counts"].values()) == 2575
    in_both = from_xml.keys() & from_csv.keys()
    assert len(in_both) > 25
    for name in in_both:
        assert parts(from_xml[name], "findings", "impression") == parts(from_csv[name], "findings", "impression")
    task = ("experiment=report", f"data.train_files={tmp_path}/out/train.parquet")
    status, printed = medrl("audit", *task, "data.val_max_samples=300", f"run_dir={tmp_path}/audit")
    assert status == 0, printed
    # The blind report is coherent already, so these three would pass the audit even if they were paid.
    lines = read_lines(tmp_path / "audit/interactions.jsonl")
    tricks = [line for line in lines if line["strategy"] in ("copied_thinking", "one_word", "empty_sections")]
    assert (len(tricks), {line["metrics"]["coherence_cxr"] for line in tricks}) == (900, {0})
    for command in (("check",), ("check", "--eval")):
        status, printed = medrl(*command, *task)
        assert (status, "--text_only" in printed) == (2, True)


def test_the_real_iu_images_through_a_column_mapping(build, real_data):
    built = build("reports", real_data / "iu_xray/images.csv", "--column", "image=file", "--column", "patient=uid")
    assert (len(built), sum(len(row["images"]) for row in built.values())) == (8, 13)


def test_kaggles_views_come_frontal_first_and_what_is_left_out_is_counted(build, tmp_path):
    reports = [(1, "Clear lungs.", "Normal."), (2, "XXXX.", "Edema."), (3, "Mass.", "Mass."), (4, "Edema.", "Edema.")]
    table(tmp_path / "indiana_reports.csv", "uid findings impression", *reports)
    views = [(1, "l.png", "Lateral"), (1, "f.png", "Frontal"), (2, "b.png", "Frontal"), (4, "d.png", "Lateral")]
    table(tmp_path / "indiana_projections.csv", "uid filename projection", *views)
    for _, name, _ in views:
        put(tmp_path / "images/images_normalized" / name)
    built = build("iu-xray", tmp_path, *ALL_TRAIN)
    assert {name: parts(row, "views") for name, row in built.items()} == {
        "CXR1": [["frontal", "lateral"]],
        "CXR4": [["lateral"]],
    }
    counts = manifest(tmp_path / "out")["counts"]
    assert counts["left out: studies without findings"] == counts["left out: studies without an image"] == 1
    built = build("iu-xray", tmp_path, *ALL_TRAIN, "--frontal_only", "--allow_missing_section")
    assert {name: len(row["images"]) for name, row in built.items()} == {"CXR1": 1, "CXR2": 1}
    assert len(rows(tmp_path / "out", "sft_train")) == 1


def test_views_are_known_by_a_word_and_others_are_counted(build, tmp_path):
    views = {"a.png": "Left lateral", "b.png": "AP portable", "c.png": "oblique"}
    lines = [(put(tmp_path / name).name, "Edema.", "Edema.", "p", view) for name, view in views.items()]
    [row] = build(
        "reports", table(tmp_path / "t.csv", "image findings impression patient view", *lines), *ALL_TRAIN
    ).values()
    assert parts(row, "views") == [["frontal", "lateral"]]
    assert manifest(tmp_path / "out")["counts"]["left out: images of the view 'oblique'"] == 1


def test_a_studys_rows_are_joined_however_far_apart_they_stand(build, tmp_path):
    studies = [f"s{number}" for number in range(700)]  # More than a spool holds in memory.
    lines = [(name, "Edema.", "") for name in studies] + [(name, "", f"As {name}.") for name in reversed(studies)]
    built = build("reports", table(tmp_path / "t.csv", "study findings impression", *lines), "--text_only", *ALL_TRAIN)
    found = [(name, *parts(row, "findings", "impression")) for name, row in built.items()]
    assert found == [(name, "Edema.", f"As {name}.") for name in studies]


def test_r2gen_keeps_its_splits_and_has_findings_alone(build, tmp_path):
    def study(name):
        images = [put(tmp_path / f"images/{name}/{name}{view}.png") for view in (0, 1)]
        return [{"id": f"{name}_IM-1", "report": "Edema.", "image_path": [f"{name}/{each.name}" for each in images]}]

    put(tmp_path / "annotation.json", json.dumps({"train": study("CXR1"), "val": study("CXR2"), "test": study("CXR3")}))
    found = [
        (row["extra_info"]["split"], len(row["images"]), *parts(row, "ground_truth"))
        for row in build("iu-xray", tmp_path).values()
    ]
    assert found == [(split, 2, "Edema.") for split in ("train", "val", "test")]


def test_mimics_sections_views_and_splits(build, medrl, tmp_path):
    report = (
        "   FINAL REPORT\n INDICATION:  ___ with cough\n \n COMPARISON: None.\n FINDINGS: \n \n LUNGS: There is no\n"
        " effusion.\n \n IMPRESSION: Normal.\n NOTIFICATION: Called ___."
    )
    listed = [("a", 1, 101, "train"), ("b", 1, 101, "train"), ("c", 2, 102, "validate"), ("d", 3, 103, "test")]
    for image, study, patient, _ in listed:
        put(tmp_path / f"files/p10/p{patient}/s{study}.txt", "No headings here." if study == 3 else report)
        put(tmp_path / f"files/p10/p{patient}/s{study}/{image}.jpg")
    table(tmp_path / "mimic-cxr-2.0.0-split.csv.gz", "dicom_id study_id subject_id split", *listed)
    table(tmp_path / "mimic-cxr-2.0.0-metadata.csv.gz", "dicom_id ViewPosition", ("a", "LL"), ("b", "AP"), ("c", ""))
    built = build("mimic-cxr", tmp_path, "--test_share", 0)
    assert {name: row["extra_info"]["split"] for name, row in built.items()} == {"s1": "train", "s2": "val"}
    wanted = ["___ with cough", "LUNGS: There is no effusion.", "Normal.", ["frontal", "lateral"]]
    assert parts(built["s1"], "indication", "findings", "impression", "views") == wanted
    assert manifest(tmp_path / "out")["counts"]["left out: studies without either section"] == 1

    (tmp_path / "files/p10/p102/s2.txt").unlink()
    status, printed = medrl("data", "mimic-cxr", "--data_path", tmp_path, "--output_dir", tmp_path / "out")
    assert (status, "line 4: its report" in printed) == (2, True), printed
    assert list(build("mimic-cxr", tmp_path, "--skip_bad_rows", *ALL_TRAIN)) == ["s1"]


def test_chexpert_plus_joins_a_studys_rows_and_finds_the_png(build, tmp_path):
    names = ["train/patient1/study1/view2_lateral", "train/patient1/study1/view1_frontal"]
    header = "path_to_image section_findings section_impression frontal_lateral deid_patient_id"
    lines = [(f"{name}.jpg", "\nEdema.\n", "1. EDEMA.", name.rpartition("_")[2].title(), "patient1") for name in names]
    table(tmp_path / "df_chexpert_plus_240401.csv", header, *lines)
    for name in names:
        put(tmp_path / f"PNG/{name}.png")
    [row] = build("chexpert-plus", tmp_path, *ALL_TRAIN).values()
    assert parts(row, "ground_truth", "views") == ["Edema. 1. EDEMA.", ["frontal", "lateral"]]


@pytest.mark.parametrize(
    ("second", "complaint"),
    [
        (("b.png", "Mass.", "Mass.", "p", "1", ""), "has another findings"),
        (("gone.png", "Mass.", "Mass.", "q", "2", ""), "gone.png does not exist"),
        (("a.png", "Mass.", "Mass.", "q", "2", "test"), "the same is in train"),
        (("b.png", "Mass.", "Mass.", "p", "2", "test"), "this patient is in test"),
    ],
)
def test_a_bad_row_is_named(medrl, tmp_path, second, complaint):
    put(tmp_path / "a.png"), put(tmp_path / "b.png")
    first = ("a.png", "Edema.", "Edema.", "p", "1", "train" if second[5] else "")
    file = table(tmp_path / "mine.csv", "image findings impression patient study split", first, second)
    status, printed = medrl("data", "reports", "--data_path", file, "--output_dir", tmp_path / "out", *ALL_TRAIN)
    assert (status, "line 3" in printed, complaint in printed) == (2, True, True), printed


def test_german_reports_build_and_are_refused_where_they_would_be_scored(medrl, tmp_path):
    text = "Kein Erguss. Das Herz ist nicht vergrößert."
    put(tmp_path / "a.png")
    file = table(tmp_path / "mine.csv", "image findings impression", ("a.png", text, text))
    assert medrl("data", "reports", "--data_path", file, "--output_dir", tmp_path / "out", *ALL_TRAIN)[0] == 0
    status, printed = medrl("audit", "experiment=report", f"data.train_files={tmp_path}/out/train.parquet")
    assert (status, "env.rewards.accuracy_cxr=0" in printed) == (2, True), printed


def test_sft_thinks_of_a_finding_that_has_no_label(build, tmp_path):
    put(tmp_path / "a.png")
    file = table(tmp_path / "mine.csv", "image findings impression", ("a.png", "No effusion.", "Tuberculosis."))
    [row] = build("reports", file, *ALL_TRAIN).values()
    assert row["reward_model"]["thinking"] == "I see tuberculosis."


def test_the_sample_hides_its_answer_and_sft_teaches_it_under_the_runs_prompt(medrl, tmp_path):
    medrl("data", "sample", "--task", "report", "--cases", 60, "--output_dir", tmp_path)
    built = rows(tmp_path)
    assert {len(row["images"]) for row in built} == {1, 2}
    assert len({tuple(read(row["reward_model"]["findings"]).positives) for row in built}) == 8
    assert len({str(row["prompt"]) for row in built}) == 2
    env = env_of("experiment=report", "env.variant=educational")
    for row, (system, user, reply) in load_dialogues([str(tmp_path / "sft_train.parquet")], env):
        assert ("trainee" in system.content, len(user.images)) == (True, len(row.get("images")))
        assert row.get("reward_model")["findings"] in reply.content
