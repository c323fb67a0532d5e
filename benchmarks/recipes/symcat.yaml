metric: accuracy
baseline: complaint_only
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: symptoms --data_path {raw}/symcat --where group_id=6 --prompts {recipes}/short_symptoms
# Every token costs time on a CPU. So the prompt lists no diseases or symptoms, which the warm start learns, the chat
# template has one marker a turn, and the model keeps its first four layers. The warm start's export carries the
# template and the depth to the other runs.
task: experiment=symptoms env.prompts={recipes}/short_symptoms roles.doctor.max_tokens=20
sft: >
  "model.custom_chat_template='{% for m in messages %}{{ m.content }}{% if m.role == \"assistant\" %}<|im_end|>{% else
  %}<|im_start|>{% endif %}{% endfor %}'"
  +model.override_config.num_hidden_layers=4
  data.train_batch_size=12 data.val_max_samples=128 optim.lr=3e-3 optim.lr_warmup_steps=8
  trainer.total_training_steps=500
rl: >
  data.train_batch_size=16 actor_rollout_ref.rollout.n=8 actor_rollout_ref.actor.optim.lr=2e-5
  trainer.total_training_steps=30 trainer.test_freq=10 best_by=accuracy
