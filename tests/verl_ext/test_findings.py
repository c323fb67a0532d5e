"""What is said of a result: its interval, which runs are pooled, and the faults of its training."""

import json
from pathlib import Path

import pytest

from verl_ext.reporting import variants
from verl_ext.reporting.bootstrap import interval
from verl_ext.reporting.faults import training_faults
from verl_ext.reporting.systems import read_systems
from verl_ext.reporting.tables import with_interval
from verl_ext.runs.run_folder import append_lines

POLICY = "actor_rollout_ref.model.path"


def stored(folder, lines=(), command="train", lr=1e-5, seed=0, n=8, val="v", model="base", kept=1, **more):
    folder.mkdir(parents=True)
    config = {
        "seed": seed,
        "best_by": "reward",
        "env": {"name": "consultation"},
        "roles": {},
        "algorithm": {"adv_estimator": "grpo"},
        "data": {"train_files": [f"train-{val}"], "val_files": [val], "seed": seed},
        "actor_rollout_ref": {"model": {"path": str(model)}, "actor": {"optim": {"lr": lr}}, "rollout": {"n": n}},
    }
    config |= more
    prints = {"data.train_files": f"t{val}", "data.val_files": val, POLICY: f"of {model}"}
    described = {"format_version": 1, "command": command, "fingerprints": prints, "models": {POLICY: str(model)}}
    for name, content in {"config.yaml": config, "run.json": described, "summary.json": {"step": kept}}.items():
        (folder / name).write_text(json.dumps(content).replace("e-05", ".0e-05"))
    episode = {"case": "a", "patient": "a", "group": None, "rollout": 0, "status": "scored", "reward": 1, "metrics": {}}
    append_lines(
        folder / "interactions.jsonl",
        [episode | {"stop": "x", "chats": []} | ({"step": 1} if command == "train" else {})],
    )
    append_lines(folder / "metrics.jsonl", lines)
    return folder


@pytest.mark.parametrize("values", [[0] * 6, [1] * 200, [0.7], [0, 1]])
def test_a_result_that_cannot_show_its_doubt_has_no_interval(values):
    found = interval(values, list(map(str, range(len(values)))))
    assert (found["low"], found["high"]) == (None, None) and with_interval(found).endswith("(no interval)")
    assert with_interval({"mean": 0.0, "low": 0.0, "high": 0.0}) == "0.000 (no interval)"


def test_a_sweep_is_pooled_over_its_seeds_and_not_over_its_rates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, (lr, seed) in enumerate([(1e-5, 0), (1e-5, 1), (3e-5, 0), (3e-5, 1)]):
        stored(Path("sweep", str(number)), lr=lr, seed=seed)
    found = {each.name: [run.folder.name for run in each.runs] for each in read_systems("sweep")}
    assert found == {"sweep lr=1e-05": ["0", "1"], "sweep lr=3e-05": ["2", "3"]}
    assert [each.name for each in read_systems("sweep/0,sweep/2")] == ["lr=1e-05", "lr=3e-05"]


def test_folds_have_models_of_their_own_and_one_fold_has_one(tmp_path):
    folds = [stored(tmp_path / fold, val=fold, model=f"warm-{fold}") for fold in "ab"]
    assert variants.differing(folds) == [{}, {}]
    rivals = [stored(tmp_path / name, model=name) for name in ("small", "large")]
    assert variants.differing(rivals) == [{"model": "small"}, {"model": "large"}]


def test_a_length_that_follows_from_a_fold_is_no_setting_and_an_added_key_is_one(tmp_path):
    def pair(name, **second):
        first = {"trainer": {"total_training_steps": 20}}
        return variants.differing(
            [stored(tmp_path / f"{name}0", **first), stored(tmp_path / f"{name}1", **first | second)]
        )

    assert pair("a", val="w", trainer={"total_training_steps": 21}) == [{}, {}]
    assert variants.name_of(pair("b", trainer={"total_training_steps": 21})[1]) == "total_training_steps=21"
    assert variants.name_of(pair("c", critic={"model": {"override_config": {"own": 1}}})[1]) == "own=1"


def test_a_start_that_was_scored_otherwise_is_no_yardstick(tmp_path):
    run = stored(tmp_path / "run", validated(2, 3, 1))
    forced = {"resumed": [{"step": 1, "forced": ["env.rewards.diagnosis was 5.0, and is now 1.0."]}]}
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | forced))
    [fault] = training_faults(run)
    assert fault.startswith("The scoring was changed after step 1") and fault.endswith("env.rewards.diagnosis.")


def test_evaluations_are_known_by_how_their_models_were_trained(tmp_path):
    def evaluated(name, **settings):
        weights = stored(tmp_path / name, **settings) / "checkpoints/global_step_1/actor"
        return stored(tmp_path / f"test-{name}", command="eval", model=weights)

    runs = [evaluated("a"), evaluated("b", seed=1), evaluated("c", lr=3e-5)]
    assert list(map(variants.name_of, variants.differing(runs))) == ["lr=1e-05", "lr=1e-05", "lr=3e-05"]


def steps(rewards, **figures):
    return [{"step": n, "train/reward": each, "actor/grad_norm": 1} | figures for n, each in enumerate(rewards, 1)]


def validated(*scores):
    return [{"step": step, "val/reward": score} for step, score in enumerate(scores)]


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (validated(1, 2, 3), []),
        (validated(2, 3, 1), ["ended below its start: validation reward was 2.000 before training, and 1.000 after"]),
        (validated(2, 1), ["ended below its start", "model of step 1 is worse than the one that training began"]),
        (steps([5, 4, 5, 4, 3, 3, 3, 3, 1, 2, 1, 2]), ["training reward was 4.500 in its first 4 steps, and 1.500"]),
        (steps([5, 1, 5, 1, 3, 3, 3, 3, 1, 4, 1, 4]), []),
        (steps([2] * 5, **{"train/flat_groups": 1}), ["Collapse: from step 1 to 5"]),
        (steps([2] * 4, **{"train/flat_groups": 1}), []),
        (steps([2], **{"actor/grad_norm": None}), ["The run diverged"]),
    ],
)
def test_a_runs_faults_are_named(tmp_path, lines, said):
    faults = training_faults(stored(tmp_path / "run", lines))
    assert len(faults) == len(said) and all(part in fault for part, fault in zip(said, faults, strict=True)), faults


def test_single_rollouts_are_no_collapse(tmp_path):
    assert training_faults(stored(tmp_path / "run", steps([2] * 9, **{"train/flat_groups": 1}), n=1)) == []
