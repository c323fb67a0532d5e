# @package _global_
# One NVIDIA GPU, with models that fit it. Where the command finds more on the machine, it uses them all.
hardware: gpu
default_models:
  text: Qwen/Qwen2.5-1.5B-Instruct
  selfplay: ${.text}
  vision: Qwen/Qwen3-VL-2B-Instruct

small_gpu:
  enable: true

data:
  train_batch_size: 32
  max_prompt_length: 1024
  max_response_length: 5120

actor_rollout_ref:
  actor:
    ppo_max_token_len_per_gpu: 8192
  rollout:
    name: vllm  # Or local: MedRL's own engine, which needs no vLLM.
    gpu_memory_utilization: 0.4
    engine_kwargs:
      local:  # cpu.yaml explains these.
        cache_gb: 4.0
        draft_tokens: 4

trainer:
  device: cuda
  n_gpus_per_node: 1

sft:
  data:
    train_batch_size: 32
