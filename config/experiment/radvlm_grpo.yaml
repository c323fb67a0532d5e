# @package _global_
# RadVLM-GRPO's published settings, for GPUs. They are those of its report jobs: no grounding job is published.
defaults:
  - grounding
  - _self_

experiment: radvlm_grpo
model: Qwen/Qwen3-VL-8B-Instruct
small_gpu: {enable: false}  # The published settings stand.
token_caps: {follow: false}

data:
  train_batch_size: 512

actor_rollout_ref:
  actor:
    freeze_vision_tower: false
    ppo_mini_batch_size: ${gcd:128,${data.train_batch_size}}
    use_kl_loss: true
    kl_loss_coef: 0.01
    clip_ratio_low: 0.2
    clip_ratio_high: 0.28
    optim:
      lr: 1e-6
      lr_warmup_steps: 0
  rollout:
    n: 8
