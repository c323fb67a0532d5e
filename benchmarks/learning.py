"""Rerun the learning results on public data, from the raw files to the table: `make results PARTS=symcat SEED=1`.

A part's recipe is a file in benchmarks/recipes. Its runs are kept, so the same command goes on where it stopped.
"""

import argparse
import json
import math
import random
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow.parquet as pq
import yaml

from verl_ext.registry import stored_env_class
from verl_ext.reporting.comparison import differences, over_cases, read_systems
from verl_ext.reporting.tables import Table, with_interval
from verl_ext.runs.run_folder import METRICS, read_lines, write_json

HERE = Path(__file__).parent
RECIPES = HERE / "recipes"
_ROWS_A_GROUP = 32


@dataclass(frozen=True)
class Recipe:
    """The settings are command lines, in which {raw} is the folder of public data and {recipes} that of the recipes."""

    metric: str
    baseline: str
    """The task's baseline that the models are compared with."""
    model: str
    data: str
    """The arguments of `medrl data`."""
    task: str
    """The overrides for every run."""
    sft: str
    rl: str


def read_recipe(file: Path) -> Recipe:
    """Read a recipe. One that `extends` another replaces some of its fields, and with `FIELD+` adds to them."""
    own = yaml.safe_load(file.read_text())
    base = vars(read_recipe(file.with_stem(own.pop("extends")))) if "extends" in own else {}
    for key in [key for key in own if key.endswith("+")]:
        own[key[:-1]] = f"{base[key[:-1]]} {own.pop(key)}"
    return Recipe(**base | own)


def medrl(*arguments: object) -> None:
    words = list(map(str, arguments))
    print(f"\n$ medrl {shlex.join(words)}", flush=True)
    if status := subprocess.run([sys.executable, "-m", "verl_ext", *words], check=False).returncode:
        sys.exit(status)


def step_seconds(run: Path) -> list[float]:
    return [line["timing_s/step"] for line in read_lines(run / METRICS) if "timing_s/step" in line]


def shuffled(file: Path, name: str, seed: int) -> Path:
    """Return a copy of the SFT file in an order of this run's own, so that more SFT does not repeat the warm start."""
    table, copy = pq.read_table(file), file.with_stem(f"{file.stem}_{name}")
    order = random.Random(f"{name} {seed}").sample(range(len(table)), len(table))
    pq.write_table(table.take(order), copy, row_group_size=_ROWS_A_GROUP)
    return copy


def run_part(recipe: Recipe, raw: Path, home: Path, seed: int, split: str) -> dict[str, Any]:
    """Train the warm start, RL and the SFT control, evaluate each on `split`, and return the figures."""

    def words(line: str) -> list[str]:
        return [word.replace("{raw}", str(raw)).replace("{recipes}", str(RECIPES)) for word in shlex.split(line)]

    def sft(name: str, model: object, *more: str) -> None:
        files = (shuffled(data / "sft_train.parquet", name, seed), data / "sft_val.parquet")
        given = (f"model={model}", "data.seed=0", f"data.train_files={files[0]}", f"data.val_files={files[1]}")
        medrl("sft", *task, *words(recipe.sft), *more, *given, f"run_dir={home / name}")

    data, task = home / "data", [*words(recipe.task), f"seed={seed}"]
    train = f"data.train_files={data / 'train.parquet'}"
    medrl("data", *words(recipe.data), "--output_dir", data)
    sft("warm", recipe.model)
    shutil.rmtree(start := home / "warm-start", ignore_errors=True)  # It may be an earlier recipe's.
    medrl("export", home / "warm", start)
    given = (f"model={start}", train, f"data.val_files={data / 'val.parquet'}")
    medrl("train", *task, *words(recipe.rl), *given, f"run_dir={home / 'rl'}")
    steps = math.ceil(sum(step_seconds(home / "rl")) / fmean(step_seconds(home / "warm")))
    sft("more_sft", start, f"trainer.total_training_steps={steps}")
    for name in ("warm", "more_sft", "rl"):
        medrl("eval", *task, f"model={home / name}", train, f"split={split}", f"run_dir={home / f'{split}-{name}'}")
    return figures(recipe, home, split)


def figures(recipe: Recipe, home: Path, split: str) -> dict[str, Any]:
    """Print the part's table, and return each system's score, RL's paired gains, and the minutes of training."""
    places = {"baseline": f"rl:{recipe.baseline}", "warm": "warm", "more_sft": "more_sft", "rl": "rl"}
    systems = {name: read_systems(str(home / f"{split}-{place}"))[0] for name, place in places.items()}
    corpus, metric = stored_env_class(systems["rl"].runs[0].env_name).summarize, recipe.metric
    scores = {name: over_cases(system.outcomes, corpus)[metric] for name, system in systems.items()}
    gains = {
        name: differences(systems["rl"].outcomes, systems[name].outcomes, corpus)[metric].estimate
        for name in places
        if name != "rl"
    }
    minutes = {name: round(sum(step_seconds(home / name)) / 60, 1) for name in places if name != "baseline"}
    rows: list[list[str | float]] = [
        [
            name,
            str(minutes.get(name, "")),
            with_interval(score),
            with_interval(gains[name], "+") if name in gains else "",
        ]
        for name, score in scores.items()
    ]
    header = [f"{home.name}, {split}", "minutes of training", metric, "RL's gain over it, paired"]
    print(f"\n{Table(header, rows).render()}")
    means = {name: score["mean"] for name, score in scores.items()}
    return means | {"gain_low": gains["warm"]["low"], "metric": metric, "gains": gains, "minutes": minutes}


def record(file: Path, part: str, seed: int, found: dict[str, Any]) -> None:
    """Store a part's figures as its latest, and under its seed. Other parts and seeds are kept."""
    results = json.loads(file.read_text()) if file.exists() else {}
    seeds = results.get(part, {}).get("seeds", {}) | {str(seed): found}
    latest = {name: value for name, value in found.items() if not isinstance(value, dict)}
    write_json(file, results | {part: latest | {"seed": seed, "seeds": dict(sorted(seeds.items()))}})


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="Names of recipes. By default all.")
    parser.add_argument("--data", type=Path, required=True, help="The folder of public data sets.")
    parser.add_argument("--seed", type=int, default=1, help="Of the training. The splits never change.")
    parser.add_argument("--split", choices=("val", "test"), default="test", help="Tune on val, which records nothing.")
    parser.add_argument("--recipes", type=Path, default=RECIPES)
    parser.add_argument("--runs", type=Path, default=Path("runs/results"), help="Where the runs are kept.")
    parser.add_argument("--output", type=Path, default=HERE / "results" / "learning.json")
    options = parser.parse_args(arguments)
    files = {file.stem: file for file in sorted(options.recipes.glob("*.yaml"))}
    if unknown := [part for part in options.parts if part not in files]:
        parser.error(f"there is no part {unknown[0]}. There are: {', '.join(files)}")
    for part in options.parts or files:
        home = options.runs.resolve() / f"{part}-seed{options.seed}"
        found = run_part(read_recipe(files[part]), options.data.resolve(), home, options.seed, options.split)
        if options.split == "test":
            record(options.output, part, options.seed, found)


if __name__ == "__main__":
    main()
