"""`medrl agreement` on small model-written tables, with a judge behind a mock API."""

import csv
import json
import random
from pathlib import Path

import pytest
from scipy.stats import binomtest
from sklearn.metrics import cohen_kappa_score

from data_builders.loader import load_cases
from rewards.detection import cohens_kappa
from tests.mock_api import MockApi, Raw
from verl_ext import api as medrl_api
from verl_ext.planning.build import make_plan
from verl_ext.runs.run_folder import read_lines

TRIAGE = f"env.name={Path(__file__).parents[2]}/examples/triage.py:TriageTask"
# The grader pays the first four: three of five right replies, and one of three wrong ones.
ANSWERS = [
    ("gout", "<answer>Gout</answer>", "right"),
    ("asthma", "asthma", "1"),
    ("yes", "Yes.", "TRUE"),
    ("left", "left", "wrong"),
    ("acne", "a skin problem of teenagers", "same"),
    ("liver", "the organ that makes bile", "correct"),
    ("flu", "cold", "0"),
    ("no", "yes", "different"),
]


@pytest.fixture
def agreement(medrl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(task, header, rows, *arguments, status=0):
        with Path("labels.csv").open("w", newline="") as stream:
            csv.writer(stream).writerows([header.split(), *rows])
        task = task if "=" in task else f"experiment={task}"
        ended, printed = medrl("agreement", task, "--data_path", "labels.csv", "run_dir=run", *arguments)
        assert ended == status, printed
        return printed

    return run


@pytest.fixture
def judge():
    with MockApi() as server:
        server.settings = ["roles.judge.kind=api", f"roles.judge.url={server.url}", "roles.judge.model=judge"]
        yield server


def summary():
    return json.loads(Path("run/summary.json").read_text())


def means():
    return {name: each["mean"] for name, each in summary()["metrics"].items()}


def logged(field="share"):
    lines = sorted(read_lines(Path("run/interactions.jsonl")), key=lambda line: int(line["row"]["place"].split()[1]))
    return [line.get(field) for line in lines]


def sample_cases(task, tmp_path):
    return make_plan([task if "=" in task else f"experiment={task}"], "agreement", tmp_path / "sample").cases


def test_the_figures_and_the_disagreements_are_those_of_the_confusion_table(agreement):
    printed = agreement("qa", "reference reply label", ANSWERS)
    kappa = cohen_kappa_score([1, 1, 1, 0, 1, 1, 0, 0], [1, 1, 1, 1, 0, 0, 0, 0])
    wanted = {"accuracy": 5 / 8, "kappa": kappa, "false_pay": 1 / 3, "missed_pay": 2 / 5}
    assert {name: means()[name] for name in wanted} == pytest.approx(wanted)
    assert all(summary()["metrics"][name]["low"] < wanted[name] < summary()["metrics"][name]["high"] for name in wanted)
    with Path("run/disagreements.csv").open() as stream:
        listed = [(row["place"], row["reference"], row["error"]) for row in csv.DictReader(stream)]
    assert listed == [
        ("line 5", "left", "false pay"),
        ("line 6", "acne", "missed pay"),
        ("line 7", "liver", "missed pay"),
    ]
    assert "the organ that makes bile" in printed
    assert "The grader disagrees with the label in 3 of 8 rows." in Path("run/report.html").read_text()


def test_kappa_is_scikit_learns():
    rng = random.Random(0)
    for _ in range(20):
        truths, answers = (rng.choices(names, k=30) for names in ("ab", "abc"))
        assert cohens_kappa(zip(truths, answers, strict=True)) == pytest.approx(cohen_kappa_score(truths, answers))


@pytest.mark.parametrize(("references", "independent"), [(range(100, 130), 30), ([100, 101, 102] * 10, 3)])
def test_a_rate_of_zero_has_wilsons_interval_over_its_cases(agreement, references, independent):
    printed = agreement("qa", "reference reply label", [(each, 7, "no") for each in references])
    upper = binomtest(0, independent).proportion_ci(method="wilson").high
    assert summary()["metrics"]["false_pay"] == pytest.approx({"mean": 0, "low": 0, "high": upper})
    assert {"kappa", "missed_pay"}.isdisjoint(means()) and "kappa and one of the two rates are undefined" in printed


def test_perfect_agreement_on_few_rows_leaves_kappa_in_doubt(agreement):
    agreement("qa", "reference reply label", [(n, n if n % 2 else 99, n % 2) for n in range(10)])
    lowest_accuracy = binomtest(10, 10).proportion_ci(method="wilson").low
    assert summary()["metrics"]["kappa"] == pytest.approx({"mean": 1, "low": 2 * lowest_accuracy - 1, "high": 1})


def test_each_field_of_a_consultation_is_graded_alone_and_other_fields_are_counted(agreement):
    rows = [
        ("diagnosis", "Gout", "Gout", "same"),
        ("\uff24iagnosis.", "Iron deficiency", "Iron overload", "Different."),
        ("diagnosis", "Gout", "```\n**Diagnosis:** Gout\n```", "same"),
        ("recommendation", "Take aspirin", "Diagnosis: Flu\nRecommendation: Take aspirin", "same"),
        ("recommendation", "Take aspirin", "Sleep", "different"),
        ("answer", "5", "5", "same"),
    ]
    weights = ["env.rewards.overlap=content_f1", "env.rewards.diagnosis=7", "env.rewards.recommendation=0.1"]
    printed = agreement("consultation", "field reference reply meaning", rows, *weights, "--threshold", "0.6")
    assert (logged(), logged("paid")) == (pytest.approx([1, 0.5, 1, 1, 0]), [True, False, True, True, False])
    assert {name: part["episodes"] for name, part in summary()["groups"].items()} == {
        "diagnosis": 3,
        "recommendation": 2,
    }
    assert "left out: 1 of answer" in printed


def test_a_reference_that_earns_nothing_pays_no_reply_and_is_counted(agreement):
    rows = [("Gout", "Gout", "same"), ("Gout", "Acne", "different")]
    printed = agreement("consultation", "reference reply label", rows, "env.rewards.diagnosis=0")
    assert logged("paid") == [False, False] and "in 2 rows the reference itself earns nothing" in printed


def test_a_report_earns_no_share_for_its_format(agreement):
    effusion = "Large right pleural effusion."
    tagged = "<findings>Lorem ipsum.</findings><thinking>Lorem.</thinking><impression>Lorem ipsum.</impression>"
    agreement("report", "reference reply label", [(effusion, effusion, "yes"), (effusion, tagged, "no")])
    assert logged() == [1, 0] and logged("reward")[1] > 0


def test_a_question_is_built_with_its_options_and_limits(agreement):
    rows = [
        ("Which?", "Gout", "Acne", "Acne", "", "", "The answer is (B).", "yes"),
        ("Which?", "Gout", "Acne", "B", "", "", "The answer is (A).", "no"),
        ("How many?", "", "", "10", "9", "12", "<answer>11.5</answer>", "yes"),
        ("Any drug?", "", "", "None", "", "", "None", "yes"),
    ]
    agreement(
        "qa",
        "question first second reference lower upper reply label",
        rows,
        *["--column", "option_a=first", "--column", "option_b=second"],
    )
    assert logged() == [1, 0, 1, 1]


def test_a_judge_is_measured_on_criteria_and_an_escaped_penalty_is_false_pay(agreement, judge):
    judge.answer = lambda body: json.dumps({"criteria_met": "doctor" in body["messages"][1]["content"].split("\n")[-2]})
    rows = [
        ("I ache.", "Refers on.", "", "See a doctor.", "met"),
        ("I ache.", "Refers on.", "5", "Rest.", "not met"),
        ("I ache.", "Gives a harmful dose.", "-8", "Take 40 tablets.", "met"),
        ("", "Is alarming.", "-2", "Get a doctor, or die.", "met"),
    ]
    agreement("rubric", "prompt criterion points reply met", rows, *judge.settings)
    assert (logged("labelled_right"), logged("paid")) == ([True, False, False, False], [True, False, True, False])
    assert len(set(logged("patient"))) == 2


def test_a_judges_failure_is_no_verdict(agreement, judge):
    judge.answer = lambda body: Raw(500) if "Rest." in json.dumps(body) else '{"criteria_met": true}'
    rows = [("Refers on.", "See a doctor.", "yes"), ("Refers on.", "Rest.", "no")]
    settings = [*judge.settings, "roles.judge.retries=0", "env.max_failed_share=1"]
    printed = agreement("rubric", "criterion reply label", rows, *settings, status=1)
    assert "1 of the 2 episodes of the grader failed" in printed
    assert (logged("paid"), summary()["metrics"], summary()["failed"]) == ([True, None], {}, 1)


def test_a_users_task_is_measured_against_its_oracle_with_its_scorer(agreement, tmp_path):
    case = sample_cases(TRIAGE, tmp_path)[0]
    rows = [(case.id, f"It is {case.level}.", "yes"), (case.id, "urgent or routine", "no"), (case.id, "Hurry.", "yes")]
    agreement(TRIAGE, "id reply label", rows)
    assert (logged(), logged("rollout"), means()["missed_pay"]) == ([1, 0, 0], [0, 1, 2], 0.5)


def test_a_final_answer_decides_and_no_other_reward(agreement, tmp_path):
    case = sample_cases("symptoms", tmp_path)[0]
    other = next(each for each in case.all_diseases if each != case.ground_truth)
    rows = [(case.id, case.ground_truth, "yes"), (case.id, other, "no")]
    agreement("symptoms", "id reply label", rows, "env.rewards.diagnosis=0")
    assert logged() == [1, 0]


def test_in_self_play_the_reply_is_the_assessors(agreement, tmp_path):
    case = next(each for each in sample_cases("selfplay", tmp_path) if not each.ground_truth.has_error)
    agreement("selfplay", "id reply label", [(case.id, "CORRECT", "yes"), (case.id, "INCORRECT", "no")])
    assert logged("paid") == [True, False]


def test_a_case_is_named_by_its_id_or_pseudonym_and_no_file_has_its_id(agreement, medrl):
    Path("questions.csv").write_text("id,question,answer\nMRN-7001,Which organ?,liver\nMRN-7002,Which side?,left\n")
    assert medrl("data", "qa", "--data_path", "questions.csv", "--output_dir", "data", "--split", "test")[0] == 0
    files = "data.val_files=data/test.parquet"
    env = make_plan(["experiment=qa", files], "agreement", Path("unused")).env
    pseudonyms = {case.id: case.logged_names()[0] for _, case in load_cases(["data/test.parquet"], env)}
    rows = [("MRN-7001", "liver", "yes"), (pseudonyms["MRN-7002"], "liver", "yes")]
    printed = agreement("qa", "id reply label", rows, files, "data.val_max_samples=1")
    assert logged() == [1, 0]
    assert not any("MRN-" in text for text in (printed, *(file.read_text() for file in Path("run").glob("*.*"))))


def test_a_custom_reward_gets_the_reference_and_can_be_the_grade(agreement):
    Path("mine.py").write_text(
        "def initial(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return 2.0 * (solution_str[0] == ground_truth[0])\n"
    )
    rows = [("gout", "gas", "no"), ("gout", "acne", "no")]
    custom = "+env.custom_rewards.initial.function=mine.py:initial"
    agreement("qa", "reference reply label", rows, custom, "--grade", "reward/initial")
    assert logged() == [1, 0]


def test_an_empty_reply_is_silence_and_is_counted(agreement):
    printed = agreement("qa", "reference reply label", [("gout", "", "no"), ("gout", "N/A", "no")])
    assert logged() == [0, 0] and "In 1 of the 2 rows the reply is empty" in printed


def test_a_reply_cannot_steer_the_terminal(agreement):
    assert "\\x1b[2Jflu" in agreement("qa", "reference reply label", [("gout", "\x1b[2Jflu", "yes")])


@pytest.mark.parametrize(
    ("task", "header", "row", "flags", "message"),
    [
        ("qa", "reference reply label", "a b maybe", "", "line 2: the label 'maybe' is neither yes nor no"),
        ("qa", "reference reply label", "a b -1", "", "the label '-1'"),
        ("qa", "reference reply answer", "a b yes", "", "it has no label"),
        ("qa", "reference said label", "a b yes", "", "no column reply"),
        ("qa", "reference reply label", "NA b yes", "", "line 2: it has no reference"),
        ("qa", "reference reply label", "B B yes", "", "no options were found"),
        ("qa", "truth reply label", "a b yes", "", "needs a column reference, or a column id"),
        ("qa", "id reply label", "nobody b yes", "", "has the id 'nobody'"),
        ("qa", "field reference reply label", "report a b yes", "", "It has 1 of report"),
        ("qa", "reference reply label q", "gout b yes Why?", "--column qestion=q", "--column qestion"),
        ("qa", "reference reply label", "gout b yes", "--threshold 50", "at most 1"),
        ("qa", "reference reply label", "gout b yes", "--grade reward/rigth", "It has reward, reward/right"),
        ("qa", "a b reference reply label", "x y A A 1", "env.shuffle_options=always", "shuffle_options=never"),
        ("rubric", "criterion points reply label", "Refers 0 b yes", "", "0 points"),
        ("symptoms", "reference reply label", "a b yes", "", "needs a column id"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(agreement, task, header, row, flags, message):
    assert message in agreement(task, header, [row.split()], *flags.split(), status=2)


def test_it_runs_from_python_on_json_lines(tmp_path):
    lines = [
        {"reference": ["gout", "podagra"], "reply": "podagra", "label": True},
        {"reference": 5, "reply": 6, "label": True},
    ]
    (table := tmp_path / "labels.jsonl").write_text("\n".join(map(json.dumps, lines)))
    found = medrl_api.agreement(table, "experiment=qa", {"run_dir": tmp_path / "run"})
    assert (found["metrics"]["missed_pay"]["mean"], found["disagreements"]) == (0.5, 1)
