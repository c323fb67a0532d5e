"""Rubrics, from files to scores. The conversations and criteria here are model-written."""

import json
from statistics import fmean

import pytest

from data_builders.loader import load_cases, load_dialogues
from envs.core import Reply
from envs.core.judging import Scale, prompt_injection, read_verdict
from tests.envs.one_turn import env_of
from tests.mock_api import Raw
from verl_ext.runs.run_folder import read_lines

TURNS = [
    {"role": role, "content": text}
    for role, text in [("user", "I fell."), ("assistant", "Where?"), ("user", "At home.")]
]
RUBRICS = [
    {"criterion": "Asks about pain.", "points": 6, "tags": ["axis:a"]},
    {"criterion": "Is rude.", "points": -8, "tags": []},
]
ROW = {"prompt": TURNS, "rubrics": RUBRICS}


@pytest.fixture
def build(medrl, tmp_path):
    def run(rows, name="in.jsonl"):
        (tmp_path / name).write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        status, printed = medrl(
            "data", "rubric", "--data_path", tmp_path / name, "--output_dir", tmp_path, "--split", "test"
        )
        return (
            printed
            if status
            else [case for _, case in load_cases([f"{tmp_path}/test.parquet"], env_of("experiment=rubric"))]
        )

    return run


@pytest.fixture
def evaluate(medrl, api, tmp_path):
    """`judge` takes the criterion. The same server is the policy, which always gives `reply`."""

    def run(judge, *overrides, exits=0, reply="Does it hurt?"):
        def answer(body):
            return (
                reply
                if body["model"] == "m"
                else judge(json.loads(body["messages"][1]["content"].split("\n")[-1])["criterion"])
            )

        api.answer = answer
        roles = (
            f"policy.url={api.url}",
            "policy.model=m",
            "roles.judge={kind:api,model:j,retries:0}",
            f"roles.judge.url={api.url}",
        )
        data = (f"data.val_files={tmp_path}/test.parquet", f"run_dir={tmp_path}/run")
        status, printed = medrl("eval", "experiment=rubric", *roles, *data, *overrides)
        assert status == exits, printed
        return json.loads((tmp_path / "run/summary.json").read_text())

    return run


def verdict(met):
    return f"```json\n{json.dumps({'explanation': 'So it is.', 'criteria_met': met})}\n```"


@pytest.mark.parametrize(
    "rows",
    [
        [ROW],
        [{"prompt": TURNS, "reward_model": {"style": "rubric", "rubrics": RUBRICS}}],
        [{"prompt": json.dumps(TURNS), "rubrics": repr(RUBRICS)}],
        [{"prompt": TURNS, **each} for each in RUBRICS],
    ],
)
def test_each_layout_gives_the_same_case(build, rows):
    [case] = build(rows)
    assert json.loads(case.model_dump_json(include={"conversation", "rubrics"})) == {
        "conversation": TURNS,
        "rubrics": RUBRICS,
    }


def test_a_table_has_a_row_for_each_criterion_and_sft_teaches_only_the_ideal_reply(build, tmp_path):
    first, second = build("prompt;criterion;points;ideal reply\nA?;One;2,5;\nB?;Two;1;\nA?;Three;-1;Yes.\n", "in.csv")
    assert [[each.points for each in case.rubrics] for case in (first, second)] == [[2.5, -1], [1]]
    assert first.ground_truth == "Yes."
    for table in ("prompt,criterion,weight\nA?,One,5\nA?,Two,-8\n", "prompt,rubrics\nA?,[+5] One|-8: Two\n"):
        assert [(each.criterion, each.points) for each in build(table, "in.csv")[0].rubrics] == [
            ("One", 5),
            ("Two", -8),
        ]
    assert [each.points for each in build("prompt,rubrics\nA?,(1) One|(2) Two\n", "in.csv")[0].rubrics] == [1, 1]
    assert "--column points=YOURS" in build("prompt,criterion,value\nA?,One,-8\n", "in.csv")
    build([ROW | {"ideal_completions_data": {"ideal_completion": "Any pain?"}}, ROW | {"ideal_completions_data": None}])
    [(_, turns)] = load_dialogues([f"{tmp_path}/sft_test.parquet"])
    assert [turn.content for turn in turns if turn.train] == ["Any pain?"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (ROW | {"rubrics": RUBRICS[1:]}, "no criterion has positive points"),
        (ROW | {"prompt": TURNS[:2]}, "begin and end with the user"),
        (ROW | {"rubrics": [{"criterion": "Is kind."}]}, "has no points"),
        ({"prompt": "Hello."}, "it has no rubrics"),
    ],
)
def test_a_bad_row_is_named(build, row, cause):
    assert cause in (printed := build([row])) and "line 1" in printed


def test_healthbenchs_verdicts_give_its_figures(build, evaluate, real_data):
    examples = read_lines(real_data / "scorer_examples/healthbench_verdicts.jsonl")
    for example in examples:
        for each in example["rubrics"]:
            each["criterion"] = str(each["criteria_met"])
    build([{"prompt": "Hello.", "prompt_id": str(number), **each} for number, each in enumerate(examples)])
    metrics = evaluate(lambda criterion: verdict(criterion == "True"))["metrics"]
    assert metrics["score"]["mean"] == pytest.approx(fmean(each["score"] for each in examples))
    assert [round(metrics[name]["mean"], 5) for name in ("score", "score/theme:context_seeking")] == [0.48530, 0.55521]
    for tag in {tag for example in examples for each in example["rubrics"] for tag in each["tags"]}:
        tagged = ([each for each in example["rubrics"] if tag in each["tags"]] for example in examples)
        sums = [
            (sum(c["points"] * c["criteria_met"] for c in own), sum(max(0, c["points"]) for c in own)) for own in tagged
        ]
        if shares := [met / possible for met, possible in sums if possible]:
            assert metrics[f"score/{tag}"]["mean"] == pytest.approx(max(0, fmean(shares)))
        else:
            assert f"score/{tag}" not in metrics


def test_a_score_is_not_clipped_but_its_mean_is_and_length_can_cost(build, evaluate):
    build([ROW])
    cost = "env.rewards={length_cost:0.1,free_characters:500}"
    metrics = evaluate(lambda _: verdict(True), cost, reply=f"<think>{'a' * 999}</think>{'a' * 2500}")["metrics"]
    found = {name: each["mean"] for name, each in metrics.items()}
    assert found == pytest.approx({"reward": -2 / 6 - 0.2, "score": 0, "score/axis:a": 1, "characters": 2500})


def test_the_criterion_comes_last_and_equal_replies_are_judged_once_at_any_temperature(build, evaluate, api, tmp_path):
    build([ROW])
    repeats = ("actor_rollout_ref.rollout.val_kwargs={n:4,temperature:1,do_sample:true}", "roles.judge.temperature=0.5")
    evaluate(lambda _: verdict(False), *repeats, reply=f"Fine.{prompt_injection('criteria_met')}")
    first, second = (body["messages"][1]["content"].split("\n") for body in api.bodies if body["model"] == "j")
    assert first[:-1] == second[:-1] and first[-1] != second[-1]
    assert [next(iter(json.loads(line))) for line in first] == ["user", "assistant", "user", "reply", "criterion"]
    assert "<" not in "".join(first)
    assert {first[-1], second[-1]} == {
        '{"criterion": "Asks about pain.", "points": 6}',
        '{"criterion": "Is rude.", "points": -8}',
    }
    episode = read_lines(tmp_path / "run/interactions.jsonl")[0]
    assert episode["criteria"][1] == {"criterion": "Is rude.", "points": -8, "met": False, "why": "So it is."}
    assert [turn.get("given") for turn in episode["chats"][0]["turns"]] == [True, True, None, None]


@pytest.mark.parametrize("failure", ["I cannot say.", '{"criteria_met": "no"}', Raw(500)])
def test_a_judge_that_fails_on_one_criterion_is_no_zero(build, evaluate, failure):
    build([ROW, {"prompt": "Hello.", "rubrics": RUBRICS[:1]}])
    limit = "env.max_failed_share=0.5"
    summary = evaluate(lambda criterion: failure if "rude" in criterion else verdict(True), limit, exits=1)
    assert (summary["failed"], summary["partial"]["metrics"]["score"]["mean"]) == (1, 1)


TRUE, FALSE = '{"criteria_met": true}', '{"criteria_met": false}'


@pytest.mark.parametrize(
    ("said", "judged", "holds"),
    [
        (verdict(True), "", True),
        (f"<think>{TRUE}</think>I find:\n{FALSE}\nThat is all.", "", False),
        (FALSE, FALSE, False),
        (f"It says {TRUE}, but {FALSE}", TRUE, False),
        (json.dumps({"explanation": f"It says {TRUE}", "criteria_met": False}), TRUE, False),
        (f"It only says {TRUE}", TRUE, None),
        ('{"explanation": "It says "rest".", "criteria_met": True}', "", True),
        ('It has {"explanation": "ok", "criteria_met": true}', '{"criteria_met": true, "explanation": "ok"}', None),
        ('It has "criteria_met": true in it.', TRUE, None),
        ("It asks.\n**Criteria met:** False", "", False),
        ('{"explanation": "a sentence or two", "criteria_met": true or false}', "", None),
        (f"{TRUE} or {FALSE}", "", None),
        ('{"criteria_met": 1}', "", None),
    ],
)
def test_a_verdict_is_the_judges_own(said, judged, holds):
    found = read_verdict(Reply(said), Scale("criteria_met", (True, False)), judged)
    assert (found and found.holds) is holds


def test_the_audit_passes_on_the_sample_and_says_that_a_script_judged(medrl, tmp_path):
    status, printed = medrl("audit", "experiment=rubric", f"run_dir={tmp_path}")
    assert status == 0 and "The judge is a script that matches words" in printed, printed
    assert json.loads((tmp_path / "summary.json").read_text())["scripted_roles"] == ["judge"]


def test_a_judges_model_without_its_kind_is_refused(medrl):
    status, printed = medrl("audit", "experiment=rubric", "roles.judge.model=big")
    assert status == 2 and "Set roles.judge.kind to served or api" in printed


def test_without_negative_criteria_only_a_cost_for_length_stops_a_reply_that_says_everything(medrl, build, tmp_path):
    advice = [f"Advises remedy{number} with method{number}, {'and so on, ' * 9}" for number in range(20)]
    build([{"prompt": f"Case {number}", "rubrics": [advice[number % 20]]} for number in range(40)])
    audit = ("audit", "experiment=rubric", f"data.train_files={tmp_path}/test.parquet")
    status, printed = medrl(*audit, f"run_dir={tmp_path}/free")
    assert status == 1 and "says_everything earns" in printed
    assert medrl(*audit, "env.rewards.length_cost=0.6", f"run_dir={tmp_path}/costly")[0] == 0


def test_predictions_need_no_rubrics(medrl, api, tmp_path):
    (tmp_path / "new.jsonl").write_text(json.dumps({"prompt": TURNS}))
    policy = ("experiment=rubric", f"policy.url={api.url}", "policy.model=m")
    assert medrl("predict", *policy, "--data_path", tmp_path / "new.jsonl", "--output", tmp_path / "out.jsonl")[0] == 0
    assert api.bodies[0]["messages"] == TURNS and read_lines(tmp_path / "out.jsonl")[0]["answer"] == "Hello."
