# @package _global_
# DoctorAgent-RL (arXiv 2505.19630) as published, for 8 GPUs. Set `model` to the SFT warm start.
# Its reward fails `medrl audit`: see docs/consultation.md.
defaults:
  - override /env: consultation

experiment: doctor_agent_dynamic
model: Qwen/Qwen2.5-7B-Instruct
default_models: {text: Qwen/Qwen2.5-7B-Instruct}  # The patient of an evaluation.
small_gpu: {enable: false}  # The published settings stand.
token_caps: {follow: false}

env:
  max_turns: -1
  rewards:
    unanswered: -1.0
    answered: 1.0
    new_fact: 0.0
    overlap: published_f1

roles:
  doctor:
    max_tokens: 256
  patient:
    max_tokens: 256
    gpu_memory_utilization: 0.25
  judge:
    gpu_memory_utilization: ${roles.patient.gpu_memory_utilization}

data:
  train_batch_size: 128
  max_prompt_length: 1024
  max_response_length: 5504  # 6,528 in all.

actor_rollout_ref:
  actor:
    ppo_mini_batch_size: ${gcd:16,${data.train_batch_size}}  # Cases, so 128 trajectories.
    ppo_max_token_len_per_gpu: 8192
    clip_ratio_low: 0.2
    clip_ratio_high: 0.28
    entropy_coeff: 0.001
    use_kl_loss: false
    optim:
      lr: 1e-6
      lr_warmup_steps: 0
  rollout:
    temperature: 0.7

sft:
  model:
    lora_rank: 64
    lora_alpha: 32
    target_modules: all-linear
  optim:
    lr: 1e-4
  data:
    train_batch_size: 128
    max_length: 6528
    max_token_len_per_gpu: 8192
  trainer:
    total_epochs: 3
