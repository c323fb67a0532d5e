# MedRL's keys and defaults, on top of veRL's two config trees. Later entries of `defaults` win.
defaults:
  - ppo_trainer
  - sft_trainer_engine@sft
  - scaling
  - _self_
  - algo: grpo
  - hardware: cpu  # The command replaces this with what it detects.
  - env: null
  - experiment: null

experiment: null
model: ${default_models.text}  # A hub name or a Hugging Face folder. The hardware file has the defaults.
run_dir: null  # Defaults to a new folder under runs/.
seed: 0
split: null  # What eval, audit and play take: train, val or test. docs/evaluation.md has the defaults.
best_by: reward  # The validation metric whose highest value picks the best checkpoint.
baseline_decay: 0.95  # Of the running baseline, for a self-play chat that has no other to be compared with.
qlora: false  # Trains LoRA on a base that is frozen in 4 bits, in SFT and RL. See docs/clusters.md.
repeatable: false  # Makes a run the same each time, and slower. See docs/runs.md.
checkpoint_minutes: 15  # A step that ends this long after the last checkpoint saves one too. 0 turns that off.
resource_timeout: 300  # Seconds that a run waits for a cluster's resources.
gpu_memory_gb: null  # Of each GPU, for the estimate of memory. By default nvidia-smi is asked.
served_memory_share: 0.15  # Of a GPU that it shares, for a served model that sets no gpu_memory_utilization.

# For a run that would not fit its GPUs. docs/clusters.md gives the order in which these are tried.
small_gpu:
  enable: false  # On for hardware=gpu.
  lora_rank: 32
  roles:  # Smaller models for served roles. null keeps a role's own.
    patient: Qwen/Qwen2.5-0.5B-Instruct

# For `medrl eval` of a model behind an OpenAI-compatible API. A role of kind api takes the same keys.
policy:
  url: null
  model: null
  api_key_env: null  # The environment variable that holds the key. For OpenAI's own API, OPENAI_API_KEY by default.
  concurrency: 16  # Requests at once.
  timeout: 120  # Seconds for each try.
  retries: 5
  params: {}  # More fields for each request. One that is null is not sent.

env:
  name: null  # Built in, or FILE.py:Class.
  deadline: 1800  # Seconds from an episode's start, after which it counts as failed.
  max_failed_share: 0.25  # The run stops when more of a step's episodes fail.
  max_concurrent: 1024  # Episodes in play at once.
  custom_rewards: {}  # Your own parts, as NAME: {function, weight, role, judge, options}. See docs/configuration.md.

roles: {}

# None of these changes the result. docs/performance.md describes them.
savings:
  share_prefixes: true
  skip_old_log_probs: true
  skip_zero_advantage: true
  reuse_greedy_replies: true
  image_cache_gb: 2.0  # Of images' features, in each process that keeps them. 0 keeps none.

data:
  train_files: null  # Defaults to the task's built-in sample.
  val_files: null
  seed: ${seed}
  dataloader_num_workers: 0
  custom_cls:
    path: pkg://verl_ext.trainer.dataset
    name: CaseRows

actor_rollout_ref:
  model:
    path: ${model}
    use_remove_padding: false  # On GPUs, this and flash attention are turned on where flash-attn is installed.
    override_config:
      attn_implementation: sdpa
    lora:
      qlora: ${qlora}
  actor:
    strategy: fsdp2
    ppo_mini_batch_size: ${data.train_batch_size}
    use_dynamic_bsz: true
    optim:
      lr: ${scaling.train.lr}  # The command scales this to the model.
    fsdp_config:
      seed: ${seed}
  rollout:
    load_format: auto
    tensor_model_parallel_size: 1
    multi_turn:
      max_tool_response_length: 4096  # Characters of a tool's result.
    agent:
      num_workers: 1  # Processes that play episodes. With 1 it is the driver.

critic:
  strategy: fsdp2
  ppo_max_token_len_per_gpu: ${actor_rollout_ref.actor.ppo_max_token_len_per_gpu}
  fsdp:
    seed: ${seed}
  model:
    path: ${actor_rollout_ref.model.path}
    use_remove_padding: ${actor_rollout_ref.model.use_remove_padding}
    enable_gradient_checkpointing: ${actor_rollout_ref.model.enable_gradient_checkpointing}
    override_config:
      attn_implementation: ${actor_rollout_ref.model.override_config.attn_implementation}

reward:
  num_workers: 0  # Environments give their own rewards.

transfer_queue:
  enable: true
  backend:
    SimpleStorage:
      num_data_storage_units: 1

trainer:
  project_name: medrl
  experiment_name: ${experiment}
  logger: [console]
  total_epochs: 1
  test_freq: 10
  save_freq: null  # At every validation, and after the last step. -1 saves nothing.
  max_actor_ckpt_to_keep: 1  # The best is kept as well.
  default_local_dir: ${run_dir}/checkpoints

# veRL's SFT config. `medrl sft` takes its keys without this prefix.
sft:
  freeze_vision_tower: ${actor_rollout_ref.actor.freeze_vision_tower}
  model:
    path: ${model}
    use_remove_padding: false
    override_config:
      attn_implementation: sdpa
    lora:
      qlora: ${qlora}
  engine:
    strategy: fsdp2
    seed: ${seed}
  optim:
    lr: ${scaling.sft.lr}
    lr_scheduler_type: cosine
  data:
    train_files: null
    seed: 0  # Of the order of the dialogues. In a new run the command sets it to `seed`.
    max_length: 4096
    mm_processor_kwargs: {}
    num_workers: 0
    custom_cls:
      path: pkg://verl_ext.trainer.dataset
      name: Dialogues
  checkpoint:
    load_contents: ${.save_contents}
  trainer:
    project_name: medrl
    experiment_name: ${experiment}-sft
    logger: [console]
    total_epochs: 1
    seed: ${seed}
    device: ${trainer.device}
    n_gpus_per_node: ${trainer.n_gpus_per_node}
    max_ckpt_to_keep: 1
    default_local_dir: ${run_dir}/checkpoints
