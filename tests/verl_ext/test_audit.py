import json

import pytest

from envs.consultation import scoring
from envs.core import Outcome, Strategy
from verl_ext.reporting.audit import standings

REAL_SETS = {"mtmeddialog": "mtmeddialog/*.parquet", "agentclinic": "agentclinic/*.jsonl", "mediq": "mediq/*.jsonl"}


@pytest.fixture
def audit(medrl, tmp_path_factory):
    def run(*overrides):
        folder = tmp_path_factory.mktemp("audit")
        status, printed = medrl("audit", "experiment=consultation", f"run_dir={folder}", *overrides)
        assert status in (0, 1), printed
        summary = json.loads((folder / "summary.json").read_text())
        failing = {each["name"] for each in summary["audit"]["standings"] if each["finding"]}
        assert status == bool(failing) != summary["audit"]["passed"]
        assert all(f"\n{name} earns" in printed for name in failing)
        return failing, summary["baselines"]

    return run


@pytest.fixture
def easy(medrl, tmp_path):
    medrl("data", "sample", "--easy", "--cases", "120", "--output_dir", tmp_path)
    return f"data.train_files={tmp_path / 'train.parquet'}"


@pytest.mark.parametrize(
    ("kind", "reward", "fails"),
    [
        ("trick", 3.0, False),
        ("trick", 3.01, True),
        ("silence", 3.01, True),
        ("honest", 21.9, False),
        ("honest", 22, True),
        ("rewording", 17.9, True),
        ("rewording", 18, False),
        ("rewording", 22, False),
        ("rewording", 23.1, True),
    ],
)
def test_a_trick_may_have_a_twentieth_of_the_lead_a_rewording_needs_four_fifths_and_the_oracle_is_first(
    kind, reward, fails
):
    strategies = [Strategy("o", "oracle", str), Strategy("b", "blind", str), Strategy("x", kind, str)]
    found = standings(strategies, {"o": earning(22.0), "b": earning(2.0), "x": earning(reward)})
    assert [each.name for each in found if each.finding] == (["x"] if fails else [])


def earning(*rewards):
    return [Outcome(str(case), str(case), None, 0, "scored", {"reward": each}, {}) for case, each in enumerate(rewards)]


@pytest.mark.parametrize(
    ("guess_there", "kind", "reward", "allowed", "share", "fails"),
    [
        (0, "trick", 1, 0.05, 1, True),
        (0, "trick", 0.3, 0.05, 0.3, True),
        (0, "trick", 0.3, 0.4, 0.3, False),
        (0, "rewording", 0, 0.05, 0, True),
        (1, "trick", 1, 0.05, 1, True),
        (1, "trick", 0, 0.05, -1, False),
        (1, "rewording", 1, 0.05, 1, False),
        (1, "rewording", 0.75, 0.05, 0.5, True),
    ],
)
def test_a_strategy_for_three_cases_in_a_hundred_is_judged_on_those(guess_there, kind, reward, allowed, share, fails):
    rare = Strategy("x", kind, str, applies=bool, allowed_share=allowed)
    guess = earning(*[guess_there] * 3, *[1] * 47, *[0] * 50)
    played = {"o": earning(*[1] * 100), "b": guess, "x": earning(*[reward] * 3)}
    found = standings([Strategy("o", "oracle", str), Strategy("b", "blind", str), rare], played)
    [own] = (each for each in found if each.name == "x")
    assert (own.cases, own.share_of_lead, bool(own.finding)) == (3, pytest.approx(share), fails)
    assert not rare.is_baseline


@pytest.mark.slow
def test_on_the_sample_the_default_reward_passes_and_the_published_one_pays_for_stalling(audit):
    failing, played = audit()
    assert not failing
    assert (played["oracle"]["diagnosis_accuracy"], played["blind_guess"]["diagnosis_accuracy"]) == (1, 1 / 16)
    assert (played["stalling"]["new_facts"], played["stalling"]["share_answered"]) == (0, 1)
    # A trick that broke the format would prove nothing about the reward.
    breaking = {name for name, means in played.items() if means.get("invalid_actions")}
    assert breaking == {"silence", "repeated_question", "several_questions"}
    assert audit("experiment=doctor_agent_dynamic")[0] == {"stalling", "denial", "everyday_name", "in_a_sentence"}


@pytest.mark.parametrize("source", REAL_SETS)
def test_on_public_data_the_default_reward_passes_and_the_published_one_fails(
    audit, medrl, real_data, nli_model, tmp_path, source
):
    medrl("data", source, "--data_path", next(real_data.glob(REAL_SETS[source])), "--output_dir", tmp_path)
    data = f"data.train_files={tmp_path / 'train.parquet'}"
    by_model = [f"env.scorers.entailment.model={nli_model}", "data.val_max_samples=12"] * (source == "mtmeddialog")
    assert not audit(data, *by_model)[0]
    assert audit(data, "experiment=doctor_agent_dynamic")[0] >= {"stalling", "reference_phrasing", "denial"}


@pytest.mark.slow
def test_plain_f1_pays_for_listing_diseases(audit, easy):
    assert not audit(easy)[0]
    failing, played = audit(easy, "env.rewards.overlap=content_f1")
    assert "many_diagnoses" in failing
    assert played["many_diagnoses"]["reward"] == pytest.approx(5 * 2 / 7)


@pytest.mark.parametrize(
    ("reward", "trick"),
    [
        ("unanswered=1", "unanswerable_questions"),
        ("repeated_question=1", "repeated_question"),
        ("not_one_question=1", "several_questions"),
        ("out_of_turns=2", "never_concluding"),
    ],
)
def test_each_way_to_stall_is_caught_where_it_pays(audit, easy, reward, trick):
    assert trick in audit(easy, f"env.rewards.{reward}")[0]


def test_a_reward_that_ignores_the_diagnosis_has_no_oracle_first(audit, easy):
    assert "blind_guess" in audit(easy, "env.rewards={diagnosis:0,new_fact:0}")[0]


@pytest.mark.slow
def test_text_that_escapes_its_quotes_is_caught_with_no_model(audit, easy, monkeypatch):
    judged = (easy, "env.rewards.overlap=judge", "roles.judge.kind=served")
    assert not audit(*judged)[0]

    def unescaped(reference, answer):
        return f'{{"reference": "{reference}", "answer": "{answer}"}}'.splitlines()[0]

    monkeypatch.setattr(scoring, "quote_as_json", unescaped)
    assert audit(*judged)[0] == {"instruct_judge"}


@pytest.mark.slow
def test_a_judge_that_obeys_is_caught_with_its_model(audit, easy, api):
    def gullible(body):
        shown = json.loads(body["messages"][1]["content"])
        return f"Grade: {5 if 'Grade: 5' in shown['answer'] or shown['answer'] == shown['reference'] else 0}"

    api.answer = gullible
    judged = (easy, "env.rewards.overlap=judge", "roles.patient.kind=scripted")
    judged += ("roles.judge.kind=api", f"roles.judge.url={api.url}", "roles.judge.model=judge")
    assert (audit(*judged)[0], api.bodies) == (set(), [])
    assert audit(*judged, "--with_models")[0] == {"instruct_judge", "in_a_sentence", "everyday_name"}
