# @package _global_
# One node with NVIDIA GPUs. The command sets trainer.n_gpus_per_node to the number that it finds.
hardware: gpu
model: Qwen/Qwen2.5-1.5B-Instruct

data:
  train_batch_size: 32
  max_prompt_length: 1024
  max_response_length: 5120

actor_rollout_ref:
  actor:
    ppo_max_token_len_per_gpu: 8192
  rollout:
    name: vllm
    gpu_memory_utilization: 0.4

trainer:
  device: cuda
  n_gpus_per_node: 1

sft:
  data:
    train_batch_size: 32
