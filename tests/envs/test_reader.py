"""One reader serves every task: a wrong format may cost reward, and never accuracy. The replies are model-written."""

import csv
import json
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.replies import counts
from envs.consultation.replies import Order, Question, Verdict, in_format, read_move
from envs.core import Reply, read_answer, read_choice, read_fields, read_name
from envs.core.tags import tagged
from envs.grounding.replies import read_boxes
from envs.qa.case import Question as QaQuestion
from envs.qa.replies import read_answer as read_qa
from envs.report import replies as report
from envs.selfplay.replies import read_verdict
from rewards.answers import read_number
from tests.mock_api import said
from verl_ext.runs.run_folder import read_lines


def boxes(line):
    return " and ".join(map(str, line["true_boxes"])) or "None"


# Each task has its measure of accuracy, and the right answer to the case in a line of its log.
TASKS = {
    "qa": ("accuracy", lambda line: line["ground_truth"]),
    "consultation": ("diagnosis_accuracy", lambda line: f"Diagnosis: {line['reference']}\nRecommendation: Rest."),
    "symptoms": ("accuracy", lambda line: f"Diagnosis: {line['reference']}"),
    "comparative": ("accuracy", lambda line: line["ground_truth"]),
    "grounding": ("map50", boxes),
    "report": ("rougeL", lambda line: line["reference"]),
    "selfplay": ("flag_accuracy", lambda line: line["ground_truth"]),
}
FORMS = [
    tagged("Hm.", "{}"),
    f"```xml\n{tagged('Hm.', '{}')}\n```",
    "<answer>{}</answer>",
    "<think>Hm.</think>{}",
    "<unused94>thought\nHm.<unused95>{}",
    "{}",
    "```\n{}\n```",
    "**{}**",
    "<|begin_of_box|>{}<|end_of_box|>",
    "Sure, I can help with that.\n\n<answer>{}</answer>\n\nPlease ask if you need more.",
    "I have looked at all of it.\n\n**Answer:** {}\n\nPlease ask if you need more.",
]


def in_parts(answer):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    return said([thought, {"type": "text", "text": answer}])


@pytest.mark.parametrize("task", TASKS)
def test_a_right_answer_is_accurate_in_any_format(medrl, api, tmp_path, task):
    def evaluate(name, *replies):
        api.bodies.clear()
        api.in_turn(*replies)
        rollouts = f"actor_rollout_ref.rollout.val_kwargs={{n:{len(replies)},temperature:1.0}}"
        settings = (f"experiment={task}", "data.val_max_samples=1", f"run_dir={tmp_path / name}", rollouts)
        settings += ("roles.patient.kind=scripted",) * (task == "consultation")
        status, printed = medrl("eval", f"policy.url={api.url}", "policy.model=m", "env.max_concurrent=1", *settings)
        assert status == 0, printed
        return read_lines(tmp_path / name / "interactions.jsonl")

    metric, right_answer = TASKS[task]
    [wrong] = evaluate("wrong", "Pardon?")
    answer = right_answer(wrong)
    forms = FORMS
    if task == "report":  # Its prose can be told from prose around it only by its headings.
        forms = [*FORMS[:-1], "Here is my report.\n\n## Findings\n{}", report.write("{}", "So.", "")]
    lines = evaluate("right", *(form.format(answer) for form in forms), in_parts(answer))
    assert wrong["metrics"][metric] == 0
    assert [line["metrics"][metric] for line in lines] == [1] * (len(forms) + 1)


ORGANS = ["Liver", "Spleen", "Pancreas", "Kidney"]
REVIEW = "A. Liver - makes bile.\nB. Spleen - filters blood.\nC. Pancreas - makes insulin.\nD. Kidney - makes renin."


@pytest.mark.parametrize(
    "text",
    [
        *("Pancreas (C)", "C。", "（C）", "答案：C", "故选C。", "정답: C", "正解はCです。", "Cevap: C", "Réponse : C"),
        *("Die richtige Antwort ist C.", "La respuesta correcta es la C.", "<|begin_of_box|>C<|end_of_box|>"),
        *(r"\[ \text{The answer is (C)} \]", '```json\n{"reasoning": "A is wrong", "final_answer": "C"}\n```'),
        *("So the correct answer is:\n\nThe answer is (C).", "Therefore, the correct answer is:\n\nAnswer: C"),
        *("I'd go with C.", "C is correct.", "It's the pancreas.", "The answer is (C), not (A).", "<answer>C"),
        *(f"{REVIEW}\n\nIn conclusion, option C fits best.", f"The answer is:\n{REVIEW}\n\nSo the best option is C."),
        "Based on the findings, the organ is the **pancreas**.\n\nThe others are less likely:\n* **Liver**: no islets.",
        "The answer is C. A is wrong, since the liver has no islets.",
        "The answer is A. Wait, actually the answer is C.",
        *("This leaves option C.", "The islets are there, making **C** the one."),
        "Let me think. Could it be A? No. It must be C.",
        *("The answer is C. Pancreas is not a filter.", "The answer is C. Actually, the liver is not a gland."),
    ],
)
def test_a_choice_is_read_as_a_person_would_read_it(text):
    assert read_choice(Reply(text), ORGANS) == "C"


@pytest.mark.parametrize(
    "text",
    [
        *(REVIEW, f"The answer is:\n{REVIEW}", "The answer is (C) and (A).", "The answer is (A), (C), or (D)."),
        *("The answer is (C).\nThe answer is (D).", "The answer is (C).\nThe answer is (J).", "答案：A、C"),
        *("The answer is (C).\n\nFinal answer: (D)", "The answer is C. Or D.", "The answer is C/D", "Answer: A C"),
        *("It is not the pancreas.", "I don't think the answer is C.", "C is wrong.", "答案不是C", "Is it C?"),
        *("A patient with these findings would", "The patient needs vitamin C.", "It is liver cancer."),
        *(r"The answer is not \boxed{C}.", r"\boxed{C} or D", "Answer: C vs D", "Answer: C\nA\nB"),
        *("The answer is C. No, it is D.", "The answer is C, though D is equally plausible."),
        *("The answer is C, but that is wrong.", "Answer: C\n\nBut given the renin, the best option is D."),
    ],
)
def test_a_review_a_list_or_a_denial_chooses_nothing(text):
    assert read_choice(Reply(text), ORGANS) is None


def test_real_models_replies_are_read_as_their_publishers_read_them(real_data):
    found = {file.name: counts(file) for file in (real_data / "replies").glob("*.gz")}
    total = sum(found.values(), Counter())
    assert total["as_published"] >= 0.99 * total["one_letter"] > 2500
    assert (total["several"] > 50, total["several_read"]) == (True, 0)
    [medgemma] = (each for name, each in found.items() if name.startswith("dermamnist"))
    assert medgemma["unreadable"] < 0.03 * medgemma["replies"]


def test_a_users_task_says_what_kind_of_answer_it_wants():
    assert read_answer(Reply("<think>Or 3?</think>Adding them up, the answer is $12$."), read_number) == 12
    assert read_answer(Reply("```\nleft\n```")) == "left"
    names = ["hypertension", "eclampsia", "gout"]
    texts = ("It is most likely **gout**.", "It is pulmonary hypertension.", "It is pre-eclampsia.", "Not gout")
    assert [read_name(Reply(text), names) for text in texts] == ["gout", None, None, None]
    fields = read_fields(Reply("Well.\n**Drug:** aspirin\n<dose>81 mg</dose>"), {"drug": "drug", "dose": "dose"})
    assert fields == {"": ["Well."], "drug": ["aspirin"], "dose": ["81 mg"]}


@pytest.mark.parametrize(
    ("text", "move"),
    [
        ("I see.\n\n**Diagnosis:** Gout\n\nThe toe is red.\n\n**Recommendations:**\n- Rest", Verdict("Gout", "Rest")),
        ("Differential diagnosis: gout, sepsis\nFinal Diagnosis: C. difficile", Verdict("C. difficile")),
        ("The most likely diagnosis is gout. My recommendation is to rest.", Verdict("gout.", "to rest.")),
        ("Diagnosis: Gout, which has been ruled out.", Verdict("Gout, which has been ruled out.")),
        ("Diagnosis: Gout\nThe toe is red.\nConfidence: high", Verdict("Gout. The toe is red.")),
        ("Diagnosis: Gout\n\nActually, it is sepsis.", Verdict("Gout\n\nActually, it is sepsis.")),
        ('{"diagnosis": "Gout", "recommendation": "Rest"}', Verdict("Gout", "Rest")),
        ("Diagnosis: Gout\nPseudogout", Verdict("Gout\nPseudogout")),
        ("The diagnosis is unclear.\n\nDo you have a fever?", Question("Do you have a fever?")),
        ("Test: blood count", Order("blood count")),
        *((text, None) for text in ("Diagnosis: Gout\nDiagnosis: Flu", "I doubt it: not the diagnosis: gout", "Gout")),
    ],
)
def test_a_doctors_move_is_read_out_of_its_format(text, move):
    assert (read_move(Reply(text)), in_format(Reply(text))) == (move, False)


def test_a_doctor_who_must_conclude_needs_no_label_but_must_finish():
    assert read_move(Reply("Based on what you said, it is gout."), concluding=True) == Verdict("gout")
    assert read_move(Reply("Gout. He really has flu."), concluding=True) == Verdict("Gout. He really has flu")
    assert read_move(Reply("Hepatitis", cut=True), concluding=True) is None
    assert read_move(Reply("Diagnosis: hepatitis", cut=True)) is None


def test_no_is_a_verdict_only_on_what_was_asked():
    case = QaQuestion(id="q", patient="q", question="Is there fluid in this image?", kind="yes_no", ground_truth="no")
    verdicts = ("No fluid is seen.", "No there is not", "No, I cannot see any.")
    others = ("No image was provided, so I cannot answer.", "No doubt, it is present.", "Answer: No\nActually, yes.")
    assert [read_qa(Reply(text), case) for text in verdicts + others] == ["no"] * 3 + [None] * 3


def test_boxes_verdicts_and_sections_are_read_in_prose():
    assert read_boxes("It is at [1, 2, 3, 4].\n\n**Final answer:** [1, 2, 3, 4]") == [(1, 2, 3, 4)]
    assert read_boxes("<|box_start|>(1,2),(3,4)<|box_end|>") == [(1, 2, 3, 4)]
    texts = ("I looked closely, and there is no evidence of a mass here.", "The mass is not visible.", "No idea.")
    assert [read_boxes(text, "mass") for text in texts] == [[], [], None]
    verdict = read_verdict(Reply("Sentence 1 is CORRECT.\n**Verdict:** Incorrect\n2: He has gout.\n\nI hope it helps."))
    assert (verdict.has_error, verdict.sentence, verdict.correction) == (True, 2, "He has gout.")
    assert read_verdict(Reply("I do not think that the note is correct.")) is None
    text = "Sure.\n**Findings:** No effusion. No edema\n**Impression:** Normal"
    assert report.parse(text) == report.Sections("No effusion. No edema", "", "Normal", well_formed=False)
    assert report.parse(text, cut=True).impression == ""


# A reference, the replies that mean the same, and those that do not.
AMOUNTS = [
    ("5 mg", "5.0 mg|5|0.005 g|The dose is 5 mg.", "5 g|5 mL|5 tablets|5 mg/kg|5 mg or 10 mg|at least 5 mg"),
    ("5", "five|5 points|5 out of 10|about 5", "not 5|more than 5|5 million|5 or more|minus 5|5-6|5^2|5.4"),
    ("7 mg", r"\boxed{7} mg|\boxed{0.007} g|7 (mg)", r"\boxed{7} g|7 (g)|\boxed{7} or 10 mg|7 mg, which is wrong"),
    ("8", "Answer: 8\nThe limit is 9.", "Answer: 8\nWait, it is 9.|Answer: 8\n9|Answer: 8\nAnswer: 9 or 10"),
    ("10", "10.0", "10^9|10**9"),
    ("> 5 cm", "> 5 cm|more than 5 cm|over 50 mm", "5 cm|< 5 cm"),
    ("0.5 g", "500 mg|500 mg (0.5 g)", "500|540 mg"),
    ("22.9", "22.86|22.9 kg/m^2", "23|22.8"),
    ("2.0", "2|2.04", "2.4"),
    ("1000", r"10³|1,000|$1 \times 10^{3}$", "103|1001"),
    ("7.5 x10^9/L", "7.5|7,500/µL", "7.5/L"),
    ("350", "70 x 5 = 350|She weighs 70 kg. The dose is 350 mg.", "It is 300. It is 350."),
]
WORDS = [
    ("lung", "lungs|It is the lung.|The enlarged organ is the lung", "left lung|not the lung|lung or liver"),
    ("left lung", "the left lung|In the left lung. It is dense.", "right lung|lung|Left lung. Right lung."),
    ("liver, spleen", "spleen and liver", "liver|liver or spleen|liver, spleen, and kidney"),
    ("edema", "oedema|The tissue is swollen. Therefore, it is edema.", "no edema|Edema. It could also be pus."),
    ("liver", "Liver, as it has a mass.", "Liver, as well as the spleen|Liver. No, the spleen.|Normal: liver"),
    ("CT", "CT scan|This is a CT image.", "PET scan|scan"),
    ("axial", "Axial plane", "Coronal plane"),
    ("grade 2", "Grade II", "grade \u0130|stage \u0131\u0131"),
    ("ileum", "Organ: ileum", "ileus|ilium"),
    ("left femur fracture", "fractures of the left femur", "fracture of the right femur"),
    ("left to right shunt", "left-to-right shunt", "right to left shunt"),
    ("aspirin 81 mg", "Aspirin 81mg", "aspirin 81 g"),
    ("myocardial infarction", "heart attack|It is an acute MI.", "not a heart attack|heart attack or angina|angina"),
    ("left pneumothorax", "left-sided pneumothorax", "pneumothorax|right pneumothorax"),
    ("basilar artery", "the basilar artery", "distal basilar artery"),
    ("肝脏、脾脏", "脾脏和肝脏。", "肝脏"),
]


@pytest.mark.parametrize(("table", "kind"), [(AMOUNTS + WORDS, ""), (AMOUNTS, "number"), (AMOUNTS, "text")])
def test_short_answers_are_graded_by_meaning(medrl, api, tmp_path, monkeypatch, table, kind):
    monkeypatch.chdir(tmp_path)
    rows = [(truth, each, same) for truth, *both in table for same in (1, 0) for each in both[1 - same].split("|")]
    with Path("in.csv").open("w", newline="", encoding="utf-8") as file:
        cells = ((n, f"Which organ is enlarged in #{n}#?", row[0], kind) for n, row in enumerate(rows))
        csv.writer(file).writerows([("category", "question", "answer", "kind"), *cells])
    status, printed = medrl("data", "qa", "--data_path", "in.csv", "--output_dir", "out", "--split", "test")
    assert status == 0, printed
    api.answer = lambda body: rows[int(json.dumps(body["messages"]).split("#")[1])][1]
    policy = (f"policy.url={api.url}", "policy.model=m")
    status, printed = medrl("eval", "experiment=qa", *policy, "data.val_files=out/test.parquet", "run_dir=run")
    assert status == 0, printed
    graded = {int(line["group"]): line["metrics"]["accuracy"] for line in read_lines(Path("run/interactions.jsonl"))}
    assert [(*row[:2], graded[number]) for number, row in enumerate(rows)] == rows
