# Each trainer's keys, with an example of the override that takes their place. docs/reference has them too.
DoctorAgent-RL:
  env.use_env_llm: roles.patient.kind=served
  env.env_llm.model.path: roles.patient.model=Qwen/Qwen2.5-7B-Instruct
  env.env_llm.generation.response_length: roles.patient.max_tokens=256
  env.env_llm.generation.temperature: roles.patient.temperature=0
  env.env_llm.vllm_config.tensor_parallel_size: roles.patient.tensor_parallel_size=4
  env.env_llm.vllm_config.gpu_memory_utilization: roles.patient.gpu_memory_utilization=0.25
  algorithm.reward_norm_type: algorithm.adv_estimator=brpo

MedSeRL:
  pretrain: model=Qwen/Qwen3-4B
  prompt_data: data.train_files=data/medec/train.parquet
  rollout_batch_size: data.train_batch_size=64
  actor_learning_rate: actor_rollout_ref.actor.optim.lr=5e-7
  vcf_min_jaccard: env.vcf.min_jaccard=0.85
  vcf_max_jaccard: env.vcf.max_jaccard=0.99
  vcf_max_word_edits: env.vcf.max_word_edits=6
  vcf_max_retries: env.attempts=3

RadVLM:
  custom_reward_function.path: env.custom_rewards.mine.function=mine.py:compute_score

Comparative-R1 (EasyR1):
  worker.actor.model.model_path: model=Qwen/Qwen3-VL-2B-Instruct
  worker.actor.model.freeze_vision_tower: actor_rollout_ref.actor.freeze_vision_tower=true
  worker.actor.loss_type: algo=gspo
  worker.actor.loss_avg_mode: actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-mean
  worker.actor.clip_ratio_low: actor_rollout_ref.actor.clip_ratio_low=3e-4
  worker.actor.clip_ratio_high: actor_rollout_ref.actor.clip_ratio_high=4e-4
  worker.actor.global_batch_size: actor_rollout_ref.actor.ppo_mini_batch_size=16
  worker.actor.optim.lr: actor_rollout_ref.actor.optim.lr=1e-6
  worker.rollout.n: actor_rollout_ref.rollout.n=4
  worker.rollout.temperature: actor_rollout_ref.rollout.temperature=0.7
  worker.reward.reward_function: env.custom_rewards.mine.function=mine.py:reward
  data.rollout_batch_size: data.train_batch_size=32
  data.format_prompt: env.prompts=my_prompts
  data.max_pixels: data.mm_processor_kwargs.max_pixels=602112
  algorithm.disable_kl: actor_rollout_ref.actor.use_kl_loss=false
  trainer.val_freq: trainer.test_freq=5

CURV (ms-swift):
  dataset: data.train_files=data/reports/train.parquet
  num_generations: actor_rollout_ref.rollout.n=8
  max_completion_length: data.max_response_length=1536
  temperature: actor_rollout_ref.rollout.temperature=1.0
  learning_rate: actor_rollout_ref.actor.optim.lr=1e-6
  num_train_epochs: trainer.total_epochs=1
  train_type: actor_rollout_ref.model.lora_rank=8
  lora_rank: actor_rollout_ref.model.lora_rank=8
  quant_bits: qlora=true
  quant_method: qlora=true
  freeze_vit: actor_rollout_ref.actor.freeze_vision_tower=true
  reward_funcs: env.rewards.coherence_cxr=0.34
  reward_weights: env.rewards.coherence_cxr=0.34
  external_plugins: env.custom_rewards.mine.function=mine.py:MyReward
  output_dir: run_dir=runs/mine
