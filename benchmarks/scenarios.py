"""The measurements that are no training workload: a dialogue's rollout, the start, and the demo."""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.measure import peak_memory_gb
from benchmarks.trainers import MEDRL, task_overrides
from benchmarks.workloads import MODEL
from verl_ext.runs.run_folder import METRICS, read_lines

_NO_CACHE = ["actor_rollout_ref.rollout.enable_prefix_caching=false", "savings.reuse_greedy_replies=false"]


def dialogue_rollout(mtmeddialog: Path, folder: Path) -> dict[str, float]:
    data = folder / "data"
    subprocess.run(
        [*MEDRL, "data", "mtmeddialog", "--data_path", mtmeddialog, "--output_dir", data],
        check=True,
        capture_output=True,
    )
    common = [
        *(
            "experiment=consultation",
            "hardware=cpu",
            f"env.name={Path(__file__).with_name('dialogue_env.py')}:Dialogue",
        ),
        *(f"data.train_files={data / 'train.parquet'}", "data.train_batch_size=4", "actor_rollout_ref.rollout.n=4"),
        *("roles.doctor.max_tokens=24", "roles.patient.max_tokens=24", "actor_rollout_ref.rollout.temperature=1.0"),
        "trainer={total_training_steps:1,val_before_train:false,test_freq:-1,save_freq:-1}",
    ]
    result: dict[str, float] = {}
    for name, overrides in {"medrl": [], "lock_step": ["+env.lock_step=true", *_NO_CACHE]}.items():
        peak_memory_gb([*MEDRL, "train", *common, *overrides, f"run_dir={folder / name}"], folder / f"{name}.log")
        [line] = read_lines(folder / name / METRICS)
        result |= {
            name: line["timing_s/gen"],
            f"{name}_tokens": line["actor/tokens_given"],
            "turns": line["train/turns"],
        }
    return result


def start(folder: Path) -> dict[str, float]:
    """Seconds until the console shows the first step as done, and until `--help` has ended."""
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
    }
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL, num_hidden_layers=2, **sizes)).save_pretrained(
        folder / "tiny"
    )
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "tiny")
    overrides = [*task_overrides("W1", ["A cough.", "A rash."], folder), f"model={folder / 'tiny'}"]

    began = time.perf_counter()
    with subprocess.Popen([*MEDRL, "train", *overrides], stdout=subprocess.PIPE, text=True) as run:
        [first_step] = [time.perf_counter() - began for line in run.stdout or () if line.startswith("step ")]

    def help_once() -> float:
        began = time.perf_counter()
        subprocess.run([Path(sys.executable).with_name("medrl"), "--help"], check=True, capture_output=True)
        return time.perf_counter() - began

    return {"first_step": first_step, "help": statistics.median(help_once() for _ in range(5))}


def demo(folder: Path) -> dict[str, Any]:
    began = time.perf_counter()
    memory = peak_memory_gb([sys.executable, "examples/demo.py"], folder / "demo.log")
    seconds = time.perf_counter() - began
    print((folder / "demo.log").read_text())
    return {"seconds": seconds, "peak_memory_gb": memory}
