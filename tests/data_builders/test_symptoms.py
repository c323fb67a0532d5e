import json
import os
import pickle

import pytest

from tests.images import manifest, rows

PATIENTS = [
    ({"Cough": True}, {"Fever": True, "Rash": False}, "Flu"),
    ({"Cough": True, "Rash": False}, {"Wheezing": True}, "Asthma"),
    ({"Fever": True}, {}, "Flu"),
]


def as_gmd(explicit, implicit, disease):
    return {"explicit_inform_slots": explicit, "implicit_inform_slots": implicit, "disease_tag": disease}


def as_dxy(explicit, implicit, disease):
    coded = ({name: str(int(answer)) for name, answer in part.items()} for part in (explicit, implicit))
    return dict(zip(("exp_sxs", "imp_sxs"), coded, strict=True)) | {"pid": 0, "label": disease}


def write_layout(layout, folder, patients=PATIENTS):
    """Write one patient to each split."""
    folder.mkdir()
    by_split = dict(zip(("train", "dev", "test"), patients, strict=True))
    if layout == "symcat":
        whole = {name: [{"goal": as_gmd(*each), "group_id": "6"}] for name, each in by_split.items()}
        (folder / "goal_set.p").write_bytes(pickle.dumps(whole))
    for name, each in by_split.items():
        if layout == "gmd":
            (folder / f"{name}.pk").write_bytes(pickle.dumps([as_gmd(*each)]))
        if layout == "dxy":
            (folder / f"{name}_set.json").write_text(json.dumps([as_dxy(*each)]))
    return folder


@pytest.fixture
def build(medrl, tmp_path):
    return lambda path, *more: medrl("data", "symptoms", "--data_path", path, "--output_dir", tmp_path / "out", *more)


@pytest.mark.parametrize("layout", ["gmd", "symcat", "dxy"])
def test_each_layout_gives_the_same_cases_in_its_own_splits(layout, build, tmp_path):
    status, printed = build(write_layout(layout, tmp_path / "in"))
    assert status == 0, printed
    built = rows(tmp_path / "out")
    assert [(row["extra_info"]["split"], row["reward_model"]["ground_truth"]) for row in built] == [
        *(("train", "Flu"), ("val", "Asthma"), ("test", "Flu"))
    ]
    assert built[0]["reward_model"]["implicit"] == [
        {"name": "Fever", "answer": "yes"},
        {"name": "Rash", "answer": "no"},
    ]
    assert built[1]["prompt"][1]["content"] == "I have: Cough.\nI do not have: Rash."


def test_a_demonstration_teaches_the_cases_own_symptoms_and_draws_no_other_from_held_out_cases(build, tmp_path):
    build(write_layout("gmd", tmp_path / "in"), "--teacher", "own_symptoms")
    train, val, _ = (row["messages"] for row in rows(tmp_path / "out", "sft_train", "sft_val", "sft_test"))
    taught = {turn["content"]: turn["train"] for turn in train if turn["role"] == "assistant"}
    assert taught == {"Fever?": True, "Rash?": True, "Diagnosis: Flu": True}
    heard = {one["content"]: (one["train"], other["content"]) for one, other in zip(val[2::2], val[3::2], strict=False)}
    assert heard == {"Wheezing?": (True, "Yes."), "Fever?": (False, "I don't know.")}


def test_the_default_teacher_asks_what_tells_the_diseases_apart_whatever_the_case_holds(build, tmp_path):
    # Every patient aches, and only those with flu have a fever.
    flu, cold = (
        ({"Cough": True}, {"Aches": True} | more, name) for more, name in (({"Fever": True}, "Flu"), ({}, "Cold"))
    )
    (tmp_path / "train.pk").write_bytes(pickle.dumps([as_gmd(*each) for each in (flu, cold) * 10]))
    status, printed = build(tmp_path / "train.pk", "--max_questions", 1)
    assert status == 0, printed
    dialogues = [row["messages"][2:] for row in rows(tmp_path / "out", "sft_train", "sft_val", "sft_test")]
    assert {tuple(turn["content"].splitlines()[0] for turn in turns) for turns in dialogues} == {
        ("Fever?", "Yes.", "Diagnosis: Flu"),
        ("Fever?", "I don't know.", "Diagnosis: Cold"),
    }
    assert all(turns[0]["train"] for turns in dialogues)


def test_a_test_file_alone_builds_without_dialogues(build, tmp_path):
    (tmp_path / "test.pk").write_bytes(pickle.dumps([as_gmd(*each) for each in PATIENTS]))
    status, printed = build(tmp_path / "test.pk")
    assert (status, manifest(tmp_path / "out")["rows"]) == (0, {"test.parquet": 3}), printed


def test_a_diagnosis_among_the_symptoms_is_left_out_of_every_case(build, tmp_path):
    patients = [({"Cough": True, "flu": True}, {"Asthma": False}, "Flu"), *PATIENTS[1:]]
    _, printed = build(write_layout("dxy", tmp_path / "in", patients))
    case = rows(tmp_path / "out")[0]["reward_model"]
    assert ([each["name"] for each in case["explicit"]], case["implicit"]) == (["Cough"], [])
    assert "also diagnoses, and are left out: Asthma; flu" in printed


def test_a_pickle_runs_no_code(build, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "train.pk").write_bytes(pickle.dumps([MakesAFolder()]))
    status, printed = build(tmp_path / "train.pk")
    assert (status, "only plain data is read" in printed, (tmp_path / "made").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickle.dumps([as_gmd(*PATIENTS[0])])[:-9], "cannot be read as a pickle"),
        (pickle.dumps([7]), "item 1: expected an object"),
        (pickle.dumps([as_gmd({"Cough": "maybe"}, {}, "Flu")]), "'Cough' has the answer 'maybe'"),
        (pickle.dumps([as_gmd(["Cough"], {}, "Flu")]), "it needs explicit_inform_slots or exp_sxs"),
        (pickle.dumps([as_gmd({}, {}, "")]), "it has no diagnosis"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_named_with_its_cause(build, tmp_path, content, cause):
    (tmp_path / "train.pk").write_bytes(content)
    status, printed = build(tmp_path / "train.pk")
    assert (status, cause in printed, "train.pk" in printed) == (2, True, True), printed


@pytest.mark.parametrize(
    ("name", "options", "sizes"),
    [
        ("gmd", (), (1912, 239, 239)),
        ("symcat", ("--where", "group_id=6"), (2428, 270, 682)),
        ("dxy", (), (381, 42, 104)),
    ],
)
def test_the_public_sets_keep_their_splits_and_pass_the_audit(real_data, build, medrl, tmp_path, name, options, sizes):
    status, printed = build(real_data / name, *options)
    assert status == 0, printed
    assert tuple(manifest(tmp_path / "out")["rows"][f"{s}.parquet"] for s in ("train", "val", "test")) == sizes
    data = (f"data.train_files={tmp_path}/out/train.parquet", "split=val", "data.val_max_samples=80")
    status, printed = medrl("audit", "experiment=symptoms", *data, f"run_dir={tmp_path}/audit")
    assert status == 0, printed
