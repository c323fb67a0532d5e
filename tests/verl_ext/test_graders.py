"""The consultation's default grader, through the command. The cases are model-written."""

import json
import shutil
from pathlib import Path

import pytest

from verl_ext.planning.build import make_plan
from verl_ext.runs.run_folder import read_config, read_lines

TASK = ("experiment=consultation", "roles.patient.kind=scripted")


@pytest.fixture
def run(medrl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments, status=0):
        ended, printed = medrl(*arguments)
        assert ended == status, printed
        return printed

    return call


def built(run, *references):
    rows = (f"I feel ill for {number} days.,I smoke.,{each}" for number, each in enumerate(references))
    Path("in.csv").write_text("\n".join(["complaint,facts,diagnosis,recommendation", *rows]))
    run("data", "consultation", "--data_path", "in.csv", "--output_dir", "d", "--val_share", "0", "--test_share", "0")
    return "data.train_files=d/train.parquet", "data.val_files=d/train.parquet"


def answering(api, diagnosis, advice=""):
    api.answer = lambda _: (
        f"<think></think><answer>Diagnosis: {diagnosis}{advice and '  Recommendation: '}{advice}</answer>"
    )
    return f"policy.url={api.url}", "policy.model=m", "run_dir=run"


def earned():
    return [line["chats"][0]["rewards"] for line in read_lines(Path("run/interactions.jsonl"))]


def test_names_and_the_sample_need_no_model(run, api):
    assert "Scoring models" not in run("audit", *TASK, "data.val_max_samples=8")
    printed = run("eval", *TASK, *built(run, "Myocardial infarction,"), *answering(api, "heart attack"))
    assert "Scoring models" not in printed and earned() == [{"diagnosis": 5}]


def test_sentences_need_the_model_and_nothing_takes_its_place(run, api):
    printed = run("eval", *TASK, *built(run, "flu,Rest."), *answering(api, "flu"), status=2)
    assert "set env.scorers.entailment.model to its folder" in printed and not api.bodies


def test_a_model_of_something_else_is_refused(run, api, tiny_model):
    model = f"env.scorers.entailment.model={tiny_model}"
    assert "is no model of entailment" in run(
        "eval", *TASK, *built(run, "flu,Rest."), *answering(api, "flu"), model, status=2
    )


def test_sentences_are_graded_by_the_model_in_a_folder(run, api, nli_model):
    files = built(run, "Influenza,Drink plenty of fluids.", "Influenza,Do not drink lots of water.")
    model = f"env.scorers.entailment.model={nli_model}"
    run("eval", *TASK, *files, *answering(api, "flu", "Drink lots of water."), model)
    assert sorted(each["recommendation"] for each in earned()) == [0, 5]


def test_a_run_finds_the_hubs_model_by_its_name_on_another_machine(run, api, nli_model, tmp_path):
    cached = tmp_path / "hub/models--cross-encoder--nli-deberta-v3-xsmall/snapshots/abc"
    cached.parent.mkdir(parents=True)
    cached.mkdir()
    for file in nli_model.iterdir():
        (cached / file.name).symlink_to(file.resolve())
    run(
        "eval",
        *TASK,
        *built(run, "flu,Rest."),
        *answering(api, "flu", "Rest."),
        f"env.scorers.entailment.model={cached}",
    )
    shutil.rmtree(cached)
    assert "The model cross-encoder/nli-deberta-v3-xsmall is no folder" in run("eval", "run_dir=run", status=2)


@pytest.mark.parametrize("advice", ["多喝水，注意休息。", "Bitte trinken Sie viel Wasser und ruhen Sie sich aus."])
def test_sentences_in_another_language_are_refused_with_the_way_out(run, api, advice):
    files, policy = built(run, f"Grippe,{advice}"), answering(api, "Grippe", advice)
    assert "Set env.rewards.overlap=judge" in run("eval", *TASK, *files, *policy, status=2)
    run("eval", *TASK, *files, *policy, "env.rewards.overlap=concise_f1")
    assert earned() == [{"diagnosis": 5, "recommendation": 5}]


@pytest.mark.parametrize(
    "table",
    [
        "name,synonym\n肺炎,Lungenentzündung\n".encode(),
        "Name;Synonyms\r\n肺炎;x | Lungenentzündung\r\n".encode("utf-16"),
    ],
)
def test_a_users_synonyms_are_paid_and_stay_with_the_run(run, api, table):
    Path("names.csv").write_bytes(table)
    run("eval", *TASK, *built(run, "肺炎,"), *answering(api, "Lungenentzündung"), "env.synonyms=names.csv")
    assert earned() == [{"diagnosis": 5}]
    assert read_config(Path("run"))["env"]["synonyms"][0][-1] == "Lungenentzündung"


def test_a_short_answer_may_go_by_a_users_synonym(run):
    Path("labels.csv").write_text("reference,reply,label\nliver,Leber,right\nliver,Milz,wrong\n")
    run("agreement", "experiment=qa", "--data_path", "labels.csv", "env.synonyms=[[Liver,Leber]]", "run_dir=run")
    assert json.loads(Path("run/summary.json").read_text())["metrics"]["accuracy"]["mean"] == 1


def test_a_table_of_synonyms_names_its_bad_row(run):
    Path("names.csv").write_text("name,synonym\nflu,grippe\ngout,\n")
    assert "names.csv, line 3" in run("audit", *TASK, "env.synonyms=names.csv", status=2)


def test_word_overlap_fails_the_audit_for_denials_and_for_synonyms(run):
    audit = ("audit", *TASK, "data.val_max_samples=48")
    run(*audit, "run_dir=meaning")
    run(*audit, "env.rewards.overlap=concise_f1", "run_dir=words", status=1)
    standings = json.loads(Path("words/summary.json").read_text())["audit"]["standings"]
    assert {"denial", "everyday_name"} <= {each["name"] for each in standings if each["finding"]}


@pytest.mark.parametrize(("source", "limit"), [("agentclinic", 3), ("mediq", 2)])
def test_real_diagnoses_pay_no_denial_and_seldom_their_most_alike_neighbour(run, real_data, source, limit, tmp_path):
    from benchmarks.graders import neighbours

    run("data", source, "--data_path", next((real_data / source).glob("*.jsonl")), "--output_dir", "d")
    files = "data.val_files=[d/train.parquet,d/val.parquet,d/test.parquet]"
    cases = make_plan([*TASK, files, "split=val"], "audit", tmp_path).cases
    found = neighbours([case.ground_truth.diagnosis for case in cases])
    assert (found["references_paid"], found["denials_paid"]) == (len(cases), 0)
    assert len(found["neighbours_paid"]) <= limit  # 2% of 161 and of 105.
