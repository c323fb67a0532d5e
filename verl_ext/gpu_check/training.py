"""Check real RL steps of `medrl train`, with rollouts sampled by the local engine in bf16."""

import subprocess
import sys
from collections.abc import Iterator

from verl_ext.cluster import memory
from verl_ext.gpu_check import random_task
from verl_ext.gpu_check.common import Result, Setup
from verl_ext.runs.run_folder import METRICS, read_lines

_STEPS, _MAX_GAP = 2, 0.5


def train(setup: Setup) -> Iterator[Result]:
    folder = setup.folder / f"{setup.kind}-{'qlora' if setup.qlora else 'training'}"
    tokens = 8 if setup.tiny else 32
    task = [f"roles.reader.max_tokens={tokens}"]
    if setup.kind == "text":
        task = [f"env={{name:'{random_task.__file__}:Greeted',max_turns:2}}"]
        task += [f"roles={{doctor:{{max_tokens:{tokens}}},patient:{{max_tokens:8}}}}"]
    command = [
        *(sys.executable, "-m", "verl_ext", "train", *setup.overrides(), *task, f"run_dir='{folder}'"),
        f"env.custom_rewards.checksum.function={random_task.__name__}:checksum",
        f"trainer={{total_training_steps:{_STEPS},val_before_train:false,test_freq:-1,save_freq:-1}}",
    ]
    if (done := subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)).returncode:
        raise RuntimeError(done.stderr.strip().rpartition("Error: ")[2])
    steps = read_lines(folder / METRICS)
    gap = max(step["actor/log_prob_gap_max"] for step in steps)
    learned = [0 < step["actor/grad_norm"] < float("inf") and not step["train/failed"] for step in steps]
    seconds = steps[-1]["timing_s/step"]
    yield Result(
        "RL steps",
        "ok" if learned == [True] * _STEPS and gap < _MAX_GAP else "failed",
        f"{sum(learned)} sound steps, the last in {seconds:.1f} s; sampler's largest gap {gap:.2g}",
        f"{_STEPS} steps; under {_MAX_GAP}",
        {"steps": sum(learned), "seconds": seconds, "log_prob_gap_max": gap},
    )
    plan = setup.plan()
    trainer, sampler = memory.trainer_memory(plan), memory.server_load(plan, memory.servers(plan)[0], card_gb=0)
    estimate = max(trainer.resident + sampler.sampling, trainer.state + trainer.working + sampler.training)
    yield setup.memory("peak memory of the trainer", steps[-1]["actor/perf/max_memory_allocated_gb"], estimate)
