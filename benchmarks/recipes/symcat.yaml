metric: accuracy
baseline: complaint_only
model: HuggingFaceTB/SmolLM2-135M-Instruct
# Every token costs time on a CPU. So the prompt lists no diseases or symptoms, which the warm start learns.
layers: [0, 1, 2, 3]
data: symptoms --data_path {raw}/symcat --where group_id=6 --rl_share 0.2 --prompts {recipes}/short_symptoms
task: experiment=symptoms env.prompts={recipes}/short_symptoms roles.doctor.max_tokens=20
sft: data.train_batch_size=12 optim.lr=3e-3 optim.lr_warmup_steps=8 trainer.total_training_steps=500
rl: >
  data.train_batch_size=16 actor_rollout_ref.rollout.n=8 actor_rollout_ref.actor.optim.lr=2e-5
  trainer.total_training_steps=30 trainer.test_freq=10
control: trainer={total_training_steps:630,save_freq:210}
