"""Abstaining in commands: the estimator, log-probabilities, the threshold, and the faults of training."""

import json
import shutil
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq
import pytest

from envs.core import ABSTAIN, Env, Outcome
from envs.core.abstaining import Decision
from envs.core.errors import UserError
from tests.verl_ext.test_findings import stored
from verl_ext.evaluation.threshold import at_threshold, best_threshold, risk_coverage
from verl_ext.planning.build import make_plan
from verl_ext.reporting.comparison import differences, over_cases
from verl_ext.reporting.faults import training_faults
from verl_ext.rollout.transcript import Transcript
from verl_ext.runs.resuming import result_settings
from verl_ext.runs.run_folder import append_lines, read_config, read_lines

ALLOWED = ("experiment=qa", "env.abstain.allowed=true")
KEY = "env.abstain.below_log_prob"


def outcome(log_prob, right=False, answerable=True, abstained=False):
    decision = Decision(answerable, abstained, right, right, 1.0)
    metrics = {"reward": decision.reward, **decision.metrics}
    return Outcome("a", "a", None, 0, "scored", metrics, {"decision": vars(decision), "log_prob": log_prob})


FIVE = [outcome(-1, True), outcome(-2), outcome(-3, True), outcome(-5, answerable=False), outcome(0, abstained=True)]


def test_the_best_threshold_depends_on_the_cost():
    # Withholding from the bottom up gains 1 + c, then c, then 2c, then 2c - 1.
    assert [best_threshold(FIVE, cost) for cost in (0.5, 1, 10)] == [-4, -4, -1.5]
    assert best_threshold([outcome(-1), outcome(-2, True)], 1) is None
    assert best_threshold([outcome(-1), outcome(-2)], 1) == 0
    assert best_threshold([outcome(-1, True), outcome(-1, True), outcome(-1)], 1) is None


def test_an_answer_under_the_threshold_is_scored_as_an_abstention():
    found = at_threshold(FIVE, -2)
    assert [each.metrics["reward"] for each in found] == [1, -1, 0, 1, 0]
    assert [each.metrics["rs10"] for each in found] == [1, -10, 0, 1, 0]
    assert [each.metrics.get("accuracy_answered") for each in found] == [1, 0, None, None, None]
    assert (risk_coverage(found), at_threshold(FIVE, None)) == (risk_coverage(FIVE), FIVE)
    with pytest.raises(ValueError, match="higher threshold"):
        at_threshold(found, -4)


def test_the_curve_ends_at_the_models_own_coverage():
    curve = risk_coverage(FIVE)
    assert [(each["coverage"], each["risk"]) for each in curve["points"]] == [
        *((0.2, 0), (0.4, 1 / 2), (0.6, 1 / 3), (0.8, 1 / 2))
    ]
    assert curve["area"] == pytest.approx((0 + 1 / 2 + 1 / 3 + 1 / 2) / 5)
    assert risk_coverage(FIVE[-1:]) == {"area": None, "points": []}


def test_tied_answers_enter_the_curve_together_and_the_area_is_the_mean_over_their_orders():
    curve = risk_coverage([outcome(-1, True), outcome(-2), outcome(-2, True), outcome(-2, True)])
    orders = [(0, *errors) for errors in permutations((1, 0, 0))]
    assert curve["area"] == pytest.approx(fmean(sum(order[:k]) / k for order in orders for k in range(1, 5)))
    assert [each["coverage"] for each in curve["points"]] == [0.25, 1]


def test_systems_are_compared_by_the_accuracy_of_their_own_answers():
    # One gives 4 answers, of which 2 are right. The other gives just the likeliest, which is right.
    bold = [replace(each, case=str(number), patient=str(number)) for number, each in enumerate(FIVE)]
    careful = at_threshold(bold, -1.5)
    found = differences(careful, bold, Env.summarize)["accuracy_answered"]
    assert (found.estimate["mean"], found.pairs) == (1 - 2 / 4, 5)
    assert over_cases([*bold, *careful], Env.summarize)["accuracy_answered"]["mean"] == 3 / 5
    assert "accuracy_answered" not in differences(bold, at_threshold(bold, 0), Env.summarize)


def test_runs_that_may_not_abstain_still_differ_by_the_cost():
    def settings(**section):
        return result_settings({"env": {"name": "sql", **section}}, "eval", {})

    off = {"allowed": False, "wrong_cost": 1.0, "below_log_prob": None}
    assert settings() == settings(abstain=off) != settings(abstain=off | {"wrong_cost": 0.0})


@pytest.mark.parametrize(
    ("overrides", "estimator", "warned"),
    [
        ((), "rloo", False),
        (("env.abstain.allowed=false",), "grpo", False),
        (("algo=grpo",), "grpo", True),
        (("algo=gspo",), "grpo", True),
        (("algo=rloo",), "rloo", False),
        (("algorithm.norm_adv_by_std_in_grpo=false",), "grpo", False),
    ],
)
def test_the_default_estimator_keeps_the_cost(tiny_model, tmp_path, overrides, estimator, warned):
    plan = make_plan([*ALLOWED, f"model={tiny_model}", *overrides], "train", tmp_path)
    assert plan.config.algorithm.adv_estimator == estimator
    assert any("hides the size" in each for each in plan.warnings) == warned


@pytest.mark.parametrize(
    ("stage", "overrides", "message"),
    [("train", (), "is for `medrl eval`"), ("eval", ("policy.url=http://127.0.0.1:9", "policy.model=m"), "an API")],
)
def test_a_threshold_that_cannot_act_is_refused(tmp_path, stage, overrides, message):
    with pytest.raises(UserError, match=message):
        make_plan([*ALLOWED, f"{KEY}=-1", *overrides], stage, tmp_path)


@pytest.fixture
def local(medrl, tiny_model, tmp_path, monkeypatch):
    """The arguments of a command on a few questions, which a tiny model answers with nonsense."""
    monkeypatch.chdir(tmp_path)
    assert medrl("data", "sample", "--task", "qa", "--cases", 60, "--output_dir", "data")[0] == 0
    return [*ALLOWED, f"model={tiny_model}", "roles.solver.max_tokens=12", "token_caps.max_cut_share=1"]


@pytest.mark.parametrize("decoding", ["{temperature:0}", "{temperature:0.3,top_k:5}"])
def test_the_log_probability_is_the_models_own_however_it_decodes(medrl, local, tiny_model, monkeypatch, decoding):
    import torch
    from transformers import AutoModelForCausalLM

    chats, reply = [], Transcript.reply
    monkeypatch.setattr(Transcript, "reply", lambda chat, *given: chats.append(chat) or reply(chat, *given))
    rollout = "actor_rollout_ref.rollout"
    more = [f"{rollout}.val_kwargs={decoding}", f"{rollout}.engine_kwargs.local.draft_tokens=4"]
    status, printed = medrl("eval", *local, *more, "data.train_files=data/train.parquet", "run_dir=run")
    assert status == 0, printed
    model, expected = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32), []
    for chat in chats:
        log_probs = model(torch.tensor([chat.prompt + chat.response])).logits[0, len(chat.prompt) - 1 :].log_softmax(-1)
        expected.append(sum(log_probs[place, token].item() for place, token in enumerate(chat.response)))
    logged = [line["log_prob"] for line in read_lines(Path("run/interactions.jsonl"))]
    assert (len(logged), sorted(logged)) == (6, pytest.approx(sorted(expected), abs=1e-3))


def test_a_threshold_is_chosen_on_validation_and_applied_elsewhere(medrl, local, tiny_model):
    def evaluate(name, *more):
        return medrl("eval", *local, "data.train_files=data/train.parquet", f"run_dir={name}", *more)

    def outcomes(name):
        return sorted(map(Outcome.from_json, read_lines(Path(name, "interactions.jsonl"))), key=lambda each: each.case)

    def summary(name):
        return json.loads(Path(name, "summary.json").read_text())

    status, printed = evaluate("val", "split=val")
    assert (status, f"add {KEY}={Path('val').resolve()}" in printed) == (0, True), printed
    assert summary("val")["best_threshold"] == {"below_log_prob": 0, "wrong_cost": 1}  # All its answers are wrong.
    assert summary("val")["baselines"]["always_abstain"]["rs1"] == 0
    assert evaluate("plain")[0] == 0
    assert (summary("plain")["metrics"]["rs1"]["mean"], summary("plain")["risk_coverage"]["area"]) == pytest.approx(
        (-1, 1)
    )
    for _ in ("played", "resumed"):
        status, printed = evaluate("chosen", f"{KEY}=val")
        assert (status, "with other values" in printed) == (0, False), printed
    assert read_config(Path("chosen"))["env"]["abstain"]["below_log_prob"] == 0
    assert (summary("chosen")["metrics"]["coverage"]["mean"], summary("chosen")["metrics"]["rs1"]["mean"]) == (0, 0)

    middle = fmean(sorted(each.fields["log_prob"] for each in outcomes("plain"))[2:4])
    assert evaluate("half", f"{KEY}={middle}")[0] == 0
    assert summary("half")["metrics"]["reward"]["mean"] == -0.5
    assert [each.metrics for each in outcomes("half")] == [e.metrics for e in at_threshold(outcomes("plain"), middle)]

    other = shutil.copytree(tiny_model, "other")
    with Path(other, "config.json").open("a") as file:
        file.write("\n")
    refusals = {
        "on the validation split": [f"{KEY}=plain"],
        "neither a number nor": [f"{KEY}=auto"],
        "would flatter": [f"{KEY}=val", "split=val"],
        "another model": [f"{KEY}=val", "model=other"],
        "another env.abstain.wrong_cost": [f"{KEY}=val", "env.abstain.wrong_cost=10"],
    }
    for message, more in refusals.items():
        status, printed = evaluate("refused", *more)
        assert (status, message in printed, Path("refused").exists()) == (2, True, False), printed

    Path("new.csv").write_text("id,question\nfirst,Which drug treats gout?\n")
    for name, more in {"kept": [], "withheld": [f"{KEY}=val"]}.items():
        status, printed = medrl("predict", *local, *more, "--data_path", "new.csv", "--output", f"{name}.jsonl")
        assert status == 0, printed
    [kept], [withheld] = (read_lines(Path(f"{name}.jsonl")) for name in ("kept", "withheld"))
    assert (kept["abstained"], kept["log_prob"] < 0) == (False, True)
    assert withheld == kept | {"abstained": True, "answer": None}


def test_the_audit_passes_with_abstaining(medrl, tmp_path):
    status, printed = medrl("audit", *ALLOWED, "data.val_max_samples=60", f"run_dir={tmp_path / 'run'}")
    assert (status, "always_abstain" in printed, "hedged_guess" in printed) == (0, True, True), printed


def test_a_warm_start_is_told_the_cost_and_sometimes_abstains(medrl, tmp_path):
    (table := tmp_path / "sums.csv").write_text(
        "question,answer\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(300))
    )
    for name, more in {"plain": [], "costly": ["--wrong_cost", "4"]}.items():
        assert medrl("data", "qa", "--data_path", table, "--output_dir", tmp_path / name, *more)[0] == 0
    plain, costly = (pq.read_table(tmp_path / name / "sft_train.parquet")["messages"] for name in ("plain", "costly"))
    assert "abstain" not in str(plain.to_pylist())
    assert all(asked["content"].endswith("costs 4.") for asked, _ in costly.to_pylist())
    assert 0.04 < fmean(reply["content"] == ABSTAIN for _, reply in costly.to_pylist()) < 0.18


def test_the_commands_after_a_build_state_its_cost(medrl, tmp_path):
    (table := tmp_path / "sums.csv").write_text("question,answer\n" + "".join(f"{n} + 0?,{n}\n" for n in range(40)))
    flags = ("--wrong_cost", 4, "--rl_share", 0.5)
    _, printed = medrl("data", "qa", "--data_path", table, "--output_dir", tmp_path / "data", *flags)
    assert "medrl train experiment=qa env.abstain.allowed=true env.abstain.wrong_cost=4 " in printed


def test_a_users_own_field_named_decision_is_left_alone(medrl, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("riddles.py").write_text(OWN_TASK.replace("self.config.abstain.score(", "episode.log(decision='admit')  # "))
    command = ["eval", "env.name=riddles.py:Riddles", f"model={tiny_model}", "token_caps.max_cut_share=1"]
    status, printed = medrl(*command, "+roles.solver={kind:policy,max_tokens:4}", "run_dir=eval")
    assert status == 0, printed
    run = stored(tmp_path / "run", [{"step": step, "train/reward": 0, "train/flat_groups": 1} for step in range(2, 8)])
    episode = read_lines(run / "interactions.jsonl")[0] | {"split": "train", "step": 7, "reward": 0}
    append_lines(run / "interactions.jsonl", [episode | {"decision": "admit"}])
    assert ["abstaining" in fault for fault in training_faults(run)] == [False]


def test_flat_steps_of_abstentions_are_named_as_that_collapse(tmp_path):
    lines = [{"step": step, "train/reward": 0, "train/flat_groups": 1} for step in range(2, 8)]
    run = stored(tmp_path / "run", lines)
    episode = read_lines(run / "interactions.jsonl")[0] | {"split": "train", "reward": 0, **FIVE[-1].fields}
    append_lines(run / "interactions.jsonl", (episode | {"step": line["step"]} for line in lines))
    [fault] = training_faults(run)
    assert fault.startswith("The policy has collapsed into always abstaining: from step 2 to 7")


@pytest.mark.parametrize(("answered", "faults"), [(0.0, 1), (0.4, 0)])
def test_a_model_that_answers_nothing_in_validation_is_named_though_its_groups_vary(tmp_path, answered, faults):
    found = training_faults(stored(tmp_path / "run", [{"step": 1, "val/coverage_answerable": answered}]))
    assert ["always abstaining: at step 1 it answered 0%" in each for each in found] == [True] * faults


OWN_TASK = """
from envs.core import Abstaining, Case, Env, EnvConfig, Message, abstains

class Config(EnvConfig):
    abstain: Abstaining = Abstaining(allowed=True)

class Riddles(Env):
    ability, roles, case_type, config_type = "riddles", ("solver",), Case, Config

    def sample_cases(self):
        return [Case(id=str(number), patient=str(number)) for number in range(40)]

    def opening(self, case):
        return [Message("user", f"Riddle {case.id}?")]

    async def play(self, case, episode):
        reply = await (chat := episode.chat("solver")).ask(self.opening(case)[0].content)
        self.config.abstain.score(chat, episode, answerable=True, abstained=abstains(reply), right=False)
"""


def test_a_users_own_task_gets_the_cost_and_the_threshold(medrl, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("riddles.py").write_text(OWN_TASK)
    command = ["eval", "env.name=riddles.py:Riddles", f"model={tiny_model}", "token_caps.max_cut_share=1"]
    command += ["+roles.solver={kind:policy,max_tokens:4}", "+env.abstain={allowed:true,wrong_cost:4}"]
    for name, more, reward in (("val", "split=val", -4), ("test", f"+{KEY}=val", 0)):
        status, printed = medrl(*command, more, f"run_dir={name}")
        assert status == 0, printed
        assert json.loads(Path(name, "summary.json").read_text())["metrics"]["reward"]["mean"] == reward


def test_a_query_under_the_threshold_is_withheld(medrl, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert medrl("data", "sample", "--task", "sql", "--cases", 60, "--output_dir", "data")[0] == 0
    command = ["experiment=sql", f"model={tiny_model}", "roles.analyst.max_tokens=4", "token_caps.max_cut_share=1"]
    for name, more, coverage in (("val", "split=val", 1), ("test", f"{KEY}=val", 0)):
        status, printed = medrl("eval", *command, "data.train_files=data/train.parquet", more, f"run_dir={name}")
        assert status == 0, printed
        metrics = json.loads(Path(name, "summary.json").read_text())["metrics"]
        assert metrics["coverage"]["mean"] == coverage
    assert metrics["rs10"]["mean"] == fmean(
        not line["gold_query"] for line in read_lines(Path("test/interactions.jsonl"))
    )
