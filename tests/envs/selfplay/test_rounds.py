import pytest

from envs.selfplay.metrics import figures, training_warnings
from tests.envs.selfplay.games import CORRECT, ERROR, HARMLESS, INCORRECT, UNCHANGED, environment, game
from verl_ext.runs.run_folder import append_lines
from verl_ext.trainer.run_logger import Rounds

HEALTHY = {
    "vcf_acceptance_rate": 0.8,
    "total_generations": 100,
    "rejection_counts_by_reason": {"malformed": 5, "low_jaccard": 15},
    "flag_rate": 0.5,
    "unreadable": 0.1,
    **{"injector_games": 80, "injector_win_rate": 0.3, "injector_reward": -0.4, "injector_reward_std": 1.0},
    **{"assessor_games": 80, "assessor_win_rate": 0.7, "assessor_reward": 0.5, "assessor_reward_std": 1.0},
}


def test_a_rounds_figures():
    found = figures(
        [
            game("error", [UNCHANGED, ERROR], CORRECT),
            game("harmless", HARMLESS, CORRECT),
            game("error", ["?"] * 3),
            game("real", assessor=INCORRECT),
            game("error", ERROR, referee="Verdict: UNSURE"),
        ]
    )
    assert found["rejection_counts_by_reason"] == {"malformed": 3, "no_word_change": 1}
    expected = {
        **{"total_generations": 7, "total_rejections": 4, "rejection_rate": 4 / 7, "vcf_acceptance_rate": 3 / 7},
        **{"injector_win_rate": 1 / 3, "assessor_win_rate": 1 / 3, "flag_rate": 1 / 3},
        **{"injector_reward": (1.1 - 0.9 - 4 * 1.5) / 6, "assessor_reward": (1.1 - 2 * 0.9) / 3},
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("change", "name", "fix"),
    [
        ({"vcf_acceptance_rate": 0.49}, "acceptance_low", "most as low_jaccard. Warm-start"),
        ({"vcf_acceptance_rate": 0.96}, "acceptance_high", "env.vcf.max_word_edits"),
        ({"injector_reward_std": 0}, "injector_flat", "medrl sft"),
        ({"assessor_reward_std": 0}, "assessor_flat", "temperature"),
        ({"assessor_win_rate": 0.81}, "assessor_wins", "harder notes"),
        ({"flag_rate": 0.95}, "one_verdict", "env.mix"),
        ({"flag_rate": 0.0, "unreadable": 0.9}, "unreadable", "roles.assessor.max_tokens"),
        ({"injector_win_rate": 0.52}, "even", "val/balanced_accuracy"),
    ],
)
def test_each_sign_of_trouble_is_named_with_its_fix(change, name, fix):
    [(found, text)] = training_warnings([HEALTHY | change] * 10).items()
    assert (found, fix in text) == (name, True), text


def test_falling_acceptance_is_named():
    lines = [HEALTHY] * 5 + [HEALTHY | {"vcf_acceptance_rate": 0.6}] * 5
    assert list(training_warnings(lines)) == ["acceptance_falling"]
    assert "from 80% to 60%" in training_warnings(lines)["acceptance_falling"]


def test_a_healthy_run_and_a_handful_of_games_get_no_warning():
    assert training_warnings([HEALTHY] * 30) == {}
    assert training_warnings([figures([game("error", ERROR, INCORRECT)])]) == {}
    assert training_warnings([figures([game("real")])]) == {}


def test_a_warning_is_not_repeated_at_once_and_a_resumed_run_remembers_its_rounds(tmp_path):
    log, lost = tmp_path / "metrics.jsonl", [game("error", [UNCHANGED, UNCHANGED, ERROR], CORRECT)]
    fresh = Rounds(environment(), log)
    assert "accepts only 33%" not in str(fresh.ended(lost, 0.0)[1])  # Three attempts are too few.
    append_lines(log, [{"step": 0, "val/reward": 0}, {"loss": 0.0, **figures(lost * 9)}])
    resumed = Rounds(environment(), log)
    assert "accepts only 33%" in str(resumed.ended(lost, 0.0)[1])
    warned = [number for number in range(2, 30) if "accepts only 33%" in str(resumed.ended(lost * 9, 0.0)[1])]
    assert warned == [21]
