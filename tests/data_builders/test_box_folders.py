"""Pascal VOC and YOLO folders. Every image is 100 x 50."""

import pytest

from data_builders.writer import LEFT_OUT
from tests.images import manifest, put, rows

BOX = [0.1, 0.2, 0.5, 0.6]
YOLO_BOX = "0.3 0.4 0.4 0.4"
SPLITS = {"a": "train", "b": "val", "c": "test"}


def xml(*labels, filename="stale.jpg", size=(100, 50)):
    box = "<bndbox><xmin>11</xmin><ymin>11.0</ymin><xmax>50</xmax><ymax> 30 </ymax></bndbox>"
    part = "<part><name>rim</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></part>"
    objects = "".join(f"<object>{part}<name>{label}</name>{box}</object>" for label in labels)
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{filename}</filename>{sides}{objects}</annotation>"


@pytest.fixture
def attempt(medrl, tmp_path):
    def run(*options, path=tmp_path / "in"):
        shares = ("--val_share", 0, "--test_share", 0)
        return medrl("data", "boxes", "--data_path", path, "--output_dir", tmp_path / "out", *shares, *options)

    return run


@pytest.fixture
def build(attempt, tmp_path):
    """Return what was printed, and each case's split, label and boxes."""

    def run(*options, **where):
        status, printed = attempt(*options, **where)
        assert status == 0, printed
        built = [(row["extra_info"]["split"], row["reward_model"]) for row in rows(tmp_path / "out")]
        return printed, [(split, case["label"], case["ground_truth"]) for split, case in built]

    return run


ONE_IN_EACH = [(split, "cell", [BOX]) for split in SPLITS.values()]


def test_voc_keeps_its_lists_of_splits(build, tmp_path):
    home = tmp_path / "in/VOCdevkit/VOC2007"
    for name in "abcd":
        put(home / f"JPEGImages/{name}.jpg")
        put(home / f"SegmentationClass/{name}.png")
        put(home / f"Annotations/{name}.xml", xml("cell"))
    put(home / "Annotations/._a.xml", b"\0\5")
    for name, text in {"trainval": "a\r\nb\r\n", "val": "\ufeffb.jpg\n\n", "test": "c\ne", "cell_val": "d -1"}.items():
        put(home / f"ImageSets/Main/{name}.txt", text)
    printed, built = build()
    assert built == ONE_IN_EACH
    assert rows(tmp_path / "out")[0]["extra_info"]["image_path"] == "VOCdevkit/VOC2007/JPEGImages/a.jpg"
    assert "1 XML file(s) are in no list" in printed and "have no XML file, and are left out. The first: e." in printed


@pytest.mark.parametrize(
    ("image", "annotation"),
    [("{split}/{name}.jpg", "{split}/{name}.xml"), ("images/{split}/{name}.png", "annotations/{split}/{name}.XML")],
)
def test_voc_in_folders_named_for_splits(build, tmp_path, image, annotation):
    for name, split in SPLITS.items():
        put(tmp_path / "in" / image.format(name=name, split=split))
        put(tmp_path / "in" / annotation.format(name=name, split=split), xml("cell"))
    assert build()[1] == ONE_IN_EACH


@pytest.mark.parametrize(("encoding", "declared"), [("utf-8-sig", "UTF-8"), ("utf-16", "UTF-16"), ("utf-8", "GBK")])
def test_voc_as_tools_save_it(build, tmp_path, encoding, declared):
    put(tmp_path / "in/scan 1.jpg")
    text = f'\r\n<?xml version="1.0" encoding="{declared}"?>\r\n' + xml(
        "结节", filename="C:\\x\\scan 1.jpg", size=(0, 0)
    )
    put(tmp_path / "in/other.xml", text.encode(encoding))
    assert build()[1] == [("train", "结节", [BOX])]


def test_an_image_without_objects_teaches_that_a_finding_is_absent(build, tmp_path):
    for name, labels in {"a": ["cell", "dust"], "b": []}.items():
        put(tmp_path / f"in/{name}.jpg")
        put(tmp_path / f"in/{name}.xml", xml(*labels))
    assert build("--where", "label!=dust")[1] == [("train", "cell", [BOX]), ("train", "cell", [])]
    assert len(build("--where", "difficult=0")[1]) == 3


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        ("train: ../train/images\nval: ../val/images\ntest: ../test/images\nnames: [no, cell]", "{split}/{kind}"),
        (
            "path: /elsewhere\ntrain: images/train\nval: [images/val]\ntest: images/test\nnames: {1: cell}",
            "{kind}/{split}",
        ),
        ("train: train.txt\nval: val.txt\ntest: test.txt\nnames:\n- no\n- cell", "{kind}"),
        (None, "{kind}/{split}"),
        (None, "obj"),
    ],
)
def test_yolo_keeps_its_splits(build, tmp_path, config, layout):
    home = tmp_path / "in"
    put(home / "data.yaml", config) if config else put(home / "classes.txt", "no\r\ncell\r\n")
    for name, split in SPLITS.items():
        image = put(home / layout.format(split=split, kind="images") / f"{name}.jpg")
        put(home / layout.format(split=split, kind="labels") / f"{name}.txt", f"1 {YOLO_BOX}\r\n\r\n")
        if "{split}" not in layout:
            put(home / f"{split}.txt", f"D:\\mine\\{image.relative_to(home)}\n")
    assert build()[1] == ONE_IN_EACH
    assert build(path=home / "data.yaml" if config else home)[1] == ONE_IN_EACH


@pytest.fixture
def yolo(tmp_path):
    def write(line, config="train: images\nnames: [cell]"):
        put(tmp_path / "in/data.yaml", config)
        put(tmp_path / "in/images/a.jpg")
        put(tmp_path / "in/labels/a.txt", line)

    return write


@pytest.mark.parametrize("line", ["0 0.1 0.2 0.5 0.3 0.2 0.6", f"0 {YOLO_BOX} 0.9", "0.0\t0,3 0,4 4e-1 0.4"])
def test_an_outline_or_a_scored_box_gives_its_box(build, yolo, line):
    yolo(line)
    assert build()[1] == [("train", "cell", [BOX])]


def test_what_yolo_leaves_unsaid_is_named(build, yolo, tmp_path):
    yolo(f"0 {YOLO_BOX}", "train: images\nval: images\ntest: test/images\nnames: [cell]")
    put(tmp_path / "in/images/b.jpg")
    put(tmp_path / "in/labels/c.txt", f"0 {YOLO_BOX}")
    printed, built = build()
    assert built == [("train", "cell", [BOX]), ("train", "cell", [])]
    notes = (
        "val split is its train split",
        "test/images, does not exist",
        "first: images/b.jpg",
        "first: labels/c.txt",
    )
    assert all(note in printed for note in notes), printed


@pytest.mark.parametrize(
    ("line", "cause"),
    [("0 30 20 40 20", "as shares of the image"), ("0 0.1 0.2", "expected a class"), (f"1 {YOLO_BOX}", "no class 1")],
)
def test_a_bad_yolo_line_is_named(attempt, yolo, line, cause):
    yolo(line)
    status, printed = attempt()
    assert (status, "a.txt, line 1" in printed, cause in printed) == (2, True, True), printed


def test_a_path_that_exists_is_taken_as_written_and_an_unlabelled_split_is_left_out(build, yolo, tmp_path):
    yolo(f"0 {YOLO_BOX}", f"train: images/a\nval: {tmp_path}/other/images/a\ntest: blind\nnames: [cell]")
    for home, name in (("in", "mine"), ("other", "theirs")):
        put(tmp_path / home / f"images/a/{name}.jpg")
        put(tmp_path / home / f"labels/a/{name}.txt", f"0 {YOLO_BOX}")
    put(tmp_path / "in/blind/c.jpg")
    printed, built = build()
    assert (built, "no label file at all" in printed) == (ONE_IN_EACH[:2], True)
    assert rows(tmp_path / "out", "val")[0]["extra_info"]["image_path"].endswith("theirs.jpg")


def test_an_empty_config_is_not_passed_over(attempt, yolo):
    yolo(f"0 {YOLO_BOX}", config="")
    status, printed = attempt()
    assert (status, "data.yaml is no YOLO config" in printed) == (2, True), printed


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (xml("cell")[:-4], "is not readable XML"),
        ("<annotations/>", "not in Pascal VOC's layout"),
        (xml("cell").replace("xmax>", "right>"), "object 1: it needs a bndbox"),
        (xml("cell", size=(50, 100)), "not a copy of one of 50 x 100"),
    ],
)
def test_a_bad_voc_file_is_named(attempt, tmp_path, text, cause):
    put(tmp_path / "in/a.jpg")
    put(tmp_path / "in/a.xml", text)
    status, printed = attempt()
    assert (status, "a.xml" in printed, cause in printed) == (2, True, True), printed


def test_bccd_keeps_its_published_splits(real_data, build, attempt, tmp_path):
    build("--where", "label=WBC", "--max_size", 64, path=real_data / "bccd")
    assert manifest(tmp_path / "out")["counts"] == {"boxes": 372, "samples of bccd": 358, LEFT_OUT: 1}  # Six have none.
    assert manifest(tmp_path / "out")["similar_images"] == {
        "train and val": [["JPEGImages/BloodImage_00037.jpg", "JPEGImages/BloodImage_00038.jpg"]]
    }
    for split in SPLITS.values():
        listed = (real_data / f"bccd/ImageSets/Main/{split}.txt").read_text().split()
        built = {row["extra_info"]["image_path"] for row in rows(tmp_path / "out", split)}
        assert built <= {f"JPEGImages/{name}.jpg" for name in listed}
    status, printed = attempt("--max_size", 64, path=real_data / "bccd")
    assert (status, "is within one pixel" in printed, "--normalised" in printed) == (2, True, False), printed
