import json
from pathlib import Path

import pytest

from tests import images
from verl_ext.runs.run_folder import read_lines


@pytest.fixture
def predict(medrl, api, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images.put(Path("scans/b/large.png"), size=(2000, 1000))
    images.put(Path("scans/a.dicom"), size=(60, 90))

    def run(reply, *arguments, path="scans", status=0):
        api.answer = lambda *_: reply
        found, printed = medrl(
            "predict", f"policy={{url:'{api.url}',model:m}}", "--data_path", path, "--output", "out.jsonl", *arguments
        )
        assert found == status, printed
        return printed if status else read_lines(Path("out.jsonl"))

    return run


@pytest.mark.parametrize(
    ("convention", "reply", "box"),
    [
        ("radvlm", "[0.10, 0.20, 0.50, 1.00]", [200, 200, 1000, 1000]),
        ("qwen3_vl", '[{"bbox_2d": [100, 200, 500, 1000]}]', [200, 200, 1000, 1000]),
        # It sees the image in the middle of a square, and writes y first.
        ("medgemma", '[{"box_2d": [350, 100, 750, 500]}]', [200, 200, 1000, 1000]),
    ],
)
def test_boxes_are_in_the_pixels_of_the_original(predict, convention, reply, box):
    small, large = predict(reply, "experiment=grounding", f"env.boxes={convention}", "--phrase", "a nodule")
    assert (small["id"], large["id"], large["size"], large["boxes"]) == ("a.dicom", "b/large.png", [2000, 1000], [box])


def test_an_unreadable_reply_is_no_answer_of_none(predict):
    assert [line["boxes"] for line in predict("Hm.", "experiment=grounding", "--phrase", "x")] == [None, None]
    Path("out.jsonl").unlink()
    assert [line["boxes"] for line in predict("None", "experiment=grounding", "--phrase", "x")] == [[], []]


def test_classes(predict):
    lines = predict(
        "<thinking>Round.</thinking><answer>Benign</answer>", "experiment=comparative", "--classes", "benign,malignant"
    )
    assert [(line["class"], line["thinking"]) for line in lines] == [("benign", "Round.")] * 2


def test_a_studys_views_are_reported_together_without_its_scorers(predict):
    Path("list.csv").write_text("Study;File;View\n007;scans\\a.dicom;LAT\n007;scans\\b\\large.png;PA\n")
    reply = "<findings>Clear.</findings><thinking>So.</thinking><impression>Normal.</impression>"
    [line] = predict(reply, "experiment=curv", "--column", "image=File", path="list.csv")
    assert (line["id"], len(line["images"]), line["findings"], line["impression"]) == ("007", 2, "Clear.", "Normal.")


def test_notes(predict):
    Path("notes.jsonl").write_text(json.dumps({"id": "n1", "note": "He has a cough. It is gout."}))
    [line] = predict("<answer>INCORRECT\n1: It is a cold.</answer>", "experiment=selfplay", path="notes.jsonl")
    assert (line["has_error"], line["sentence"], line["correction"]) == (True, "It is gout.", "It is a cold.")


def test_a_local_model_answers(medrl, vision_model, predict):
    arguments = ("experiment=comparative", f"model={vision_model('idefics3')}", "roles.reader.max_tokens=3")
    status, printed = medrl(
        "predict", *arguments, "--classes", "a,b", "--data_path", "scans", "--output", "new/out.jsonl"
    )
    assert (status, "In 2 the reply could not be read" in printed) == (0, True), printed
    assert [line["cut"] for line in read_lines(Path("new/out.jsonl"))] == [True, True]


def test_mistakes_are_named_and_nothing_is_overwritten(predict):
    assert "--phrase" in predict("", "experiment=grounding", status=2)
    assert "--classes" in predict("", "experiment=comparative", status=2)
    assert "medrl eval" in predict("", "experiment=consultation", status=2)
    Path("scans/broken.png").write_text("no image")
    assert "broken.png is no PNG" in predict("", "experiment=report", status=2)
    assert len(predict("x", "experiment=report", "--skip_bad_rows")) == 2
    assert "is not overwritten" in predict("", "experiment=report", status=2)
