"""Custom rewards in veRL's and CURV's shapes, those that ask a judge, and their trial before a start."""

import json
from pathlib import Path

import pytest

from tests.images import rows
from verl_ext.runs.run_folder import read_lines

CODE = """
import asyncio, json

def record(**given):
    with open("calls.jsonl", "a") as file:
        print(json.dumps(given), file=file)

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    record(source=data_source, reply=solution_str, truth=ground_truth, info=extra_info)
    extra_info.clear()
    return {"score": 2, "acc": True, "pred": "text", "spread": float("nan")}

def short_form(solution_str, ground_truth, bonus):
    return bonus

class Curv:
    def __init__(self, bonus):
        self.bonus = bonus
    def __call__(self, prompt, response, ground_truth):
        record(prompt=prompt, reply=response, truth=ground_truth)
        return self.bonus

def misspelt(case, chat):
    return len(case.diagnosis)

def of_the_episode(case, chat):
    record(turns=len(chat.messages))
    return chat.rewards["invalid"]

def no_score(solution_str):
    return {"reward": 1}

def needs_more(solution_str, tokenizer):
    return 1

async def graded(case, chat, judge):
    return float(await judge(chat.messages[-1].content, system="Grade it."))

async def insistent(case, chat, judge):
    for _ in range(3):
        try:
            return float(await judge(chat.messages[-1].content))
        except Exception:
            pass

def needs_a_diagnosis(solution_str):
    return len(solution_str.split("Diagnosis:")[1]) > 0

class WithClient:
    loop = None
    async def __call__(self, case, chat):
        self.loop = self.loop or asyncio.get_running_loop()
        return self.loop is asyncio.get_running_loop()

def blocking(case, chat, judge):
    return 0
"""
OWN = "env.custom_rewards.own"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(CODE)


def rewards():
    chats = (chat for line in read_lines(Path("run/interactions.jsonl")) for chat in line["chats"])
    return {chat["rewards"].get("own") for chat in chats if chat["kind"] == "policy"}


@pytest.fixture
def evaluate(medrl, api):
    """One case, against a policy and a judge that always give the same reply."""
    api.answer = lambda body: {"m": "Diagnosis: Flu", "grader": "7"}[body["model"]]

    def call(task, *more):
        medrl("data", "sample", "--task", task, "--cases", 10, "--output_dir", "d")
        policy = (f"policy.url={api.url}", "policy.model=m")
        given = ("data.val_files=d/val.parquet", "run_dir=run")
        return medrl("eval", f"experiment={task}", *policy, *given, *more)

    return call


def test_verls_function_gets_the_rows_columns_and_its_other_numbers_are_metrics(evaluate):
    status, printed = evaluate("symptoms", f"{OWN}={{function:mine.py:compute_score,weight:0.5}}")
    assert status == 0, printed
    [row], calls = rows(Path("d"), "val"), read_lines(Path("calls.jsonl"))
    wanted = {"source": row["data_source"], "truth": row["reward_model"]["ground_truth"], "info": row["extra_info"]}
    assert calls[:2] == [wanted | {"reply": reply} for reply in ("I do not know.", "Diagnosis: Flu")]
    assert calls[-1]["info"] == row["extra_info"], "a function that empties its argument spoils no later call"
    metrics = json.loads(Path("run/summary.json").read_text())["metrics"]
    assert (rewards(), {name: each["mean"] for name, each in metrics.items() if "own_" in name}) == (
        {1},
        {"own_acc": 1},
    )


def test_a_function_may_leave_out_some_of_verls_arguments_and_take_options(evaluate):
    evaluate("symptoms", f"{OWN}={{function:mine.py:short_form,options:{{bonus:3}}}}")
    assert rewards() == {3}


def test_curvs_class_gets_the_request_the_reply_and_the_reference_report(evaluate):
    status, printed = evaluate("report", f"{OWN}={{function:mine.py:Curv,options:{{bonus:4}}}}")
    assert status == 0, printed
    [line], [row] = read_lines(Path("run/interactions.jsonl")), rows(Path("d"), "val")
    request, truth = line["chats"][0]["turns"][-2]["content"], row["reward_model"]["ground_truth"]
    assert read_lines(Path("calls.jsonl"))[1] == {"prompt": request, "reply": "Diagnosis: Flu", "truth": truth}
    assert rewards() == {4}


def test_a_reward_asks_its_judge_in_a_chat_that_is_logged(evaluate, api):
    judge = f'+roles.grader={{kind:api,url:"{api.url}",model:grader}}'
    status, printed = evaluate("symptoms", f"{OWN}={{function:mine.py:graded,judge:grader}}", judge)
    assert (status, rewards()) == (0, {7}), printed
    asked = read_lines(Path("run/interactions.jsonl"))[0]["chats"][-1]
    assert (asked["role"], [turn["content"] for turn in asked["turns"]]) == (
        "grader",
        ["Grade it.", "Diagnosis: Flu", "7"],
    )


UNREACHED = '+roles.grader={kind:api,url:"http://127.0.0.1:1/v1",model:m}'
CHECK_EVAL = ("check", "--eval", "policy.url=http://127.0.0.1:1/v1", "policy.model=m")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ([f"{OWN}.function=mine.py:misspelt"], "has no attribute 'diagnosis'"),
        ([f"{OWN}.function=mine.py:no_score"], "gave a dict, and no number or dict with a score"),
        ([f"{OWN}.function=mine.py:needs_more"], "'tokenizer'"),
        ([f"{OWN}.function=mine.py:graded"], "'judge'"),
        ([f"{OWN}={{function:mine.py:graded,judge:grader}}"], "Set +roles.grader.kind to served or api"),
        ([f"{OWN}={{function:mine.py:graded,judge:doctor}}"], "Set +roles.doctor.kind to served or api"),
        ([f"{OWN}={{function:mine.py:graded,judge:grader}}", "+roles.grader.kind=scripted"], "to served or api"),
        ([f"{OWN}={{function:mine.py:blocking,judge:grader}}", UNREACHED], "must be `async`"),
    ],
)
def test_the_check_names_what_is_wrong_with_a_reward(medrl, settings, complaint):
    status, printed = medrl(*CHECK_EVAL, "experiment=symptoms", *settings)
    assert (status, complaint in printed) == (2, True), printed


def test_the_check_of_a_training_run_calls_a_reward_too(medrl, tiny_model):
    status, printed = medrl("check", "experiment=symptoms", f"model={tiny_model}", f"{OWN}.function=mine.py:misspelt")
    assert (status, "env.custom_rewards.own fails on case" in printed) == (2, True), printed


@pytest.mark.parametrize("command", ["train", "eval", "audit", "play"])
def test_every_command_refuses_a_broken_reward_before_it_starts(medrl, api, tiny_model, command):
    policy = {"train": [f"model={tiny_model}"], "eval": [f"policy.url={api.url}", "policy.model=m"]}.get(command, [])
    status, printed = medrl(command, "experiment=symptoms", "run_dir=run", *policy, f"{OWN}.function=mine.py:misspelt")
    assert (status, "env.custom_rewards.own fails on case" in printed) == (2, True), printed
    assert (api.bodies, list(Path().glob("run/*.jsonl"))) == ([], [])


def test_a_reward_that_fails_only_on_the_trials_reply_is_a_warning_in_a_run_and_fails_the_check(evaluate, medrl):
    reward = f"{OWN}.function=mine.py:needs_a_diagnosis"
    assert "Warning: env.custom_rewards.own fails on case" in evaluate("symptoms", reward)[1]
    assert (rewards(), medrl(*CHECK_EVAL, "experiment=symptoms", reward)[0]) == ({1}, 2)


def test_the_trial_asks_no_judge_even_for_a_reward_that_asks_again(evaluate, api):
    judge = f'+roles.grader={{kind:api,url:"{api.url}",model:grader}}'
    status, printed = evaluate("symptoms", f"{OWN}={{function:mine.py:insistent,judge:grader}}", judge)
    assert (status, rewards(), "fails on case" in printed) == (0, {7}, False), printed
    assert "I do not know." not in json.dumps(api.bodies)


WARD = """
from envs.core import Case, Env, Message, Strategy

class Ward(Env[Case]):
    ability, roles, case_type = "ward", ("doctor", "nurse"), Case
    opening = lambda self, case: [Message("user", "?")]
    sample_cases = lambda self: [Case(id=n, patient=n) for n in range(20)]
    strategies = lambda self, train: [Strategy("oracle", "oracle", lambda cue: "Flu")]

    async def play(self, case, episode):
        await episode.chat("doctor").ask((await episode.chat("nurse").ask("Pulse?")).text)

def pulse(case, chat):
    print("the patient's secret" if "know" in chat.messages[0].content else "")
    return int(chat.messages[0].content)
"""


def test_a_reward_that_reads_a_frozen_models_reply_is_not_refused_and_its_trial_prints_nothing(medrl, api):
    Path("ward.py").write_text(WARD)
    api.answer, server = lambda _: "7", f'url:"{api.url}",model:m'
    players = f"+roles={{doctor:{{kind:policy}},nurse:{{kind:api,{server}}}}}", f"policy={{{server}}}"
    status, printed = medrl("eval", "env.name=ward.py:Ward", *players, f"{OWN}.function=ward.py:pulse", "run_dir=run")
    assert (status, rewards(), "secret" in printed) == (0, {7}, False), printed


def test_an_async_reward_keeps_its_event_loop_after_the_trial(evaluate):
    evaluate("symptoms", f"{OWN}.function=mine.py:WithClient")
    assert rewards() == {1}


def test_the_check_calls_a_reward_once_for_each_task_of_a_mix(medrl):
    status, printed = medrl(*CHECK_EVAL, "env.tasks={symptoms:1,selfplay:1}", f"{OWN}.function=mine.py:compute_score")
    assert status == 0, printed
    assert [type(call["truth"]) for call in read_lines(Path("calls.jsonl"))] == [str, dict]


def test_the_check_gives_a_reward_a_whole_episode_with_the_tasks_own_rewards(medrl):
    status, printed = medrl(*CHECK_EVAL, "experiment=symptoms", f"{OWN}.function=mine.py:of_the_episode")
    assert (status, read_lines(Path("calls.jsonl"))) == (0, [{"turns": 1 + 2 * 6}]), printed


def test_a_referee_that_an_evaluation_would_not_need_stays_as_a_rewards_judge(evaluate, api):
    referee = f'roles.referee={{kind:api,url:"{api.url}",model:grader}}'
    status, printed = evaluate("selfplay", f"{OWN}={{function:mine.py:graded,judge:referee}}", referee)
    assert (status, rewards()) == (0, {7}), printed


def test_the_check_asks_no_judge_and_the_audit_has_no_script_for_one(medrl):
    settings = ("experiment=symptoms", f"{OWN}={{function:mine.py:graded,judge:grader}}", UNREACHED)
    assert medrl(*CHECK_EVAL, *settings)[0] == 0
    status, printed = medrl("audit", *settings)
    assert (status, "Add --with_models" in printed) == (2, True), printed
