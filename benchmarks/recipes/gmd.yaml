metric: accuracy
baseline: complaint_only
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: symptoms --data_path {raw}/gmd --prompts {recipes}/short_symptoms
task: experiment=symptoms env.prompts={recipes}/short_symptoms roles.doctor.max_tokens=20
# One marker a turn, and the first four layers. The warm start's export carries both to RL.
sft: >
  "model.custom_chat_template='{% for m in messages %}{{ m.content }}{% if m.role == \"assistant\" %}<|im_end|>{% else
  %}<|im_start|>{% endif %}{% endfor %}'"
  +model.override_config.num_hidden_layers=4
  data.train_batch_size=24 optim.lr=3e-3 optim.lr_warmup_steps=8 trainer.total_training_steps=700
rl: >
  data.train_batch_size=16 actor_rollout_ref.rollout.n=8 actor_rollout_ref.actor.optim.lr=2e-5
  trainer.total_training_steps=20 trainer.test_freq=10
control: trainer={total_training_steps:768,save_freq:256}
