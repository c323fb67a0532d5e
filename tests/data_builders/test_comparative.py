import json
from collections import Counter

import pytest

from tests.images import manifest, put, rows

CLASSES = ("cyst", "mass", "normal")


@pytest.fixture
def build(medrl, tmp_path):
    return lambda path, *options: medrl(
        "data", "comparative", "--data_path", path, "--output_dir", tmp_path / "out", *options
    )


@pytest.fixture
def by_class(tmp_path):
    """Ten patients a class, with two images each."""
    for number in range(60):
        put(tmp_path / f"scans/{CLASSES[number // 20]}/patient_{number // 2}_{number % 2}.png", size=(8, 8))
    return tmp_path / "scans"


def test_every_image_appears_once_alone_and_a_comparison_has_one_target(build, by_class, tmp_path):
    assert build(by_class, "--num_images", 4, "--num_comparative_samples", 400)[0] == 0
    train = rows(tmp_path / "out", "train")
    singles = [row for row in train if len(row["images"]) == 1]
    label_of = {row["images"][0]["bytes"]: row["reward_model"]["ground_truth"] for row in singles}
    assert (len(singles), Counter(label_of.values())) == (36, dict.fromkeys(CLASSES, 12))
    comparisons = [row for row in train if len(row["images"]) > 1]
    for row in comparisons:
        shown, task = [image["bytes"] for image in row["images"]], row["reward_model"]
        assert len(set(shown)) == 4
        assert ["ABCD"[i] for i, each in enumerate(shown) if label_of[each] == task["target"]] == [task["ground_truth"]]
    places = Counter(row["reward_model"]["ground_truth"] for row in comparisons)
    assert places.total() == 1200
    assert all(250 < places[letter] < 350 for letter in "ABCD")

    val = rows(tmp_path / "out", "val")
    assert [len(row["images"]) for row in val] == [1] * 24
    assert not {row["extra_info"]["patient"] for row in val} & {row["extra_info"]["patient"] for row in train}
    assert not {image["bytes"] for row in rows(tmp_path / "out", "val_comparisons") for image in row["images"]} & {
        *label_of
    }


def test_masks_are_no_scans_and_new_folds_keep_copies_together(build, by_class, tmp_path):
    put(by_class / "cyst/patient_0_0_mask.png")
    for number in range(1, 6):
        put(by_class / f"cyst/patient_{number}_0.png", (by_class / "cyst/patient_0_0.png").read_bytes())
    assert build(by_class, "--num_comparative_samples", 0)[0] == 0
    assert len(rows(tmp_path / "out")) == 60


def test_classes_can_be_kept_and_the_first_can_be_the_only_target(build, by_class, tmp_path):
    options = ("--classes", "Mass,cyst", "--target_class_strategy", "fixed_first", "--num_comparative_samples", 20)
    assert build(by_class, *options, "--val_splits", 3, "--test_splits", 4)[0] == 0
    built = rows(tmp_path / "out")
    assert {row["reward_model"]["target"] for row in built} == {None, "mass"}
    assert {tuple(row["reward_model"]["classes"]) for row in built} == {("mass", "cyst")}
    assert len(rows(tmp_path / "out", "test")) == 8


def test_folds_that_share_a_patient_are_refused_unless_the_user_says_otherwise(build, tmp_path):
    lines = [
        {
            "images": [put(tmp_path / f"Case{n % 19}_{n}.png").name],
            "answer": {"label": CLASSES[n % 2]},
            "split": str(n % 5),
        }
        for n in range(20)
    ]
    file = put(tmp_path / "all.jsonl", "\n".join(map(json.dumps, lines)))
    few = ("--num_comparative_samples", 2)
    status, printed = build(file, *few)
    assert status == 2
    assert "Case0_0.png in fold 0 and Case0_19.png in fold 4" in printed
    for option, shared in (("--allow_shared_patients", 1), ("--new_folds", None)):
        assert build(file, *few, option)[0] == 0
        assert manifest(tmp_path / "out")["counts"].get("patients in several folds") == shared


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (("--classes", "cyst,mas"), "Did you mean mass?"),
        (("--classes", "cyst"), "two classes or more"),
        (("--test_splits", "4"), "Fold 4 is in both"),
        (("--folds", 4), "there is no fold 4"),
    ],
)
def test_mistakes_are_named(build, by_class, options, complaint):
    status, printed = build(by_class, *options)
    assert status == 2
    assert complaint in printed


def test_breast_ultrasound_imports_and_only_the_default_reward_passes_the_audit(build, medrl, real_data, tmp_path):
    assert build(real_data / "breast_us", "--classes", "benign,malignant", "--num_comparative_samples", 20)[0] == 0
    singles = Counter(row["reward_model"]["ground_truth"] for row in rows(tmp_path / "out") if len(row["images"]) == 1)
    assert singles == {"benign": 120, "malignant": 76}
    for experiment, status in (("comparative", 0), ("comparative_r1", 1)):
        files = f"data.train_files={tmp_path / 'out/train.parquet'}"
        found, printed = medrl("audit", f"experiment={experiment}", files, f"run_dir={tmp_path / experiment}")
        assert (found, "keyword_stuffing earns" in printed) == (status, bool(status))
