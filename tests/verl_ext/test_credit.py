import torch
from transfer_queue import KVBatchMeta

from verl_ext.trainer import credit


def test_roles_are_estimated_apart_and_a_group_of_one_gets_no_advantage(monkeypatch):
    places = [("doctor", 1, 0), ("doctor", 1, 0), ("critic", 1, 1), ("critic", 1, 1), ("doctor", 2, 0)]
    tags = [{"role": role, "case": case, "peers": peers, "response_len": 3} for role, case, peers in places]
    batch = KVBatchMeta(list("abcdep"), [*tags, tags[0] | {"is_padding": True}], "train")
    estimated, written = [], {}
    monkeypatch.setattr(credit.tq, "kv_batch_put", lambda keys, _, fields: written.update({tuple(keys): fields}))

    def estimate(part):
        estimated.append(part.keys)
        return part

    assert credit.assign_credit(batch, "grpo", estimate).keys == batch.keys
    assert estimated == [list("abep"), list("cd")]
    assert list(written) == [("e",)]
    assert torch.equal(written["e",]["advantages"].values(), torch.zeros(3))
