# @package _global_
# One node with four or more GPUs of 80 GB. docs/clusters.md gives the reasons for its models.
defaults:
  - gpu
  - _self_

default_models:
  text: Qwen/Qwen2.5-7B-Instruct
  selfplay: Qwen/Qwen3-4B-Instruct-2507
  vision: Qwen/Qwen3-VL-8B-Instruct

served_memory_share: 0.25
small_gpu:
  enable: false

data:
  train_batch_size: 64

actor_rollout_ref:
  actor:
    fsdp_config: &offloaded  # While episodes are played, the servers need the memory.
      param_offload: true
      optimizer_offload: true

critic:
  fsdp: *offloaded

sft:
  data:
    train_batch_size: 128

trainer:
  n_gpus_per_node: 8  # The command replaces this with the number that it finds.
