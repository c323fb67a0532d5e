"""`make results`, from raw files to learning.json, with a tiny model."""

import json
import math
import os
import shlex
import subprocess
import sys
from statistics import fmean

import pytest
import yaml

from benchmarks import learning
from tests.data_builders.test_symptoms import PATIENTS, as_gmd
from tests.verl_ext.stack.runs import isolation, with_forked_workers
from verl_ext.planning.compose import compose_config


@pytest.mark.parametrize("file", sorted(learning.RECIPES.glob("*.yaml")), ids=lambda file: file.stem)
def test_a_recipes_keys_exist(file):
    recipe = learning.read_recipe(file)
    for stage, own in (("sft", recipe.sft), ("train", recipe.rl)):
        assert compose_config(shlex.split(f"{recipe.task} {own}".replace("{recipes}", ".")), stage)[1] == []


def test_a_recipe_replaces_some_fields_of_its_base_and_adds_to_others(tmp_path):
    base = learning.read_recipe(learning.RECIPES / "symcat.yaml")
    (tmp_path / "base.yaml").write_text(yaml.safe_dump(vars(base)))
    (tmp_path / "own.yaml").write_text("{extends: base, data: other, rl+: seed=3}")
    found = learning.read_recipe(tmp_path / "own.yaml")
    assert (found.data, found.rl, found.sft) == ("other", f"{base.rl} seed=3", base.sft)


def test_other_parts_and_seeds_are_kept(tmp_path):
    for part, seed, score in (("a", 1, 0.1), ("b", 1, 0.2), ("a", 2, 0.3)):
        learning.record(tmp_path / "learning.json", part, seed, {"rl": score})
    found = json.loads((tmp_path / "learning.json").read_text())
    assert found["a"] == {"rl": 0.3, "seed": 2, "seeds": {"1": {"rl": 0.1}, "2": {"rl": 0.3}}}
    assert found["b"]["rl"] == 0.2


@pytest.mark.stack
def test_a_part_runs_from_its_raw_files_to_its_figures(tiny_model, tmp_path):
    for split in ("train", "dev", "test"):
        (tmp_path / f"{split}.json").write_text(json.dumps([as_gmd(*each) for each in PATIENTS * 2]))
    recipe = vars(learning.read_recipe(learning.RECIPES / "symcat.yaml")) | {
        "model": str(tiny_model),
        "data": "symptoms --data_path {raw} --max_questions 1",
        "task": "experiment=symptoms hardware=cpu env.max_questions=1 roles.doctor.max_tokens=4 "
        "token_caps.max_cut_share=1",
        "sft": "data.train_batch_size=2 trainer.total_training_steps=2",
        "rl": "data.train_batch_size=2 rollout.n_agent=2 trainer={total_training_steps:1,val_before_train:false}",
    }
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(recipe))
    folders = ("--data", tmp_path, "--recipes", tmp_path, "--runs", tmp_path / "runs", "--output", tmp_path / "out")
    command = [*isolation(), sys.executable, "-m", "benchmarks.learning", *folders]
    subprocess.run(command, cwd=learning.HERE.parent, env=with_forked_workers(os.environ), check=True)
    found = json.loads((tmp_path / "out").read_text())["tiny"]
    assert [found[name] for name in ("baseline", "warm", "more_sft", "rl")] == [1, 0, 0, 0]
    warm, rl, more = (learning.step_seconds(tmp_path / "runs/tiny-seed1" / name) for name in ("warm", "rl", "more_sft"))
    assert len(more) == math.ceil(sum(rl) / fmean(warm))
