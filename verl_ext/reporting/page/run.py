"""All that a page shows of one run. Its episodes are read once, and few of them are kept."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from envs.core import Env, Outcome
from envs.core.errors import UserError
from envs.core.registry import built_in_or_plain
from verl_ext.evaluation.comparison import differences, over_cases
from verl_ext.evaluation.ledger import read_episodes
from verl_ext.evaluation.summary import scored
from verl_ext.reporting.page import episodes
from verl_ext.reporting.page.curves import read_curves, section_of
from verl_ext.reporting.page.pictures import Thumbnails
from verl_ext.reporting.run_folder import BASELINES, INTERACTIONS, METRICS, SUMMARY, read_config, read_run

_MAX_FOR_CORPUS_INTERVALS = 1000


def describe_run(folder: Path, name: str, count: int, budget: int) -> dict[str, Any]:
    """With a `count` of 0 it holds nothing of any case."""
    if not (folder / "run.json").exists():
        raise UserError(f"{folder} is no run's folder: it has no run.json.")
    described, config, summary = read_run(folder), read_config(folder), _summary(folder)
    curves, widest = read_curves(folder / METRICS) if (folder / METRICS).exists() else ({}, 1)
    notes = [f"A point of a curve is the mean of up to {widest} steps."] * (widest > 1)

    index, validations, offset = episodes.Index(), defaultdict[int, list[Outcome]](list), 0
    for raw, line in _episodes(folder / INTERACTIONS):
        index.add(line, offset)
        offset += len(raw)
        if line.get("split") == "val" and line.get("step", -1) in (0, summary.get("step")):
            validations[line["step"]].append(Outcome.from_json(line))
    thumbnails = Thumbnails(folder, config["data"], described.get("data", {}))
    shown = episodes.sample(folder / INTERACTIONS, index, count, budget, thumbnails) if count and len(index) else []
    if count and len(shown) < len(index):
        notes.append(
            f"{len(shown):,} of its {len(index):,} episodes are shown. They are drawn at random from each split and "
            "stop reason in turn, so rare endings are over-represented. Curves and tables count all."
        )
    change = _change(validations, summary, config["env"]["name"], notes)
    baselines = summary.get("baselines", {})
    for strategy, parts in _baseline_parts(folder / BASELINES).items():
        unearned = {figure: 0.0 for figure in curves if figure.startswith("reward/")}
        baselines[strategy] = unearned | baselines.get(strategy, {}) | parts
    return {
        "name": name,
        "facts": _facts(described, config, summary, len(index)) | ({} if count else {"model": None}),
        "notes": [*notes, *thumbnails.notes],
        "curves": {figure: {"section": section_of(figure), **splits} for figure, splits in curves.items()},
        "baselines": baselines,
        "step": summary.get("step"),
        "metrics": summary.get("metrics", {}),
        **change,
        "episodes": shown,
        "images": {key: thumbnails.urls[key] for episode in shown for key in episode.get("images", ())},
    }


def _summary(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / SUMMARY).read_text())) if (folder / SUMMARY).exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{folder / SUMMARY} is damaged.") from error


def _episodes(file: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    return ((raw, line) for raw, line in (read_episodes(file) if file.exists() else ()) if line)


def _facts(described: dict[str, Any], config: dict[str, Any], summary: dict[str, Any], count: int) -> dict[str, Any]:
    """Without folders, which can name a patient or a hospital."""
    command, models = described["command"], described.get("models", {})
    policy = next((model for key, model in models.items() if not key.startswith("roles.")), config["policy"]["model"])
    facts = {"command": command, "task": config["experiment"] or str(config["env"]["name"]).rpartition(":")[2]}
    facts |= {"model": policy and Path(policy).name, "seed": config["seed"], "started": described.get("started")}
    if command == "train":
        loss = config["actor_rollout_ref"]["actor"]["policy_loss"]["loss_mode"]
        facts["algorithm"] = config["algorithm"]["adv_estimator"] + (f", {loss} loss" if loss != "vanilla" else "")
    if "audit" in summary:
        facts["audit"] = "passed" if summary["audit"]["passed"] else "FAILED"
    return facts | {"episodes": f"{count:,}" if count else None, "failed in the result": summary.get("failed") or None}


def _change(
    validations: dict[int, list[Outcome]], summary: dict[str, Any], env_name: str, notes: list[str]
) -> dict[str, Any]:
    """The validation before training, and the paired difference to that of the run's result."""
    before, after = (scored(validations.get(step, [])) for step in (0, summary.get("step") or -1))
    if not before or not after:
        return {}
    corpus = built_in_or_plain(env_name).summarize
    if len(before) > _MAX_FOR_CORPUS_INTERVALS:
        corpus = Env.summarize
        notes.append("On so many cases, only means are compared before and after. `medrl compare` does the others.")
    gains = {name: found.estimate for name, found in differences(after, before, corpus).items()}
    return {"before": over_cases(before, corpus), "gain": gains}


def _baseline_parts(file: Path) -> dict[str, dict[str, float]]:
    sums: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    counts = Counter[str]()
    for _, line in _episodes(file):
        if line["status"] == "scored":
            counts[line["strategy"]] += 1
            for chat in (chat for chat in line["chats"] if chat["kind"] == "policy"):
                for part, value in chat["rewards"].items():
                    sums[line["strategy"]][f"reward/{part}"] += value
    return {name: {part: total / count for part, total in sums[name].items()} for name, count in counts.items()}
