# @package _global_
hardware: cpu
default_models:
  text: HuggingFaceTB/SmolLM2-135M-Instruct
  selfplay: ${.text}
  vision: HuggingFaceTB/SmolVLM-256M-Instruct

data:
  train_batch_size: 8  # At most; see scaling.yaml.
  max_prompt_length: 512
  max_response_length: 1536

actor_rollout_ref:
  model:
    enable_gradient_checkpointing: false
  actor:
    ppo_max_token_len_per_gpu: 2048
    use_torch_compile: false
    fsdp_config: &fp32
      use_torch_compile: false
      mixed_precision: {param_dtype: fp32, reduce_dtype: fp32, buffer_dtype: fp32}
  ref:
    fsdp_config: *fp32
  rollout:
    name: local
    dtype: float32
    max_num_seqs: 128
    max_num_batched_tokens: 2048
    engine_kwargs:
      local:
        cache_gb: 2.0  # Keys and values of each engine: running requests and the prefix cache together.
        draft_tokens: 12  # Tokens guessed ahead in a step. It changes the speed, and never the reply.

critic:
  fsdp: *fp32

trainer:
  device: cpu
  n_gpus_per_node: 1  # Ranks, which share a node's cores.

sft:
  model:
    enable_gradient_checkpointing: false
  engine: *fp32
  data:
    train_batch_size: 8
    max_length: 2048
    max_token_len_per_gpu: 2048
