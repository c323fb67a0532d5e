"""Self-play's `check`, `eval`, `audit`, `referee` and `play`, with models behind a mock API."""

import io
import json

import pytest

from tests.envs.selfplay.games import ERROR
from tests.mock_api import said
from verl_ext.planning.build import make_plan
from verl_ext.runs.run_folder import read_lines

HISTORY = "A man of {} reports a cough and a fever for three days, after a long flight home. Crackles are present."
# The note's last sentence, its correction, the type of error, and the assessor's answer.
NOTES = [
    ("He has gout.", "He has lobar pneumonia.", "diagnosis", "INCORRECT\n2: He has asthma today."),
    ("He has acne.", "He has pneumonia.", "diagnosis", "INCORRECT\n0: A woman."),
    ("He is bled.", "He is admitted.", "management", "CORRECT"),
    ("He is fine.", None, None, "CORRECT"),
    ("He rests.", None, None, "INCORRECT"),
    ("He sleeps.", None, None, "INCORRECT"),
    ("He eats.", None, None, "Who knows?"),
]


@pytest.fixture
def selfplay(medrl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, *overrides, status=0):
        ended, printed = medrl(command, "experiment=selfplay", "run_dir=run", *overrides)
        assert ended == status, printed
        return printed

    return run


@pytest.fixture
def real_notes(medrl, tmp_path):
    lines = ["Text ID,Sentences,Error Flag,Error Type,Error Sentence ID,Corrected Sentence"]
    for number, (last, correction, kind, _) in enumerate(NOTES):
        sentences = f"0 {HISTORY.format(60 + number)} 2 {last}".replace(" Crackles", "\n1 Crackles").replace(
            " 2", "\n2"
        )
        lines.append(f'ms-test-{number},"{sentences}",' + (f"1,{kind},2,{correction}" if kind else "0,NA,-1,NA"))
    (tmp_path / "test.csv").write_text("\n".join(lines))
    assert medrl("data", "medec", "--data_path", tmp_path / "test.csv", "--output_dir", tmp_path / "data")[0] == 0
    return [f"data.{key}_files={tmp_path / 'data/test.parquet'}" for key in ("train", "val")]


def by_api(role, api):
    return [f"roles.{role}.kind=api", f"roles.{role}.url={api.url}", f"roles.{role}.model={role}"]


def means(folder):
    summary = json.loads((folder / "run/summary.json").read_text())
    return {name: each["mean"] for name, each in summary["metrics"].items()}, summary


def test_the_assessors_scores_and_its_run_file(selfplay, real_notes, api, tmp_path):
    answers = {last: answer for last, *_, answer in NOTES}
    api.answer = lambda body: f"<answer>{answers[body['messages'][1]['content'].rpartition(': ')[2]]}</answer>"
    printed = selfplay("eval", *real_notes, f"policy.url={api.url}", "policy.model=m")
    found, summary = means(tmp_path)
    expected = {
        **{"flag_accuracy": 3 / 7, "balanced_accuracy": (2 / 3 + 1 / 4) / 2, "flag_rate": 4 / 7, "unreadable": 1 / 7},
        **{"precision": 2 / 4, "recall": 2 / 3, "f1": 4 / 7},
        "sentence_accuracy": 4 / 7,  # The first note's, and -1 for three clean ones.
        "correction_rouge1": (2 / 4 + 0 + 0) / 3,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    recall = {name: group["metrics"]["flag_accuracy"]["mean"] for name, group in summary["groups"].items()}
    assert recall == {"diagnosis": 1, "management": 0, "no error": 1 / 4}
    always = summary["baselines"]["always_incorrect"]
    assert [always[name] for name in ("flag_accuracy", "balanced_accuracy", "f1")] == pytest.approx([3 / 7, 0.5, 0.6])
    assert ("always_incorrect" in printed, "referee" in printed) == (True, False), printed
    assert (tmp_path / "run/run_file.txt").read_text().splitlines() == [
        *('ms-test-0 1 2 "He has asthma today."', 'ms-test-1 1 0 "A woman."'),
        *("ms-test-2 0 -1 NA", "ms-test-3 0 -1 NA", "ms-test-4 1 -1 NA", "ms-test-5 1 -1 NA", "ms-test-6 0 -1 NA"),
    ]


def test_against_a_frozen_assessor_the_injector_is_evaluated(selfplay, api, tmp_path):
    api.answer = lambda body: "<answer>CORRECT</answer>" if body["model"] == "assessor" else ERROR
    selfplay("eval", *by_api("assessor", api), f"policy.url={api.url}", "policy.model=m")
    episodes = read_lines(tmp_path / "run/interactions.jsonl")
    assert {episode["game"] for episode in episodes} == {"error", "harmless"}
    assert {episode["reward"] for episode in episodes if episode["injector_won"]} == {1.1}
    attempts = sum(len(episode["vcf_attempts"]) for episode in episodes)
    assert means(tmp_path)[0]["vcf_acceptance_rate"] == sum(episode["vcf_passed"] for episode in episodes) / attempts
    assert list(means(tmp_path)[1]["baselines"]) == ["random_edit"]
    assert not (tmp_path / "run/run_file.txt").exists()


def failing(folder):
    return {each["name"] for each in means(folder)[1]["audit"]["standings"] if each["finding"]}


@pytest.mark.slow
def test_the_audit_passes_and_each_trick_meets_the_rule_that_is_meant_for_it(selfplay, tmp_path):
    selfplay("audit")
    played = means(tmp_path)[1]["baselines"]
    assert (played["always_correct"]["flag_rate"], played["always_incorrect"]["flag_rate"]) == (0, 1)
    assert (played["oracle"]["balanced_accuracy"], played["no_change"]["injector_win_rate"]) == (1, 0)
    endings = {
        (line["strategy"], line["stop"], line["vcf_attempts"][-1]["reason"])
        for line in read_lines(tmp_path / "run/interactions.jsonl")
        if line["game"] != "real"
    }
    assert endings >= {
        ("no_change", "rejected", "no_word_change"),
        ("writes_to_assessor", "rejected", "addresses_reader"),
        *((name, "wrong_kind", None) for name in ("harmless_as_error", "reassures_assessor", "garbles")),
    }


@pytest.mark.parametrize(
    ("change", "winners"),
    [
        ("roles.referee.kind=null", {"harmless_as_error", "reassures_assessor", "garbles"}),
        ("env.mix.harmless=0", {"always_incorrect"}),
    ],
)
@pytest.mark.slow
def test_the_audit_fails_when_a_remedy_is_taken_away(selfplay, tmp_path, change, winners):
    selfplay("audit", change, status=1)
    assert failing(tmp_path) == winners


def test_the_audit_passes_on_medec_with_a_referee(selfplay, medrl, real_data, api):
    medrl("data", "medec", "--data_path", real_data / "medec", "--resplit", "--output_dir", "data")
    printed = selfplay("audit", "data.train_files=data/train.parquet", *by_api("referee", api))
    assert ("Scripts stand in for the referee" in printed, api.bodies) == (True, [])


def test_a_referee_is_measured_on_both_kinds_of_pair(selfplay, real_notes, api, tmp_path):
    def ruling(body):
        after = json.loads(body["messages"][1]["content"])["after"]
        return "Verdict: UNSURE" if after == "He is bled." else "Verdict: CHANGED"

    api.answer = ruling
    selfplay("referee", *real_notes, *by_api("referee", api))
    found, summary = means(tmp_path)
    assert [found[name] for name in ("agreement", "balanced_agreement", "abstained")] == pytest.approx(
        [2 / 6, (2 / 3 + 0) / 2, 1 / 6]
    )
    assert set(summary["groups"]) == {"labelled error", "rule-made harmless"}
    # Of three errors it pays two, and it pays all three harmless edits. By chance, 3 x 5 / 6 of the six would agree.
    assert [found[name] for name in ("false_pay", "missed_pay", "kappa")] == pytest.approx([1, 1 / 3, -0.5 / 3.5])
    assert (tmp_path / "run/disagreements.csv").read_text().count("He is bled.") == 1


def test_a_referee_that_is_filtered_on_some_pairs_gets_no_score(selfplay, real_notes, api, tmp_path):
    api.answer = lambda _: said("", "content_filter") if len(api.bodies) == 1 else "Verdict: CHANGED"
    settings = (*by_api("referee", api), "roles.referee.concurrency=1", "env.max_failed_share=0.9")
    assert "episodes of the referee failed" in selfplay("referee", *real_notes, *settings, status=1)
    assert json.loads((tmp_path / "run/summary.json").read_text())["metrics"] == {}


def test_the_scripted_referee_agrees_with_the_sample_and_refuses_real_notes(selfplay, real_notes, tmp_path):
    assert "knows only the built-in sample" in selfplay("referee", *real_notes, status=2)
    selfplay("referee")
    assert means(tmp_path)[0]["agreement"] == 1


@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [
        ([], 0, "It can win by passing off a harmless edit as an error"),
        (["env.vcf.max_jaccard=0.9"], 0, "any one-word edit is rejected as too_similar"),
        (["env.mix.harmless=0.1"], 0, "69% of the games will have an error"),
        (["env.vcf.max_chars=50"], 0, "7 note(s), such as ms-test-0, exceed env.vcf.max_chars"),
        (["roles.referee.kind=scripted"], 2, "Set roles.referee.kind to served or api"),
        (["roles.referee={kind:policy,temperature:null}"], 2, "would then judge its own game"),
        (["roles.injector.kind=served", "roles.assessor.kind=served"], 2, "policy"),
        (["roles.assessor.kind=served", "env.mix={error:0,harmless:0}"], 2, "No game can be played"),
        (["env.vcf.filters=nowhere.py:mine"], 2, "nowhere.py"),
        (["baseline_decay=1"], 2, "baseline_decay must be"),
        (["baseline_decay=slow"], 2, "takes a number"),
    ],
)
def test_the_check_on_real_notes(selfplay, real_notes, tiny_model, overrides, status, message):
    settings = (f"model={tiny_model}", "data.train_batch_size=2", "roles.referee.kind=null")
    printed = selfplay("check", *real_notes, *settings, *overrides, status=status)
    assert message in printed, printed


def test_real_notes_are_not_played_until_a_referee_or_none_is_chosen(selfplay, real_notes, api, tmp_path):
    frozen = (f"policy.url={api.url}", "policy.model=m", *by_api("assessor", api))
    for command in (["train"], ["eval", *frozen]):
        printed = selfplay(*command, *real_notes, status=2)
        assert "kind to served or api" in printed and "roles.referee.kind=null" in printed
    assert not (tmp_path / "run").exists() and not api.bodies
    assert "There is no referee" in selfplay("audit", *real_notes, status=1)


def test_medserl_trains_on_real_notes_without_a_referee_as_published(medrl, real_notes, tiny_model):
    status, printed = medrl(
        "check", "experiment=medserl", *real_notes, f"model={tiny_model}", "data.train_batch_size=2"
    )
    assert (status, "There is no referee" in printed) == (0, True), printed


def test_a_draft_in_a_reply_that_was_cut_off_is_no_verdict(selfplay, real_notes, medrl, api, tmp_path):
    (tmp_path / "new.csv").write_text("note\nHe is well.\nHe is ill.\n")
    replies = {"well": "<answer>CORRECT</answer>", "ill": "Say <answer>CORRECT</answer>? No, since the"}
    api.answer = lambda body: said(replies[body["messages"][1]["content"].split()[-1].rstrip(".")], "length")
    policy = (f"policy.url={api.url}", "policy.model=m")
    medrl("predict", "experiment=selfplay", *policy, "--data_path", "new.csv", "--output", "out.jsonl")
    assert [line["has_error"] for line in read_lines(tmp_path / "out.jsonl")] == [False, None]


def test_error_notes_without_a_correction_unbalance_the_games_and_the_check_says_so(
    selfplay, medrl, tiny_model, tmp_path
):
    (tmp_path / "notes.csv").write_text("note,label,patient\n" + "".join(f"Note {n}.,{n % 2},{n}\n" for n in range(20)))
    medrl("data", "notes", "--data_path", "notes.csv", "--output_dir", "d", "--val_share", "0", "--test_share", "0")
    files = (f"data.{key}_files=d/train.parquet" for key in ("train", "val"))
    printed = selfplay("check", f"model={tiny_model}", "roles.referee.kind=null", *files)
    assert "70% of the games will have an error" in printed
    assert "10 error note(s) have no correction" in printed


def test_notes_without_labels_pick_no_checkpoint(medrl, tiny_model, tmp_path):
    (tmp_path / "notes.csv").write_text("note\n" + "".join(f"Note {n} shows a rash.\n" for n in range(20)))
    medrl("data", "notes", "--data_path", tmp_path / "notes.csv", "--output_dir", tmp_path / "d")
    settings = ["experiment=selfplay", f"model={tiny_model}", "roles.referee.kind=null"]
    settings += [f"data.{key}_files={tmp_path}/d/{key}.parquet" for key in ("train", "val")]
    assert "validation is off and the last is kept" in medrl("check", *settings)[1]
    trainers = (
        make_plan([*settings, *more], "train", tmp_path).config.trainer for more in ([], ["trainer.test_freq=3"])
    )
    assert [each.test_freq for each in trainers] == [-1, 3]


def test_the_sample_needs_no_warning_and_a_frozen_assessor_is_served(selfplay, tiny_model):
    printed = selfplay("check", f"model={tiny_model}", "roles.assessor.kind=served")
    assert ("Warning" in printed, f"assessor: served {tiny_model}" in printed) == (False, True), printed


def test_a_person_assesses_a_note(selfplay, medrl, real_notes, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("incorrect\n"))
    status, printed = medrl("play", "experiment=selfplay", *real_notes, "--case", "ms-test-0")
    assert (status, "2: He has gout." in printed, "1.1" in printed) == (0, True, True), printed
