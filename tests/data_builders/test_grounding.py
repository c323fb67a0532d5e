"""The credentialed sets are small made-up files in their layouts."""

import gzip
import json

import numpy as np
import pytest

from data_builders.images.decoding import decode
from tests.images import PATIENT_NAME, encoded, manifest, put, rows

ALL_TO_TRAIN = ("--val_share", 0, "--test_share", 0)
BOX = [0.1, 0.2, 0.5, 0.6]
MS_CXR = "dicom_id,category_name,label_text,path,x,y,w,h,image_width,image_height"
MS_CXR_ROWS = [
    ("a,Edema,Bilateral edema,files/p10/p101/s1/a.jpg,100,100,400,200,1000,500", "train"),
    ("a,Edema,Bilateral edema,files/p10/p101/s1/a.jpg,600,100,300,200,1000,500", "train"),
    ("a,Cardiomegaly,Large heart,files/p10/p101/s1/a.jpg,100,100,400,200,1000,500", "train"),
    ("b,Edema,Mild edema,files/p11/p112/s2/b.jpg,100,100,400,200,1000,500", "test"),
]
MS_CXR_TRUTH = [
    ("train", "Edema", [BOX, [0.6, 0.2, 0.9, 0.6]]),
    ("train", "Cardiomegaly", [BOX]),
    ("test", "Edema", [BOX]),
]


@pytest.fixture
def build(medrl, tmp_path):
    def run(source, path, *options):
        status, printed = medrl("data", source, "--data_path", path, "--output_dir", tmp_path / "out", *options)
        assert status == 0, printed
        return rows(tmp_path / "out")

    return run


def truth(built):
    return [(r["extra_info"]["split"], r["reward_model"]["label"], r["reward_model"]["ground_truth"]) for r in built]


def ms_cxr(folder, version="1.1.0"):
    put(folder / "files/p10/p101/s1/a.jpg")
    put(folder / "files/p11/p112/s2/b.jpg")
    lines = [(MS_CXR, "split"), *MS_CXR_ROWS]
    text = "\n".join(",".join(line) if version == "1.1.0" else line[0] for line in lines)
    return put(folder / f"MS_CXR_Local_Alignment_v{version}.csv", text)


def vindr(folder):
    for name in ("train/a", "train/b", "test/c"):
        put(folder / f"{name}.dicom")
    header = "class_name,x_min,y_min,x_max,y_max"
    readers = "a,R1,Nodule,8,10,48,30\na,R2,Nodule,12,10,52,30\na,R3,Mass,10,10,50,30\na,R3,Nodule,80,0,100,10"
    put(folder / "annotations/annotations_train.csv", f"image_id,rad_ID,{header}\n{readers}\nb,R1,No finding,,,,\n")
    put(folder / "annotations/annotations_test.csv", f"image_id,{header}\nc,Mass,10,10,50,30\n")
    return folder


def padchest(folder):
    found = {"sentence_en": "Left effusion.", "abnormal": True, "boxes": [BOX], "extra_boxes": [[0, 0, 1, 1]]}
    findings = [found | {"labels": ["effusion"]}, {"sentence_en": "Normal heart.", "abnormal": False}]
    studies = [{"StudyID": str(n), "ImageID": f"{n}.png", "findings": findings} for n in (1, 2)]
    put(folder / "grounded_reports_20240819.json", json.dumps(studies))
    put(folder / "master_table.csv", "StudyID,PatientID,split\n1,p,train\n1,p,train\n2,q,validation\n")
    for name in (1, 2):
        put(
            folder / f"Padchest_GR_files/{name}.png",
            encoded(np.arange(5000, dtype=np.uint16).reshape(50, 100)[:: (-1) ** name] * 13),
        )
    return folder


def test_ms_cxr_is_grouped_by_image_and_phrase_in_the_published_row_format(build, tmp_path):
    built = build("ms-cxr", ms_cxr(tmp_path / "ms"), "--splits", "train", "test", "--max_size", 50)
    assert truth(built) == MS_CXR_TRUTH
    row = built[0]
    assert (row["data_source"], row["ability"], row["reward_model"]["style"]) == ("MS-CXR", "phrase_grounding", "iou")
    [message] = row["prompt"]
    assert message["content"].startswith("<image>")
    assert message["content"].endswith(": Bilateral edema.")
    assert decode(row["images"][0]["bytes"]).size == (50, 25)
    expected = {"sample_id": "MS-CXR_train_0", "index": 0, "patient": "p101", "dataset_source": "MS-CXR"}
    assert row["extra_info"].items() >= (expected | {"image_path": "files/p10/p101/s1/a.jpg"}).items()


def test_ms_cxr_without_a_split_takes_mimics(build, tmp_path):
    put(tmp_path / "ms/mimic-cxr-2.0.0-split.csv.gz", gzip.compress(b"dicom_id,split\na,train\nb,test\n"))
    assert truth(build("ms-cxr", ms_cxr(tmp_path / "ms", "1.0.0"), "--splits", "train,test")) == MS_CXR_TRUTH


def test_ms_cxr_as_coco(build, tmp_path):
    put(tmp_path / "mimic/files/p10/p101/s1/a.jpg")
    image = {"id": 7, "file_name": "a.jpg", "path": "files/p10/p101/s1/a.jpg", "width": 1000, "height": 500}
    box = {"image_id": 7, "category_id": 1, "bbox": [100, 100, 400, 200], "label_text": "Edema", "split": "test"}
    whole = {"images": [image], "annotations": [box], "categories": [{"id": 1, "name": "Edema"}]}
    file = put(tmp_path / "MS_CXR_Local_Alignment_v1.1.0.json", json.dumps(whole))
    assert truth(build("ms-cxr", file, "--image_dir", tmp_path / "mimic")) == [("test", "Edema", [BOX])]


def test_vindr_fuses_readers_within_a_class_and_leaks_no_header(build, tmp_path):
    folder, corner = vindr(tmp_path / "vindr"), [0.8, 0, 1, 0.2]
    built = build("vindr-cxr", folder, *ALL_TO_TRAIN)
    assert truth(built) == [
        ("train", "abnormality", [BOX, corner]),
        ("train", "abnormality", []),
        ("test", "abnormality", [BOX]),
    ]
    assert PATIENT_NAME not in repr(built)
    single = build("vindr-cxr-single", folder, *ALL_TO_TRAIN)
    assert truth(single) == [("train", "Nodule", [BOX, corner]), ("train", "Mass", [BOX]), ("test", "Mass", [BOX])]
    assert {row["ability"] for row in single} == {"abnormality_grounding"}


def test_padchest_keeps_boxed_findings_and_its_sixteen_bits(build, tmp_path):
    built = build("padchest-gr", padchest(tmp_path / "pad"), *ALL_TO_TRAIN)
    assert truth(built) == [("train", "effusion", [BOX]), ("val", "effusion", [BOX])]
    assert np.asarray(decode(built[0]["images"][0]["bytes"])).mean() == pytest.approx(127.5, abs=0.5)


def test_a_folder_of_several_sets_becomes_one(medrl, tmp_path):
    ms_cxr(tmp_path / "sets/ms"), vindr(tmp_path / "sets/vindr"), padchest(tmp_path / "sets/pad")
    options = ("--data_dir", tmp_path / "sets", "--output_dir", tmp_path / "out", "--splits", "train", "test")
    assert medrl("data", "grounding", *options, "--test_share", 0)[0] == 0
    sources = {"MS-CXR", "VinDr-CXR", "VinDr-CXR-Single", "PadChest-GR"}
    assert {row["data_source"] for row in rows(tmp_path / "out", "train")} == sources
    assert not rows(tmp_path / "out", "val")


@pytest.mark.parametrize(
    ("table", "options"),
    [
        ("image,label,x,y,w,h\nscans/a.png,mass,10,10,40,20", ()),
        ("Image;Label;X_min;Y_min;X_max;Y_max\nscans\\a.png;mass;10,0;10;50;30", ()),
        ("image,label,x1,y1,x2,y2,image_width,image_height\nscans/a.png,mass,20,20,100,60,200,100", ()),
        ("file,label,x1,y1,x2,y2\nscans/a.png,mass,.1,.2,.5,.6", ("--normalised", "--column", "image=file")),
    ],
)
def test_a_users_table_in_any_of_its_forms(build, tmp_path, table, options):
    put(tmp_path / "scans/a.png")
    assert truth(build("boxes", put(tmp_path / "t.csv", table), *ALL_TO_TRAIN, *options)) == [("train", "mass", [BOX])]


def test_a_coco_image_without_a_box_is_asked_for_what_others_show(build, tmp_path):
    images = [{"id": n, "file_name": put(tmp_path / f"images/{n}.png").name} for n in (1, 2)]
    boxes = [{"image_id": 1, "category_id": 3, "bbox": [10, 10, 40, 20]}]
    whole = {"images": images, "annotations": boxes, "categories": [{"id": 3, "name": "mass"}]}
    built = build("boxes", put(tmp_path / "coco.json", json.dumps(whole)), *ALL_TO_TRAIN)
    assert truth(built) == [("train", "mass", [BOX]), ("train", "mass", [])]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ("gone.png,mass,10,10,50,30", "gone.png does not exist"),
        ("broken.png,mass,10,10,50,30", "broken.png is no PNG"),
        ("b.png,mass,10,10,50,53", "outside its image of 100 x 50"),
        (",mass,10,10,50,30", "is a folder"),
        ("b.png,mass,50,10,10,30", "has no area"),
        ("b.png,mass,10,10,wide,30", "needs numbers"),
        ("b.png,mass,.1,.2,.5,.6", "--normalised"),
    ],
)
def test_a_bad_row_is_named_and_is_skipped_only_on_request(medrl, tmp_path, row, complaint):
    put(tmp_path / "a.png"), put(tmp_path / "b.png"), put(tmp_path / "broken.png", "text")
    table = put(tmp_path / "t.csv", f"image,label,x1,y1,x2,y2\na.png,mass,10,10,50,30\n{row}")
    command = ("data", "boxes", "--data_path", table, "--output_dir", tmp_path / "out", *ALL_TO_TRAIN)
    status, printed = medrl(*command)
    assert (status, (tmp_path / "out").exists()) == (2, False)
    assert f"{table}, line 3" in printed
    assert complaint in printed
    assert medrl(*command, "--skip_bad_rows")[0] == 0
    [skipped] = manifest(tmp_path / "out")["skipped"]
    assert (skipped["rows"], len(rows(tmp_path / "out"))) == (f"{table}, line 3", 1)
    assert complaint in skipped["reason"]


def test_the_test_patients_do_not_depend_on_the_splits_that_are_asked_for(build, tmp_path):
    table = put(
        tmp_path / "t.csv",
        "\n".join(["image,label,x,y,w,h", *(f"{put(tmp_path / f'{n}.png').name},m,1,1,9,9" for n in range(10))]),
    )
    parts = [
        {row["extra_info"]["patient"] for row in build("boxes", table, "--splits", name)} for name in ("train", "test")
    ]
    assert (len(parts[0]), len(parts[1]), parts[0] & parts[1]) == (9, 1, set())


def test_one_image_in_two_splits_is_refused(medrl, tmp_path):
    put(tmp_path / "b.png", put(tmp_path / "a.png").read_bytes())
    table = put(tmp_path / "t.csv", "image,label,x,y,w,h,split\na.png,m,1,1,9,9,train\nb.png,m,1,1,9,9,test")
    status, printed = medrl("data", "boxes", "--data_path", table, "--output_dir", tmp_path / "out", *ALL_TO_TRAIN)
    assert status == 2
    assert "line 3: its image is in test, and the same is in train" in printed


def test_a_patient_in_two_of_the_files_splits_is_refused(medrl, tmp_path):
    text = "image,label,x,y,w,h,patient,split\na.png,m,1,1,9,9,p,train\nb.png,m,1,1,9,9,p,test"
    status, printed = medrl("data", "boxes", "--data_path", put(tmp_path / "t.csv", text), "--output_dir", tmp_path)
    assert status == 2
    assert "line 3: this patient is in test, and in train" in printed


@pytest.mark.parametrize(
    ("name", "samples", "boxes"), [("breast_us", 196, 208), ("cxr_lung_boxes", 162, 162), ("nih_cxr_boxes", 14, 9)]
)
def test_the_public_sets_import_whole_and_pass_the_audit(build, medrl, real_data, tmp_path, name, samples, boxes):
    built = build("boxes", real_data / name)
    assert (len(built), sum(len(row["reward_model"]["ground_truth"]) for row in built)) == (samples, boxes)
    places = {(row["extra_info"]["patient"], row["extra_info"]["split"]) for row in built}
    assert len(places) == len(dict(places))
    assert "No finding" not in str([row["prompt"] for row in built])
    files = f"data.train_files={tmp_path / 'out/train.parquet'}"
    status, printed = medrl("audit", "experiment=grounding", files, f"run_dir={tmp_path / 'audit'}")
    assert status == 0, printed
