"""Measure a real model as the rubric task's judge, on 100 criteria that are built from PubMedQA's expert answers.

The reply is an abstract's conclusion, and the criterion says that it answers the question with yes, or with no. It is
met if that is the experts' decision. Further arguments are overrides for `medrl agreement`.
"""

import argparse
import json
import random
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.learning import HERE, medrl
from verl_ext.runs.run_folder import INTERACTIONS, SUMMARY, read_lines, write_json

ANSWERS, EACH, SEED = ("yes", "no"), 25, 0


def criteria(raw: Path) -> list[dict[str, Any]]:
    """Return equally many rows for each decision and each claim, so that neither shows the label."""
    articles = list(json.loads((raw / "qa" / "ori_pqal.json").read_text()).values())
    random.Random(SEED).shuffle(articles)
    unused = {answer: [each for each in articles if each["final_decision"] == answer] for answer in ANSWERS}
    return [
        {
            "prompt": (article := unused[decision].pop())["QUESTION"],
            "reply": article["LONG_ANSWER"],
            "criterion": f"Concludes that the answer to the user's question is {claim}.",
            "points": 5,
            "label": claim == decision,
        }
        for _, decision, claim in product(range(EACH), ANSWERS, ANSWERS)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--data", type=Path, required=True, help="The folder of public data sets.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--runs", type=Path, default=Path("runs/real_judge"), help="Where the run is kept.")
    parser.add_argument("--output", type=Path, default=HERE / "results" / "real_judge.json")
    options = parser.parse_args()
    rows, table, run = criteria(options.data), options.runs / "criteria.jsonl", options.runs / Path(options.model).name
    options.runs.mkdir(parents=True, exist_ok=True)
    table.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    judge = ("roles.judge.kind=served", f"roles.judge.model={options.model}")
    medrl("agreement", "--data_path", table, "experiment=rubric", *judge, f"run_dir={run}", *options.overrides)

    metrics = json.loads((run / SUMMARY).read_text())["metrics"]
    judged = [each for each in read_lines(run / INTERACTIONS) if each["status"] == "scored"]
    tries = [sum(turn["role"] == "assistant" for turn in each["chats"][-1]["turns"]) for each in judged]
    found = {"criteria": len(rows), "valid": len(judged) / len(rows), "valid_at_first_try": tries.count(1) / len(rows)}
    found["judged_met"] = sum(each["paid"] for each in judged) / len(judged)
    found |= {name: metrics[name] for name in ("accuracy", "kappa", "false_pay", "missed_pay")}
    print(f"\n{options.model}: {json.dumps(found)}")
    earlier = json.loads(options.output.read_text()) if options.output.exists() else {}
    write_json(options.output, earlier | {options.model: found})


if __name__ == "__main__":
    main()
