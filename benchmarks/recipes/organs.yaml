metric: balanced_accuracy
baseline: majority_class
model: HuggingFaceTB/SmolVLM-256M-Instruct
data: comparative --data_path {raw}/vqa_rad/organs.csv --val_splits 3 --test_splits 4 --num_comparative_samples 60
task: experiment=comparative roles.reader.max_tokens=24
sft: >
  data.mm_processor_kwargs={max_image_size:{longest_edge:256}} data.train_batch_size=8 optim.lr=1e-4
  optim.lr_warmup_steps=4 optim.lr_scheduler_type=cosine
  trainer.total_training_steps=48
rl: >
  data.train_batch_size=8 actor_rollout_ref.model={lora_rank:16,lora_alpha:32} actor_rollout_ref.actor.optim.lr=1e-4
  trainer.total_training_steps=16 trainer.test_freq=8
