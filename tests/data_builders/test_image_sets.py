"""Image sets in the layouts that they come in, and the copies and blank pictures within them."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps

from data_builders.images.decoding import decode
from data_builders.images.store import near_identical, perceptual_hashes
from tests.images import dicom, encoded, manifest, put, rows

OUT = Path("d")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def boxes(medrl):
    return lambda path, *options: medrl("data", "boxes", "--data_path", path, "--output_dir", OUT, *options)


def scan(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (24, 24), np.uint8)).resize((96, 96))


def roboflow(folder, numbers):
    names = [f"scan{number}_jpg.rf.{copy * 32}.jpg" for number in numbers for copy in "ab"]
    listed = [{"id": n, "file_name": put(folder / name).name} for n, name in enumerate(names)]
    drawn = [{"image_id": n, "category_id": 1, "bbox": [1, 1, 9, 9]} for n in range(len(names))]
    coco = {"images": listed, "annotations": drawn, "categories": [{"id": 1, "name": "mass"}]}
    return put(folder / "_annotations.coco.json", json.dumps(coco))


def test_roboflows_copies_of_an_image_stay_together(boxes):
    assert boxes(roboflow(Path("train"), range(20)))[0] == 0
    splits = defaultdict(set)
    for row in rows(OUT):
        splits[row["extra_info"]["image_path"].partition(".")[0]].add(row["extra_info"]["split"])
    assert sorted(map(tuple, splits.values())) == [("test",)] * 2 + [("train",)] * 16 + [("val",)] * 2


def test_an_export_builds_with_its_own_splits(boxes):
    for name, numbers in {"train": range(4), "valid": [4], "test": [5, 6]}.items():
        roboflow(Path("export", name), numbers)
    status, printed = boxes("export")
    assert (status, [len(rows(OUT, split)) for split in ("train", "val", "test")]) == (0, [8, 2, 4]), printed
    put(Path("export/train/scan5_jpg.rf.c.jpg"))
    file = Path("export/train/_annotations.coco.json")
    file.write_text(file.read_text().replace(f"scan0_jpg.rf.{'a' * 32}", "scan5_jpg.rf.c"))
    assert "scan5_jpg.rf.c.jpg has the image of scan5_jpg.rf.aaaa" in boxes("export")[1]
    assert [len(rows(OUT, split)) for split in ("train", "val", "test")] == [7, 2, 4]


def test_folders_named_for_splits_are_no_classes(medrl):
    for number, split in enumerate(["train"] * 4 + ["valid"] * 2 + ["test"] * 2):
        put(Path("export", split, ("cyst", "mass")[number % 2], f"{number}.png"))
    assert (
        medrl("data", "comparative", "--data_path", "export", "--output_dir", OUT, "--num_comparative_samples", 0)[0]
        == 0
    )
    assert manifest(OUT)["groups"]["mass"] == {"train": 2, "val": 1, "test": 1}


def test_ids_find_their_files_and_a_label_must_not_give_the_box_away(boxes):
    lines = [f"s{n},{'9.0,12.0,20.0,24.0,1' if n % 2 else ',,,,0'}" for n in range(6)]
    for n in range(6):
        put(Path(f"s{n}.dcm"), dicom(np.asarray(scan(n))))
    table = put(Path("t.csv"), "\n".join(["patientId,x,y,width,height,Target", *lines]))
    status, printed = boxes(table, "--column", "image=patientId", "--column", "label=Target")
    assert (status, "the label '0' never has a box" in printed, "--label TEXT" in printed) == (2, True, True), printed
    assert boxes(table, "--column", "image=patientId", "--label", "pneumonia")[0] == 0
    found = sorted((row["reward_model"]["label"], len(row["reward_model"]["ground_truth"])) for row in rows(OUT))
    assert found == [("pneumonia", 0)] * 3 + [("pneumonia", 1)] * 3


def test_the_images_width_and_height_are_no_box_and_scale_it(boxes):
    lines = [f"{put(Path('a.png'))},200,100,tumor,20,20,100,60", f"{put(Path('b.png'))},100,50,normal,,,,"]
    table = put(Path("t.csv"), "\n".join(["filename,width,height,class,xmin,ymin,xmax,ymax", *lines]))
    status, printed = boxes(table, "--val_share", 0, "--test_share", 0)
    assert status == 0, printed
    assert [row["reward_model"]["ground_truth"] for row in rows(OUT)] == [[[0.1, 0.2, 0.5, 0.6]], []]


def test_a_near_copy_of_a_test_image_is_left_out_of_train_and_blank_pictures_are_named(boxes):
    copy = ImageOps.mirror(scan(0)).resize((80, 80)).point(lambda value: 0.8 * value + 10)
    dark = scan(3).point(lambda value: value // 16)
    pictures = {"a.png": scan(0), "b.png": scan(1), "copy.jpg": copy, "c.png": scan(2), "dark.png": dark}
    lines = [
        f"{put(Path(name), encoded(image, 'JPEG' if 'jpg' in name else 'PNG'))},mass,1,1,9,9,{('train', 'test')[n > 1]}"
        for n, (name, image) in enumerate(pictures.items())
    ]
    printed = boxes(put(Path("t.csv"), "\n".join(["image,label,x,y,w,h,split", *lines])), "--val_share", 0)[1]
    assert "a.png has the image of copy.jpg" in printed
    assert [row["extra_info"]["image_path"] for row in rows(OUT, "train")] == ["b.png"]
    assert len(rows(OUT, "test")) == 3
    assert "1 image(s) are nearly blank as MedRL reads them: dark.png" in printed
    assert manifest(OUT)["similar_images"] == {"train and test": [["copy.jpg", "a.png"]]}


@pytest.mark.parametrize("source", ["nih_cxr_boxes", "breast_us"])
def test_other_patients_real_scans_are_no_copies_and_a_resaved_one_is(real_data, source):
    images = [decode(file.read_bytes()) for file in sorted((real_data / source / "images").iterdir())[:60]]

    def hashed(some):
        return {perceptual_hashes(image): str(number) for number, image in enumerate(some)}

    assert list(near_identical(hashed(images[::2]), hashed(images[1::2]))) == []
    resaved = [decode(encoded(ImageOps.mirror(each).resize((200, 200)), "JPEG", quality=60)) for each in images]
    assert list(near_identical(hashed(resaved), hashed(images))) == list(hashed(resaved).items())


def test_a_row_of_radvlms_names_its_file_and_is_played(medrl, api):
    picture = put(Path("scans/a.png"))
    row = {
        "data_source": "MS-CXR",
        "prompt": [{"role": "user", "content": "Where is the edema?"}],
        "ability": "phrase_grounding",
        "reward_model": {"style": "iou", "ground_truth": [[0.1, 0.2, 0.5, 0.6]]},
        "extra_info": {"split": "test", "index": 0, "image_path": str(picture.resolve()), "sample_id": "a"},
    }
    pq.write_table(pa.Table.from_pylist([row]), "test.parquet")
    api.answer = lambda body: "[0.10, 0.20, 0.50, 0.60]" if "data:image/png" in json.dumps(body) else "None"
    policy = f"policy={{url:'{api.url}',model:m}}"
    status, printed = medrl("eval", "experiment=grounding", policy, "data.val_files=test.parquet", "run_dir=run")
    assert status == 0, printed
    assert json.loads(Path("run/summary.json").read_text())["metrics"]["reward"]["mean"] == pytest.approx(1)
    assert "data:image/jpeg" in Path("run/report.html").read_text().partition('id="data"')[2].partition("</script>")[0]
