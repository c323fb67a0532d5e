"""Runs one workload in TRL's GRPOTrainer: `python -m benchmarks.trl_peer WORKLOAD PROMPTS MICRO_BATCH OUT [tuned]`."""

import json
import sys
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from PIL import Image
from transformers import AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.workloads import IMAGE_QUESTION, LEARNING_RATE, STEPS, WORKLOADS, reward
from verl_ext.cpu.arithmetic import use_fastest_kernels


class StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(time.perf_counter() - self.began)


def checksum(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [reward(completion[0]["content"]) for completion in completions]


def main(name: str, prompts_file: str, micro_batch: str, out_dir: str, tuned: str = "") -> None:
    work = WORKLOADS[name]
    prompts, processor = json.loads(Path(prompts_file).read_text()), None
    rows: list[dict[str, Any]] = [
        {"prompt": [{"role": "user", "content": IMAGE_QUESTION if work.sees else text}]} for text in prompts
    ]
    if work.sees:
        rows = [row | {"image": Image.open(path).convert("RGB")} for row, path in zip(rows, prompts, strict=True)]
        processor = AutoProcessor.from_pretrained(
            work.model, do_image_splitting=False, do_resize=False, padding_side="left"
        )
    config = GRPOConfig(
        output_dir=out_dir,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32", "attn_implementation": "sdpa"},
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=LEARNING_RATE,
        beta=0.0,
        num_generations=work.rollouts,
        # One generation batch and one update a step, so TRL too needs no pass for old log-probs.
        per_device_train_batch_size=int(micro_batch),
        gradient_accumulation_steps=work.prompts * work.rollouts // int(micro_batch),
        max_completion_length=work.reply_tokens,
        generation_kwargs={"min_new_tokens": work.reply_tokens},
        max_steps=STEPS,
        shuffle_dataset=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    clock = StepClock()
    trainer = GRPOTrainer(
        work.model,
        checksum,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=processor,
        callbacks=[clock],
    )
    if work.sees:
        trainer.model.model.vision_model.requires_grad_(False)
        trainer.model.model.connector.requires_grad_(False)
    if tuned:
        use_fastest_kernels(trainer.model)
    trainer.train()
    steps = [line for line in trainer.state.log_history if "num_tokens" in line and "reward" in line]
    result = {
        "seconds": clock.seconds,
        "tokens": steps[-1]["num_tokens"] / STEPS,
        "flat_groups": max(line["frac_reward_zero_std"] for line in steps),
    }
    (Path(out_dir) / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
