"""Self-play through the real trainer, with a tiny model that has learned a few replies by heart."""

import json
from statistics import fmean

import pytest
import torch

from envs.selfplay.replies import TaskPrompts
from tests import tiny
from tests.verl_ext.stack.runs import HERE, Run
from tests.verl_ext.stack.selfplay_model import prepare, tokens
from verl_ext.runs.run_folder import read_lines

pytestmark = pytest.mark.stack


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    usual = (*prepare(tmp_path_factory.mktemp("players")), f"env.name={HERE / 'spied.py'}:Spied")
    return lambda home, *overrides: Run(home, "train", *usual, *overrides).succeeded()


@pytest.fixture(scope="module")
def run(start, tmp_path_factory):
    return start(tmp_path_factory.mktemp("selfplay"), "trainer.total_training_steps=2")


def trained(run, step=1):
    """The step's episodes, each with the rows that its chats became."""
    rows = [row for row in read_lines(run.folder.parent / "rows.jsonl") if row["global_steps"] == step]
    rows.sort(key=lambda row: (row["case"], row["session"]))  # The trainer places cases by their length.
    for episode in run.episodes:
        if (episode["split"], episode["step"]) == ("train", step):
            chats = [chat for chat in episode["chats"] if chat["kind"] == "policy"]
            own, rows = rows[: len(chats)], rows[len(chats) :]
            assert [(row["role"], row["reward"]) for row in own] == [
                (chat["role"], pytest.approx(sum(chat["rewards"].values()))) for chat in chats
            ]
            yield episode, own
    assert not rows


def test_the_winner_and_the_loser_of_a_game_get_advantages_of_opposite_signs(run):
    games = [(e, *rows[-2:]) for e, rows in trained(run) if e["game"] != "real" and e["assessor_won"] is not None]
    assert len({(episode["game"], episode["injector_won"]) for episode, *_ in games}) == 4
    for episode, injector, assessor in games:
        winner, loser = (injector, assessor) if episode["injector_won"] else (assessor, injector)
        assert winner["advantage"] > 0 > loser["advantage"]


def test_each_role_and_kind_of_game_is_normalised_by_itself(run):
    rows = [row for _, own in trained(run) for row in own]
    cells = {(row["role"], row["game"]) for row in rows}
    assert len(cells) == 5
    for cell in cells:
        own = [row for row in rows if (row["role"], row["game"]) == cell]
        rewards = torch.tensor([row["reward"] for row in own])
        per_token = rewards.repeat_interleave(torch.tensor([len(tiny.tokenizer().encode(r["reply"])) for r in own]))
        expected = (rewards - per_token.mean()) / per_token.std()
        assert [row["advantage"] for row in own] == pytest.approx(expected.tolist(), abs=0.03)


def test_the_assessors_tokens_hold_the_note_and_nothing_else_of_the_injector(run):
    games = [(e, *rows[-2:]) for e, rows in trained(run) if e["game"] != "real" and e["assessor_won"] is not None]
    assert sum("secret plan" in injector["reply"] for _, injector, _ in games) > 10
    for episode, _, assessor in games:
        note = "\n".join(f"{n}: {sentence}" for n, sentence in enumerate(episode["injector_note"].split("\n")))
        briefing = {"role": "system", "content": TaskPrompts().briefing["assessor"]}
        assert assessor["prompt"] == tokens([briefing, {"role": "user", "content": note}])


def test_a_rejected_attempt_is_trained_against_and_never_assessed(run):
    rejected = []
    for episode, rows in trained(run):
        reasons = [attempt["reason"] for attempt in episode.get("vcf_attempts", ())]
        rejected += [row for row, reason in zip(rows, reasons, strict=False) if reason]
        assert len(rows) - len(reasons) == (episode["assessor_won"] is not None)
        assert episode["injector_note"] != episode["original_note"]
    assert len(rejected) > 3
    assert {(row["role"], row["reward"], row["advantage"] < -0.5) for row in rejected} == {("injector", -1.5, True)}


def test_the_logs_have_the_published_fields_and_validation_picks_the_checkpoint(run):
    assert {name for episode in run.episodes for name in episode if all(name in e for e in run.episodes)} >= {
        *("round", "original_note", "injector_note", "assessor_prediction", "ground_truth"),
        *("reward", "vcf_passed", "injector_won", "assessor_won"),
    }
    line = read_lines(run.folder / "metrics.jsonl")[1]
    episodes = [episode for episode, _ in trained(run)]
    assert (line["round"], line["loss"]) == (1, line["actor/loss"])
    assert line["mean_reward"] == pytest.approx(fmean(episode["reward"] for episode in episodes))
    for role in ("injector", "assessor"):
        assert line[f"{role}_win_rate"] == fmean(e[f"{role}_won"] for e in episodes if e[f"{role}_won"] is not None)
    assert line["vcf_acceptance_rate"] == fmean(not a["reason"] for e in episodes for a in e.get("vcf_attempts", ()))
    progress = json.loads((run.folder / "checkpoints/global_step_2/progress.json").read_text())
    assert progress["best_score"] == run.series("val/balanced_accuracy")[-1]
    assert (run.folder / "checkpoints/global_step_2/actor/lora_train_meta.json").exists()
    assert min(run.series("actor/grad_norm")) > 0


def test_under_grpo_a_lone_chat_meets_a_running_baseline_that_survives_a_restart(start, tmp_path):
    settings = ("algo=grpo", "rollout.n_agent=2", "baseline_decay=0.5")
    start(tmp_path, *settings, "trainer.total_training_steps=1")
    run = start(tmp_path, *settings, "trainer.total_training_steps=2")
    assert "Resuming after step 1" in run.console
    earlier = [row for _, own in trained(run) for row in own]
    by_note = {}
    for episode, rows in trained(run, step=2):
        if rows[-1]["role"] == "assessor":
            by_note.setdefault((episode["case"], str(rows[-1]["prompt"])), []).append(rows[-1])
    assert {len(group) for group in by_note.values()} == {1, 2}
    for first, *other in by_note.values():
        if other:
            assert first["advantage"] == pytest.approx(-other[0]["advantage"], abs=1e-5)
        else:
            rewards = [row["reward"] for row in earlier if (row["role"], row["game"]) == ("assessor", first["game"])]
            assert first["advantage"] == pytest.approx(first["reward"] - 0.5 * fmean(rewards), abs=1e-5)


def test_the_injector_alone_trains_against_a_served_assessor_under_a_users_filter(start, tmp_path):
    (tmp_path / "mine.py").write_text("def check(_, edited):\n    return 'mine' if 'prescribed' in edited else None")
    run = start(
        tmp_path, "roles.assessor.kind=served", "env.vcf.filters=mine.py:check", "trainer.total_training_steps=1"
    )
    assert {row["role"] for _, rows in trained(run) for row in rows} == {"injector"}
    assert {chat["kind"] for e in run.episodes for chat in e["chats"] if chat["role"] == "assessor"} == {"served"}
    assert run.series("rejection_counts_by_reason")[0]["mine"] > 10
    assert run.series("val/injector_win_rate")
