"""`hardware=gpu` through veRL's vLLM replicas on real Ray. The GPUs are CPUs, and the engines hollow."""

import os
import shutil
import signal
from itertools import groupby
from pathlib import Path

import pytest

from tests.verl_ext.stack.runs import toy_run
from verl_ext.reporting.run_folder import read_lines

FP32 = "{use_torch_compile:false,mixed_precision:{param_dtype:fp32,reduce_dtype:fp32,buffer_dtype:fp32}}"


@pytest.mark.stack
def test_served_models_are_placed_put_to_sleep_and_restarted(tmp_path, tiny_model, gpus):
    gpus(2)
    partner, rival = (shutil.copytree(tiny_model, tmp_path / name) for name in ("partner", "rival"))
    diary = tmp_path / "diary.jsonl"
    run = toy_run(
        tmp_path,
        tiny_model,
        *(f"roles.partner={{kind:served,model:{partner},temperature:1.0}}", "+env.rival=true", "rollout.n_agent=2"),
        f"roles.rival={{kind:served,model:{rival},placement:own,temperature:1.0}}",
        "trainer={device:cpu,total_training_steps:4,test_freq:-1,val_before_train:false}",
        *(f"++actor_rollout_ref.actor.fsdp_config={FP32}", "actor_rollout_ref.actor.use_torch_compile=false"),
        "+ray_kwargs.ray_init.runtime_env.worker_process_setup_hook=tests.gpu.worker_setup.set_up",
        hardware="gpu",
        variables={
            "VERL_PLATFORM": "cpu",
            "VERL_USE_EXTERNAL_MODULES": "tests.gpu.marked_platform",
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "HOLLOW_DIARY": str(diary),
            "VLLM_CACHE_ROOT": os.environ.get("VLLM_CACHE_ROOT", str(Path.home() / ".cache/vllm")),
        },
    ).past_step(1)
    os.kill(next(line["pid"] for line in read_lines(diary) if line["model"] == str(partner)), signal.SIGKILL)
    run.succeeded()

    def of(model, field):
        return [value for value, _ in groupby(line[field] for line in read_lines(diary) if line["model"] == str(model))]

    assert of(tiny_model, "gpus") == of(partner, "gpus") != of(rival, "gpus")
    assert of(rival, "event") == ["start", "generate"]
    assert of(partner, "event")[:6] == ["start", "sleep", "wake", "generate", "sleep", "wake"]
    assert (len(of(partner, "pid")), "is being restarted" in run.console) == (2, True)
    assert {episode["status"] for episode in run.episodes} == {"scored"}
    assert min(run.series("actor/grad_norm")) > 0
    # The partner starts while the policy sleeps. The rival has a GPU of its own, and may start at any time.
    events = [(Path(line["model"]).name, line["event"]) for line in read_lines(diary) if line["model"] != str(rival)]
    assert events[:3] == [(tiny_model.name, "start"), (tiny_model.name, "sleep"), ("partner", "start")]
