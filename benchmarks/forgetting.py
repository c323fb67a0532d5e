"""Measure what default SFT on MedMCQA does to the loss on PubMedQA's abstracts: `make forgetting`.

Further arguments are overrides for `medrl sft`. `--split val` reads other abstracts, for tuning, and records nothing.
"""

import argparse
import json
import shutil
from itertools import product
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.learning import HERE, medrl
from verl_ext.runs.run_folder import METRICS, read_config, read_lines, write_json

STEPS, ABSTRACTS, TOKENS = 50, 24, 256
METHODS = {"full": (), "lora": ("model.lora_rank=16",)}


def abstracts(raw: Path, split: str) -> list[str]:
    articles = json.loads((raw / "qa" / "ori_pqal.json").read_text())
    test = json.loads((raw / "qa" / "test_ground_truth.json").read_text())
    chosen = [article for pmid, article in articles.items() if (pmid in test) == (split == "test")]
    return [" ".join(article["CONTEXTS"]) for article in chosen[:ABSTRACTS]]


@torch.inference_mode()
def loss(model_name: str, texts: list[str]) -> float:
    """Return the mean over texts of the loss a token, by transformers' own forward pass."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    encoded = (tokenizer(text, return_tensors="pt").input_ids[:, :TOKENS] for text in texts)
    return fmean(model(ids, labels=ids).loss.item() for ids in encoded)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--data", type=Path, required=True, help="The folder of public data sets.")
    parser.add_argument("--sizes", nargs="+", default=["135M", "360M"], help="Of SmolLM2.")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--runs", type=Path, default=Path("runs/forgetting"), help="Where the runs are kept.")
    parser.add_argument("--output", type=Path, default=HERE / "results" / "forgetting.json")
    options = parser.parse_args()
    texts, data = abstracts(options.data, options.split), options.runs / "data"
    medrl("data", "qa", "--data_path", options.data / "qa" / "medmcqa_input.jsonl", "--output_dir", data)
    files = (f"data.train_files={data / 'sft_train.parquet'}", f"data.val_files={data / 'sft_val.parquet'}")
    before: dict[str, float] = {}
    for size, method in product(options.sizes, options.methods):
        model, name = f"HuggingFaceTB/SmolLM2-{size}-Instruct", f"{size}_{method}"
        run, export = options.runs / name, options.runs / "export"
        given = (f"model={model}", f"trainer.total_training_steps={STEPS}", *METHODS[method], *options.overrides)
        medrl("sft", "experiment=qa", *files, *given, f"run_dir={run}")
        shutil.rmtree(export, ignore_errors=True)
        medrl("export", run, export)
        before[size] = before.get(size) or loss(model, texts)
        after, settings = loss(str(export), texts), read_config(run)["sft"]
        lines = read_lines(run / METRICS)
        found = {"lr": settings["optim"]["lr"], "batch": settings["data"]["train_batch_size"]}
        found |= {"first_task_loss": lines[0]["train/loss"], "val_task_loss": lines[-1]["val/loss"]}
        found |= {"before": before[size], "after": after, "rise": after - before[size]}
        print(f"\n{name}: {json.dumps(found)}", flush=True)
        if options.split == "test":
            earlier = json.loads(options.output.read_text()) if options.output.exists() else {}
            write_json(options.output, earlier | {name: found})


if __name__ == "__main__":
    main()
