import pytest
import torch
from transfer_queue import KVBatchMeta

from verl_ext.trainer import credit


@pytest.fixture
def assign(monkeypatch):
    """Each row is a role, a kind of game, a case and a reward. Gives the parts that veRL got, and our advantages."""

    def call(rows, estimator, running):
        keys, estimated, written = list("abcdefgh"[: len(rows)]), [], {}
        tags = [{"role": role, "game": game, "case": case, "peers": role} for role, game, case, _ in rows]
        rewards = {key: torch.tensor([0, 0, float(row[3])]) for key, row in zip(keys, rows, strict=True)}
        batch = KVBatchMeta([*keys, "p"], [*tags, tags[0] | {"is_padding": True}], "train")

        def get(wanted, _, fields):
            return {
                fields[0]: torch.stack([rewards[k] if "rm_" in fields[0] else torch.tensor([1, 0, 1]) for k in wanted])
            }

        def put(wanted, _, fields):
            written.update(zip(wanted, (row.tolist() for row in fields["advantages"].unbind()), strict=True))

        def estimate(part):
            estimated.append("".join(part.keys))
            return KVBatchMeta(part.keys, part.tags, "train", ["advantages"])

        monkeypatch.setattr(credit.tq, "kv_batch_get", get)
        monkeypatch.setattr(credit.tq, "kv_batch_put", put)
        assert credit.assign_credit(batch, estimator, estimate, running).keys == batch.keys
        return estimated, written

    return call


def test_roles_are_estimated_apart_and_a_group_of_one_gets_no_advantage(assign):
    rows = [
        ("doctor", "", 1, 1),
        ("doctor", "", 1, 2),
        ("critic", "", 1, 3),
        ("critic", "", 1, 4),
        ("doctor", "", 2, 5),
    ]
    assert assign(rows, "grpo", credit.RunningBaselines(0.95, {})) == (["abep", "cd"], {"e": [0, 0, 0]})


def test_a_games_lone_chat_is_judged_by_earlier_steps_alone(assign):
    running = credit.RunningBaselines(0.75, {"assessor/real": 0.5})
    rows = [("injector", "error", 1, 1), ("injector", "error", 2, -2), ("assessor", "real", 3, -1)]
    estimated, written = assign(rows, "reinforce_plus_plus", running)
    assert (estimated[-1], written) == ("ab", {"c": [-1.5, 0, -1.5]})
    assert running.values == {"assessor/real": 0.75 * 0.5 - 0.25, "injector/error": 0.25 * -0.5}


def test_a_kind_of_game_with_equal_rewards_teaches_nothing(assign):
    rows = [("assessor", game, case, 1) for case, game in enumerate(["error", "error", "real", "real"])]
    rows.append(("assessor", "real", 5, -1))
    _, written = assign(rows, "reinforce_plus_plus", credit.RunningBaselines(0.95, {}))
    assert written == {"a": [0, 0, 0], "b": [0, 0, 0]}


def test_the_parts_metrics_are_pooled_by_their_rows():
    parts = [(1, {"kl": 4.0, "gap_max": 1.0, "gap_min": 1.0}), (3, {"kl": 0.0, "gap_max": 2.0, "gap_min": 2.0})]
    assert credit.pooled(parts) == {"kl": 1.0, "gap_max": 2.0, "gap_min": 1.0}
