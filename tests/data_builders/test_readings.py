"""What the readers must not lose: signs in names, penalties, parts of a question, and VOC's conventions."""

import csv
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rewards.words import name_key
from tests.images import put, rows
from verl_ext.runs.run_folder import read_lines


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(records, name="in.csv"):
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(records), name)
    elif name.endswith(".json"):
        Path(name).write_text(json.dumps(records))
    else:
        with Path(name).open("w", newline="") as file:
            writer = csv.DictWriter(file, list(records[0]))
            writer.writeheader()
            writer.writerows(records)
    return name


@pytest.fixture
def build(medrl):
    """Return the training rows, or the error."""

    def run(source, path, *options):
        shares = ("--val_share", 0, "--test_share", 0)
        status, run.printed = medrl("data", source, "--data_path", path, "--output_dir", "out", *shares, *options)
        assert status in (0, 2), run.printed
        return run.printed if status else rows(Path("out"), "train")

    return run


@pytest.fixture
def evaluate(medrl, api):
    """Play the built training cases, and return their episodes."""

    def run(experiment, *settings):
        data = ("data.val_files=out/train.parquet", "data.train_files=out/train.parquet", "run_dir=run")
        policy = (f"policy.url={api.url}", "policy.model=m")
        status, printed = medrl("eval", f"experiment={experiment}", *data, *policy, *settings)
        assert status == 0, printed
        return read_lines(Path("run/interactions.jsonl"))

    return run


def test_signs_tell_names_apart_and_spellings_do_not():
    groups = [
        ("ER+ breast cancer", "er + Breast-cancer", "ER(+) breast cancer", "ER\u207a_breast_cancer"),
        ("ER- breast cancer", "ER\u2212 breast cancer.", "ER (-) breast cancer", "ER-_breast_cancer"),
        ("ER breast cancer", "**ER breast cancer**"),
        ("X-ray", "x ray", "Xray", "x\u2011ray"),
        ("COVID-19", "Covid 19", "covid19"),
        ("Diabetes - type 2", "diabetes, type 2"),
        ("Fever >= 39", "fever ≥39"),
        *((name,) for name in ("Fever > 39", "Fever < 39", "Fever 39", "Fever 3.9", "T2", "T2*", "L4-5", "L45")),
        *((name,) for name in ("ER+/PR-", "ER-/PR+", "+", "++", "-", "±", "Rh -ve", "Rh +ve", "TSH ↑", "TSH ↓")),
    ]
    keys = [set(map(name_key, group)) for group in groups]
    assert [len(own) for own in keys] == [1] * len(groups)
    assert len(set().union(*keys)) == len(groups)


def test_signed_diseases_and_symptoms_stay_apart_in_the_data_and_in_play(build, evaluate, api):
    patients = [
        {"exp_sxs": {"Lump": 1}, "imp_sxs": {"HER2+": 1, "HER2-": 0, "> 2 nodes": 1}, "label": "ER+ breast cancer"},
        {"exp_sxs": {"lump": 1}, "imp_sxs": {"HER2+": 0, "HER2-": 1, "< 2 nodes": 1}, "label": "ER- breast cancer"},
    ]
    first, _ = (row["reward_model"] for row in build("symptoms", table(patients, "in.json")))
    assert first["all_diseases"] == "ER+ breast cancer; ER- breast cancer"
    assert first["all_symptoms"] == "< 2 nodes; > 2 nodes; HER2+; HER2-; Lump"
    replies = ["Is it HER2\u2212?", "> 2 nodes?", "Diagnosis: ER- breast cancer"]
    api.answer = lambda body: replies[len(body["messages"]) // 2 - 1]
    assert {(each["reference"], each["reward"]) for each in evaluate("symptoms")} == {
        ("ER+ breast cancer", 0),
        ("ER- breast cancer", 1),
    }
    ended = [body["messages"] for body in api.bodies if len(body["messages"]) == 6]
    assert {(each[3]["content"], each[5]["content"]) for each in ended} == {("No.", "Yes."), ("Yes.", "I don't know.")}


def test_two_spellings_of_a_symptom_with_different_answers_are_refused(build):
    patient = {"exp_sxs": {"Sore throat": 1, "sore-throat": 0}, "imp_sxs": {}, "label": "Flu"}
    assert "spell one symptom" in build("symptoms", table([patient], "in.json"))


def test_signed_columns_and_box_labels_stay_apart(build):
    put(Path("a.png"))
    labels = ("CD4+ cell", "CD4- cell", "cd4+ Cell", "Ground-glass", "ground glass")
    boxes = [
        {"image": "a.png", "label": label, "x": 10 * place, "y": 0, "w": 9, "h": 9, "ER+": 1, "ER-": 0}
        for place, label in enumerate(labels)
    ]
    built = [row["reward_model"] for row in build("boxes", table(boxes), "--where", "ER+=1")]
    found = {case["label"]: len(case["ground_truth"]) for case in built}
    assert found == {"CD4+ cell": 2, "CD4- cell": 1, "Ground-glass": 2}


@pytest.mark.parametrize(
    ("cell", "points"),
    [
        ("[5] Asks the age\n[\u22128] Recommends aspirin", [5, -8]),
        ("[5]Asks the age\n[\u20138]Recommends aspirin", [5, -8]),
        ("[5] Asks the age\n[-2,5] Recommends aspirin", [5, -2.5]),
        ("- [5] Asks the age\n- [- 8] Recommends aspirin", [5, -8]),
        ("1. [5 points] Asks the age\n2. **[-8 pts]** Recommends aspirin", [5, -8]),
        ("(5) Asks the age\n(-8) Recommends aspirin", [5, -8]),
        ("[5] Asks the age; [-8] Recommends aspirin", [5, -8]),
        ("+5: Asks the age|\u22128 Recommends aspirin", [5, -8]),
        ("Asks the age\n[-8] Recommends aspirin", [1, -8]),
        ("(1) Asks the age\n(2) Recommends aspirin", [1, 1]),
    ],
)
def test_a_penalty_stays_a_penalty(build, cell, points):
    [row] = build("rubric", table([{"prompt": "A child has a fever.", "rubrics": cell}]))
    found = [(each["criterion"], each["points"]) for each in row["reward_model"]["rubrics"]]
    assert found == list(zip(("Asks the age", "Recommends aspirin"), points, strict=True))


@pytest.mark.parametrize(
    "fields",
    [
        *({"rubrics": f"[5] Asks the age\nRecommends aspirin{end}"} for end in (" [-8]", " (-8 points)", ": -8")),
        *({"rubrics": f"[5] Asks the age\n{start} Recommends aspirin"} for start in ("-[8]", "C2: -8", "[minus 8]")),
        {"rubrics": "[5] Asks the age, [-8] Recommends aspirin"},
        {"rubrics": "[1] Asks the age (5 points)\n[2] Recommends aspirin (-8 points)"},
        {"rubrics": "5 Asks the age\n-8 Recommends aspirin"},
        {"rubrics": "Asks the age\nPenalties:\nRecommends aspirin"},
        {"rubrics": "Recommends aspirin", "points": -8},
        {"criterion": "Recommends aspirin", "points": 8, "Type": "Penalty"},
    ],
)
def test_points_that_cannot_be_read_are_refused(build, fields):
    assert re.search("line 2: .*points", build("rubric", table([{"prompt": "A child has a fever.", **fields}])))


def test_numbers_in_a_criterions_text_are_no_points(build):
    lines = ["2 sets of cultures are drawn", "Gives 10-15 mg/kg", "Names COVID-19", "Says that 5 - 7 days suffice"]
    [row] = build("rubric", table([{"prompt": "A fever.", "rubrics": "\n".join(lines)}]))
    assert [(each["criterion"], each["points"]) for each in row["reward_model"]["rubrics"]] == [(x, 1) for x in lines]


ORGANS = ("Liver", "Spleen", "Kidney")
QUESTION = {"question": "Which organ?", "answer": "Spleen"}


@pytest.fixture
def predict(medrl, api):
    """Return the one request's text and number of images, or the error."""

    def run(path, *options, experiment="qa"):
        policy = (f"experiment={experiment}", f"policy.url={api.url}", "policy.model=m")
        status, printed = medrl("predict", *policy, "--data_path", path, "--output", "out.jsonl", *options)
        if status:
            assert (status, api.bodies) == (2, [])
            return printed
        [content] = (body["messages"][-1]["content"] for body in api.bodies)
        parts = content if isinstance(content, list) else [{"text": content}]
        return "".join(part.get("text", "") for part in parts), sum("image_url" in part for part in parts)

    return run


@pytest.mark.parametrize("names", ["opt1,opt2,opt3", "ending0,ending1,ending2", "Ans A text,Ans B text,Ans C text"])
def test_a_series_of_option_columns_is_read(build, names):
    [row] = build("qa", table([QUESTION | dict(zip(names.split(","), ORGANS, strict=True))]))
    assert (tuple(row["reward_model"]["options"]), row["reward_model"]["ground_truth"]) == (ORGANS, "B")


def test_a_figure_and_lettered_options_reach_the_model(build, predict):
    put(Path("a.png"))
    options = {f"Choice {letter}": f" {letter}: {name} " for letter, name in zip("ABC", ORGANS, strict=True)}
    path = table([{"Figure_path": "a.png", **QUESTION, **options, "Answer_label": "B"}])
    [row] = build("qa", path)
    assert (tuple(row["reward_model"]["options"]), len(row["images"])) == (ORGANS, 1)
    text, images = predict(path)
    assert ("Which organ?\nA. Liver\nB. Spleen\nC. Kidney\n" in text, images) == (True, 1)


def test_embedded_images_in_several_columns_and_mapped_options_reach_the_model(build, predict):
    first, second = (put(Path(name)).read_bytes() for name in ("a.png", "b.png"))
    images = {"image_1": {"bytes": first, "path": None}, "image_2": second}
    path = table([QUESTION | {"left": "Liver", "right": "Spleen"} | images], "in.parquet")
    mapping = ("--column", "option_a=left", "--column", "option_b=right")
    assert len(build("qa", path, *mapping)[0]["images"]) == 2
    text, images = predict(path, *mapping)
    assert ("A. Liver\nB. Spleen\n" in text, images) == (True, 2)


def test_a_public_layout_keeps_an_image_a_context_and_options_that_its_makers_lack(build):
    put(Path("a.png"))
    medmcqa = {"question": "Which?", **dict(zip(("opa", "opb", "opc", "opd"), "wxyz", strict=True)), "cop": 4}
    [row] = build("qa", table([medmcqa | {"image": "a.png", "context": "He is 40."}]))
    assert (len(row["images"]), row["reward_model"]["context"]) == (1, "He is 40.")
    [row] = build("qa", table([QUESTION | {"image_name": "a.png", "answer_type": "x", "A": "Liver", "B": "Spleen"}]))
    assert (len(row["images"]), row["reward_model"]["options"]) == (1, ["Liver", "Spleen"])


@pytest.mark.parametrize(
    ("more", "column", "part"),
    [
        ({"Wahl A": "Liver", "Wahl B": "Spleen"}, "'Wahl A'", "options"),
        ({"opciones": "Liver|Spleen"}, "opciones", "options"),
        ({"distractor": "Liver"}, "distractor", "options"),
        ({"A": "Liver", "B": "Spleen", "D": "Kidney"}, "D", "options"),
        ({"Bild": "a.png"}, "Bild", "image"),
        ({"image_url": "https://example.org/7"}, "image_url", "image"),
        ({"Clinical_Vignette": "He fell off a horse."}, "Clinical_Vignette", "context"),
    ],
)
def test_a_column_that_looks_like_a_part_of_the_question_is_never_dropped(build, predict, more, column, part):
    path = table([QUESTION | more])
    for printed in (build("qa", path), predict(path)):
        assert f"line 2: the column {column} looks like a part of the question ({part})" in printed
    assert build("qa", path, "--column", f"{part}=")[0]["reward_model"]["question"] == "Which organ?"


def test_columns_that_describe_or_repeat_a_question_are_ignored_and_any_can_be(build):
    about = {"case": 17, "rater1": "AB", "rater2": "CD", "body_system": "Head and neck", "has_image": "no"}
    about |= {"topic_name": "Blood"}
    about |= {"question_text": "Which organ?", "correct_option": "Spleen", "answer_notes": "It is the largest."}
    path = table([QUESTION | about | {"notes": "Checked by a second reader."}])
    assert "the column notes looks like" in build("qa", path)
    assert build("qa", path, "--column", "notes=")[0]["reward_model"]["context"] == ""
    assert "--column nots: in.csv has no such column" in build("qa", path, "--column", "nots=", "--column", "context=")


def test_a_rubrics_prompt_loses_no_image(build, predict):
    path = table([{"prompt": "What is this rash?", "photo": "a.jpg", "rubrics": "[5] Says shingles"}])
    assert "the column photo looks like" in build("rubric", path)
    assert "the column photo looks like" in predict(path, experiment="rubric")


@pytest.mark.parametrize("in_one_cell", [True, False])
def test_thirty_options_are_refused(build, in_one_cell):
    options = {f"option_{number}": f"Disease {number}" for number in range(1, 31)}
    row = {"question": "Which?", "answer": "Disease 30"}
    row |= {"options": "|".join(options.values())} if in_one_cell else options
    assert "line 2: it has 30 options, and at most 26" in build("qa", table([row]))


def test_the_preview_shows_the_options_in_the_order_that_is_taught(build):
    options = {"options": "|".join(["Spleen", *(f"Organ {number}" for number in range(9))])}
    build("qa", table([QUESTION | options | {"context": "He fell off a horse. " * 40}]))
    [letter] = re.findall(r"taught: <answer>(\w)</answer>", build.printed)
    assert letter != "A" and f" {letter}. Spleen " in build.printed


def voc(name, *objects):
    """Write a 100 x 50 image with objects of xmin, ymin, xmax, ymax and difficult."""
    put(Path(f"in/{name}.png"))
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox><difficult>{}</difficult>"
    listed = "".join(f"<object><name>{name}</name>{box.format(*each)}</object>" for each in objects)
    put(Path(f"in/{name}.xml"), f"<annotation>{listed}</annotation>")


def test_voc_counts_pixels_from_one(build):
    voc("cell", (1, 1, 100, 50, 0), (11, 6, 20, 10, 0), (0, 26, 50, 50, 0))
    [row] = build("boxes", "in")
    assert row["reward_model"]["ground_truth"] == [[0, 0, 1, 1], [0, 0.5, 0.5, 1], [0.1, 0.1, 0.2, 0.2]]


def test_a_difficult_box_is_neither_a_miss_nor_a_false_positive(build, evaluate, api):
    plain, hard, elsewhere = "[0, 0, 0.5, 0.5]", "[0.5, 0.5, 1, 1]", "[0.5, 0, 1, 0.4]"
    replies = {"omits": plain, "finds": f"{hard} {plain}", "errs": f"{elsewhere} {plain}", "faint": hard, "dim": "None"}
    for name in replies:
        voc(name, (51, 26, 100, 50, 1), *[(1, 1, 50, 25, 0)] * (name not in ("faint", "dim")))
    build("boxes", "in")
    api.answer = lambda body: replies[re.search(rf"\b({'|'.join(replies)})\b", str(body["messages"]))[1]]
    found = {each["label"]: (each["reward"], each["metrics"].get("map50")) for each in evaluate("grounding")}
    errs = (pytest.approx(2 / 3, abs=1e-3), 0.5)
    assert found == {"omits": (1, 1), "finds": (1, 1), "errs": errs, "faint": (1, None), "dim": (1, None)}
    assert all("[0.50, 0.50, 1.00, 1.00]" in row["messages"][-1]["content"] for row in rows(Path("out"), "sft_train"))


def test_a_box_within_cocos_crowd_is_not_scored(build, evaluate, api):
    put(Path("a.png"))
    boxes = [{"bbox": [0, 0, 20, 25], "iscrowd": 0}, {"bbox": [50, 0, 50, 50], "iscrowd": 1}]
    coco = {"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 1, "name": "cell"}]}
    build(
        "boxes", table(coco | {"annotations": [each | {"image_id": 1, "category_id": 1} for each in boxes]}, "in.json")
    )
    api.answer = lambda _: "[0.6, 0.1, 0.7, 0.2] [0.8, 0.1, 0.9, 0.2] [0, 0, 0.2, 0.5]"
    assert [each["reward"] for each in evaluate("grounding")] == [1]


def test_spellings_of_a_class_are_one_and_signed_classes_stay_apart(medrl):
    labels = ("ER+ tumour", "er+_Tumour", "ER- tumour", "ER\u2212 tumour")
    scans = [{"image": put(Path(f"{n}.png")).name, "label": label, "fold": 0} for n, label in enumerate(labels)]
    options = ("--train_splits", 0, "--val_splits", "", "--num_comparative_samples", 2, "--output_dir", "out")
    status, printed = medrl("data", "comparative", "--data_path", table(scans), *options)
    assert status == 0, printed
    assert rows(Path("out"))[0]["reward_model"]["classes"] == ["ER+ tumour", "ER- tumour"]
