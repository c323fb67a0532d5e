metric: map50
baseline: blind_guess  # The mean box of the training split.
model: HuggingFaceTB/SmolVLM-256M-Instruct
data: boxes --data_path {raw}/bccd --where label=WBC --prompts {recipes}/short_grounding
task: experiment=grounding env.prompts={recipes}/short_grounding roles.reader.max_tokens=32
sft: >
  env.sft_decimals=1 data.train_batch_size=8 optim.lr=3e-4
  optim.lr_warmup_steps=10
  trainer.total_training_steps=300
rl: >
  actor_rollout_ref.actor.optim={lr:3e-5,lr_warmup_steps:0} trainer.total_training_steps=12 trainer.test_freq=12
control: trainer={total_training_steps:354,save_freq:118}
