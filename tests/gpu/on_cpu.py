"""`python -m tests.gpu.on_cpu COMMAND OVERRIDES...` is `medrl COMMAND hardware=gpu` with the real vLLM, on CPUs."""

import os
import sys
from pathlib import Path

PLUGIN = Path(__file__).parent / "plugin"
_FP32 = "{use_torch_compile:false,mixed_precision:{param_dtype:fp32,reduce_dtype:fp32,buffer_dtype:fp32}}"
OVERRIDES = (
    "trainer.device=cpu",
    *(f"++actor_rollout_ref.{part}.fsdp_config={_FP32}" for part in ("actor", "ref")),
    "actor_rollout_ref.actor.use_torch_compile=false",
    "actor_rollout_ref.rollout={enforce_eager:true,dtype:float32,max_num_seqs:32,max_num_batched_tokens:2048}",
    "actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes=128",
)


def variables(gpus=1):
    """Return the environment variables that give vLLM the plug-in, and MedRL so many cards to place models on."""
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(PLUGIN), os.environ.get("PYTHONPATH")])),
        "PATH": os.pathsep.join([str(PLUGIN / "bin"), os.environ["PATH"]]),
        "CUDA_VISIBLE_DEVICES": ",".join(str(1000 + number) for number in range(gpus)),  # CUDA finds none of these.
        "TORCH_COMPILE_DISABLE": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        # What vLLM has learnt of a model's class. Finding it out again takes a process of its own.
        "VLLM_CACHE_ROOT": os.environ.get("VLLM_CACHE_ROOT", str(Path.home() / ".cache/vllm")),
    }


if __name__ == "__main__":
    command, *given = sys.argv[1:]
    arguments = [sys.executable, "-m", "verl_ext", command, "hardware=gpu", *OVERRIDES, *given]
    # Engines that sample side by side would spin away the same cores as their threads wait.
    usual = {"VLLM_ON_CPU_CACHE_MB": "1024", "OMP_WAIT_POLICY": "passive"}
    os.execve(sys.executable, arguments, usual | os.environ | variables())
