"""pass@k, the majority vote, and SFT files from the best episodes. The doctor is behind a mock API."""

import json
from collections import Counter
from itertools import combinations
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_builders.loader import load_dialogues
from tests.envs.one_turn import env_of
from tests.images import manifest, rows
from tests.mock_api import said
from verl_ext.reporting.summary import expected_best, majority_correct

pytestmark = pytest.mark.slow

ANSWERS = ["Diagnosis: Asthma", "Diagnosis: Asthma", "Diagnosis: Migraine", "I give up."]


@given(values=st.lists(st.integers(-3, 3), min_size=1, max_size=7), k=st.integers(1, 7))
def test_the_best_of_k_is_the_mean_over_all_choices(values, k):
    k = min(k, len(values))
    assert expected_best(values, k) == pytest.approx(fmean(map(max, combinations(values, k))), abs=1e-9)


def test_a_tie_is_shared_and_an_unreadable_answer_has_no_vote():
    assert majority_correct([("a", True), ("b", False), (None, False), (None, False)]) == 0.5
    assert majority_correct([("a", True), ("b", False), ("b", False)]) == 0
    assert majority_correct([(None, False)]) == 0


@pytest.fixture
def evaluate(api, medrl, tmp_path, monkeypatch):
    """Play each case four times, with one of `ANSWERS` each time."""
    monkeypatch.chdir(tmp_path)
    medrl("data", "sample", "--task", "symptoms", "--cases", 60, "--output_dir", "data")
    api.answer = lambda _: ANSWERS[(len(api.bodies) - 1) % 4]

    def run(split, *more):
        status, printed = medrl(
            *("eval", "experiment=symptoms", "env.max_questions=0", "data.train_files=data/train.parquet"),
            *(f"policy.url={api.url}", "policy.model=doctor", "env.max_concurrent=1", f"split={split}"),
            *("actor_rollout_ref.rollout.val_kwargs={n:4,do_sample:true,temperature:1.0}", f"run_dir={split}", *more),
        )
        assert status == 0, printed
        return Counter(row["reward_model"]["ground_truth"] for row in rows(tmp_path / "data", split))

    return run


def test_an_evaluation_reports_pass_at_k_and_the_majority_vote(evaluate, medrl, tmp_path):
    diseases = evaluate("train")
    asthma, migraine = (diseases[name] / diseases.total() for name in ("Asthma", "Migraine"))
    found = {
        name: each["mean"]
        for name, each in json.loads((tmp_path / "train/summary.json").read_text())["metrics"].items()
    }
    assert asthma and migraine
    assert found["accuracy"] == pytest.approx(asthma / 2 + migraine / 4)
    assert found["pass@2"] == pytest.approx(asthma * 5 / 6 + migraine / 2)
    assert found["pass@4"] == found["best_reward@4"] == pytest.approx(asthma + migraine)
    assert found["majority@4"] == pytest.approx(asthma)
    assert "majority@4" in medrl("compare", "train:blind_guess", "train")[1]


def test_the_right_episodes_become_sft_files_of_their_own_split(evaluate, medrl, tmp_path):
    diseases = evaluate("train")
    evaluate("val")
    status, printed = medrl("data", "episodes", "train", "val", "--per_case", 3, "--output_dir", "best")
    assert status == 0, printed
    built = rows(tmp_path / "best", "sft_train")
    taught = Counter(turn["content"] for row in built for turn in row["messages"] if turn["train"])
    assert taught == {f"Diagnosis: {name}": diseases[name] for name in ("Asthma", "Migraine")}
    originals = {row["extra_info"]["sample_id"]: row for row in rows(tmp_path / "data", "train")}
    for row in built:
        truth = originals[row["extra_info"]["sample_id"]]["reward_model"]["ground_truth"]
        assert row["messages"][-1]["content"] == f"Diagnosis: {truth}"
    assert all(name.startswith("sft_") for name in manifest(tmp_path / "best")["rows"])
    assert len(load_dialogues([str(tmp_path / "best/sft_train.parquet")])) == len(built)

    medrl("data", "episodes", "train", "--keep_wrong", "--min_reward", 0, "--per_case", 3, "--output_dir", "all")
    assert manifest(tmp_path / "all")["rows"] == {"sft_train.parquet": 2 * diseases.total()}


def test_episodes_that_must_not_be_taught_are_refused(evaluate, api, medrl, tmp_path):
    def refusal(run, *options):
        status, printed = medrl("data", "episodes", run, "--output_dir", "best", *options)
        assert status == 2, printed
        return printed

    evaluate("test")
    assert "Only held-out cases were played" in refusal("test", "--keep_wrong")
    medrl("data", "sample", "--task", "symptoms", "--cases", 9, "--output_dir", "other")
    evaluate("val", "data.val_files=other/train.parquet")
    assert "Only held-out cases were played" in refusal("val", "--keep_wrong")
    api.answer = lambda _: said("Diagnosis: Asthma", "length")
    evaluate("train", "token_caps.max_cut_share=1")
    assert "192 dialogues with a reply that the token limit cut" in refusal("train")
    assert "has no episodes" in refusal("data")
    medrl("data", "sample", "--task", "symptoms", "--cases", 61, "--output_dir", "data")
    assert "has moved or changed since the run" in refusal("train")
    assert not (tmp_path / "best").exists()


def test_an_image_tasks_episodes_keep_their_images_and_the_models_own_reply(api, medrl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    medrl("data", "sample", "--task", "grounding", "--cases", 10, "--output_dir", "data")
    api.answer = lambda _: "It is at [0.1, 0.1, 0.9, 0.9]."
    policy = (f"policy.url={api.url}", "policy.model=reader", "split=train", "run_dir=run")
    medrl("eval", "experiment=grounding", "data.train_files=data/train.parquet", *policy)
    status, printed = medrl("data", "episodes", "run", "--keep_wrong", "--output_dir", "best")
    assert status == 0, printed
    images = {row["extra_info"]["sample_id"]: row["images"][0]["bytes"] for row in rows(tmp_path / "data", "train")}
    dialogues = load_dialogues(["best/sft_train.parquet"], env_of("experiment=grounding"))
    assert len(dialogues) == len(images)
    for row, (request, reply) in dialogues:
        assert [picture.read() for picture in request.images] == [images[row.get("extra_info")["sample_id"]]]
        assert reply.content == "It is at [0.1, 0.1, 0.9, 0.9]."


def test_replies_that_earned_nothing_are_not_taught(api, medrl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    api.answer = lambda _: "No idea."
    policy = (f"policy.url={api.url}", "policy.model=reader", "split=train", "data.val_max_samples=3", "run_dir=run")
    medrl("data", "sample", "--task", "grounding", "--cases", 10, "--output_dir", "data")
    medrl("eval", "experiment=grounding", "data.train_files=data/train.parquet", *policy)
    status, printed = medrl("data", "episodes", "run", "--output_dir", "best")
    assert (status, "3 dialogues that earned nothing" in printed) == (2, True), printed
