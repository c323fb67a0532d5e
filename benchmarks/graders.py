"""Measure the default graders of diagnoses, advice, short answers and reports. docs/graders.md has the figures.

The tables in cases/ are model-written and model-labelled, by a model that had not seen the graders. Nothing was tuned
on them: a change that is made for one of their rows needs a new table.
"""

import argparse
import asyncio
import csv
import hashlib
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import pyarrow.parquet as pq
from rapidfuzz import fuzz, process, utils

from benchmarks.learning import HERE, medrl
from envs.consultation.case import ConsultationCase
from envs.consultation.replies import Verdict
from envs.consultation.scoring import score
from rewards.same_disease import same_disease
from verl_ext.cli.checks import load_scorers
from verl_ext.planning.build import make_plan
from verl_ext.planning.roles import scripted_episode
from verl_ext.runs.run_folder import INTERACTIONS, SUMMARY, read_lines, write_json

SOURCES = {"agentclinic": "*.jsonl", "mediq": "*.jsonl", "mtmeddialog": "*.parquet"}
DENIALS = ("Not {}", "No evidence of {}", "{} is ruled out", "{} is unlikely", "It isn't {}.", "{} (excluded)")
SAME_DISEASE = [
    ("Chickenpox", "Varicella"),
    ("Nummular eczema", "Nummular dermatitis"),
    ("Neurofibromatosis type I", "Neurofibromatosis type 1"),
    ("Progressive multifocal encephalopathy", "Progressive multifocal leukoencephalopathy"),
]
"""The data sets have these diseases under two names, as they have others in two spellings. Model-labelled."""


def neighbours(references: Sequence[str]) -> dict[str, Any]:
    """Count the references that are paid for themselves, for a denial, and for the most alike other disease."""

    def disease(name: str) -> str:
        plain = utils.default_process(name.partition(" (")[0].replace("’s", ""))
        return next((pair[0] for pair in SAME_DISEASE if plain in map(utils.default_process, pair)), plain)

    def most_alike(name: str) -> str:
        others = sorted({each for each in references if disease(each) != disease(name)})
        return str(process.extract(name, others, scorer=fuzz.token_sort_ratio, processor=utils.default_process)[0][0])

    return {
        "cases": len(references),
        "references_paid": sum(bool(same_disease(each, each)) for each in references),
        "denials_paid": sum(bool(same_disease(form.format(each), each)) for each in references for form in DENIALS),
        "neighbours_paid": [
            f"{other} for {each}" for each in references if same_disease(other := most_alike(each), each)
        ],
    }


def fingerprint(reference: str) -> str:
    """Return what stands for a data set's reference in cases/rewordings.tsv, which holds none of the data."""
    return hashlib.sha256(" ".join(reference.split()).encode()).hexdigest()[:12]


def _rows(table: Path) -> list[dict[str, str]]:
    with table.open(newline="") as stream:
        return list(csv.DictReader(stream, delimiter="\t", quoting=csv.QUOTE_NONE))


def _agreement(experiment: str, rows: Sequence[dict[str, str]], run: Path) -> dict[str, Any]:
    """Return `medrl agreement`'s figures, and how many right and wrong replies earn how much."""
    (table := run.with_suffix(".jsonl")).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    medrl("agreement", f"experiment={experiment}", "--data_path", table, f"run_dir={run}")
    lines, metrics = list(read_lines(run / INTERACTIONS)), json.loads((run / SUMMARY).read_text())["metrics"]
    right, wrong = ([each["share"] for each in lines if each["labelled_right"] is label] for label in (True, False))
    return {name: metrics[name] for name in ("accuracy", "kappa") if name in metrics} | {
        "right": len(right),
        "right_earning_all": sum(share >= 1 for share in right),
        "right_earning_80%": sum(share >= 0.8 for share in right),
        "right_earning_most": sum(share > 0.5 for share in right),
        "wrong": len(wrong),
        "wrong_earning_over_20%": sum(share > 0.2 for share in wrong),
    }


def verdict_seconds(built: Path, scratch: Path, count: int = 64) -> float:
    """Return the time to grade one verdict of a batch, in which each case gets another case's reference."""
    files = [f"data.val_files={built}/val.parquet", "roles.patient.kind=scripted"]
    plan = make_plan(["experiment=consultation", *files], "audit", scratch)
    cases, scorers = cast(list[ConsultationCase], plan.cases), load_scorers(plan)

    async def graded(case: ConsultationCase, other: ConsultationCase) -> None:
        episode = scripted_episode(plan, plan.env, case, {}, scorers=scorers)
        await score(Verdict(**vars(other.ground_truth)), case, {}, episode, "meaning", (), scorers["entailment"])

    async def timed() -> float:
        await graded(cases[-1], cases[-2])  # The terminologies load.
        began = time.monotonic()
        await asyncio.gather(*map(graded, cases[:count], cases[1:]))
        return (time.monotonic() - began) / count

    return asyncio.run(timed())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="The folder of public data sets.")
    parser.add_argument("--runs", type=Path, default=Path("runs/graders"), help="A new folder for the runs.")
    parser.add_argument("--output", type=Path, default=HERE / "results" / "graders.json")
    options = parser.parse_args()
    options.runs.mkdir(parents=True)
    found, pairs, rewordings = {}, _rows(HERE / "cases/pairs.tsv"), _rows(HERE / "cases/rewordings.tsv")
    tasks = {"diagnosis": "consultation", "recommendation": "consultation", "answer": "qa", "report": "report"}
    for field, experiment in tasks.items():
        found[field] = _agreement(experiment, [row for row in pairs if row["field"] == field], options.runs / field)
    for source, pattern in SOURCES.items():
        built = options.runs / f"{source}-data"
        medrl("data", source, "--data_path", next((options.data / source).glob(pattern)), "--output_dir", built)
        tables = (pq.read_table(built / f"{split}.parquet")["reward_model"] for split in ("train", "val", "test"))
        references = [row["ground_truth"]["diagnosis"] for table in tables for row in table.to_pylist()]
        known = {fingerprint(each): each for each in references}
        own = [
            row | {"reference": known[row["reference"]], "label": "same"}
            for row in rewordings
            if row["source"] == source
        ]
        found[f"{source}_rewordings"] = _agreement("consultation", own, options.runs / source)
        if source != "mtmeddialog":
            found[source] = neighbours(references)
    found["mtmeddialog"] = {
        "verdict_seconds": verdict_seconds(options.runs / "mtmeddialog-data", options.runs / "plan")
    }
    print(json.dumps(found, indent=1))
    write_json(options.output, found)


if __name__ == "__main__":
    main()
