"""A reply that the token limit cut is read only for an answer that it had finished."""

import json
from pathlib import Path

import pytest

from tests.images import put
from tests.mock_api import said
from verl_ext.runs.run_folder import read_lines


@pytest.fixture
def run(medrl, api, tmp_path, monkeypatch):
    """Run a command whose policy answers "case N." with the Nth reply, cut."""
    monkeypatch.chdir(tmp_path)

    def command(name, replies, *arguments):
        def answer(body):
            number = next((n for n in range(len(replies)) if f"case {n}." in json.dumps(body["messages"])), 0)
            return said(replies[number], "length")

        api.answer = answer
        return medrl(name, f"policy.url={api.url}", "policy.model=m", *arguments)

    return command


def predicted(run, replies, records, *arguments):
    Path("in.json").write_text(json.dumps(records))
    status, printed = run("predict", replies, "--data_path", "in.json", "--output", "out.jsonl", *arguments)
    assert (status, f"cut {len(records)} of the replies" in printed) == (0, True), printed
    return read_lines(Path("out.jsonl"))


def test_questions(run):
    cases = [
        *(("choice", reply, None) for reply in ("A", "A patient with", "The answer is A", "The answer is C.")),
        *(("choice", reply, None) for reply in ("A. Liver\nB. Spl", "A. Liver is unlikely. It does", "<answer>B")),
        ("choice", "A. The liver makes bile, so", None),
        ("choice", "<answer>B</answer> Now, the", "B"),
        ("choice", "The answer is B. The spleen is", "B"),
        ("choice", "**Answer: B** because the spleen", "B"),
        ("choice", "B\n\nThe spleen is", "B"),
        ("choice", "B. Spleen. It filters the", "B"),
        *(("number", reply, None) for reply in ("12", "The answer is 12", "Answer: 12.", r"\boxed{12")),
        *(("number", reply, None) for reply in ("She weighs 70 kg. So the", "1. Weigh her.\nThen", "Step 1\nWe")),
        ("number", r"\boxed{125} mg, which", "125.0"),
        ("number", "The answer is 125.\nThe answer is 12", "125.0"),
        ("number", "125 mg\n\nThis is the", "125.0"),
        *(("yes_no", reply, None) for reply in ("No", "No evidence of", "Yes, or no")),
        ("yes_no", "Yes, there is a", "yes"),
        *(("text", reply, None) for reply in ("Hepatitis", "The answer is hepatitis")),
        ("text", "Answer: hepatitis B\n", "hepatitis B"),
        ("weeks", "Answer: 34 weeks", None),
    ]
    options = {"choice": ["Liver", "Spleen", "Kidney"]}
    records = [
        {"question": f"See case {number}.", "kind": kind, "options": options.get(kind)}
        for number, (kind, _, _) in enumerate(cases)
    ]
    lines = predicted(run, [reply for _, reply, _ in cases], records, "experiment=qa")
    assert [(kind, reply, line["answer"]) for (kind, reply, _), line in zip(cases, lines, strict=True)] == cases


def test_boxes(run):
    box, json_box = "[0.1, 0.2, 0.5, 0.6]", '{"bbox_2d": [0.1, 0.2, 0.5, 0.6]}'
    unfinished = (box, f"{box} and [0.5, 0.", f"One is at {box}. Another is at", f"[{json_box},", f"<answer>{box}")
    counts = dict.fromkeys((*unfinished, "None", "No finding", "I would say [] if", f"{box}\n{box}\n"))
    counts |= dict.fromkeys((f"<answer>{box}</answer> It", f"```json\n[{json_box}]\n```\nIt", f"{box}. It is"), 1)
    counts |= dict.fromkeys(("[]", "None.\n", "<answer>None</answer> as"), 0)
    put(Path("a.png"))
    records = [{"image": "a.png", "phrase": f"case {number}. Here"} for number in range(len(counts))]
    lines = predicted(run, list(counts), records, "experiment=grounding")
    assert {line["reply"]: None if line["boxes"] is None else len(line["boxes"]) for line in lines} == counts


@pytest.mark.parametrize(("reply", "choice"), [("<answer>CIN I", None), ("<answer>CIN II</answer> as", "CIN II")])
def test_classes(run, reply, choice):
    put(Path("a.png"))
    [line] = predicted(run, [reply], [{"image": "a.png"}], "experiment=comparative", "--classes", "CIN I,CIN II")
    assert line["class"] == choice


def test_reports(run):
    put(Path("a.png"))
    reply = "<findings>Clear.</findings><thinking>So.</thinking><impression>Pneumonia"
    [line] = predicted(run, [reply], [{"image": "a.png"}], "experiment=report")
    assert (line["findings"], line["impression"], line["readable"]) == ("Clear.", None, False)


def test_diagnoses(run, medrl):
    cases = [("Diagnosis: hepatitis", None), ("Diagnosis: hepatitis\n", "Hepatitis")]
    cases += [("<answer>Diagnosis: hepatitis B</answer>", "Hepatitis B")]
    patients = [
        {"exp_sxs": {f"case {number}": 1}, "imp_sxs": {}, "label": diagnosis or "Hepatitis"}
        for number, (_, diagnosis) in enumerate(cases)
    ]
    Path("test.json").write_text(json.dumps(patients))
    assert medrl("data", "symptoms", "--data_path", "test.json", "--output_dir", "out")[0] == 0
    Path("prompts").mkdir()
    Path("prompts/doctor.jinja").write_text("Diagnose.")
    settings = ("experiment=symptoms", "env.max_questions=0", "env.prompts=prompts", "run_dir=run")
    run("eval", [reply for reply, _ in cases], "data.val_files=out/test.parquet", *settings)
    lines = sorted(read_lines(Path("run/interactions.jsonl")), key=lambda line: line["diagnosis"] or "")
    assert [line["diagnosis"] for line in lines] == [diagnosis for _, diagnosis in cases]
