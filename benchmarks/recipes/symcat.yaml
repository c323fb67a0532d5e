metric: accuracy
baseline: complaint_only
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: symptoms --data_path {raw}/symcat --where group_id=6 --prompts {recipes}/short_symptoms
# The short prompt lists no diseases or symptoms. The warm start learns them, and every token costs time on a CPU.
task: experiment=symptoms env.prompts={recipes}/short_symptoms roles.doctor.max_tokens=20
sft: >
  data.train_batch_size=8 data.val_max_samples=64 optim.lr=3e-4 optim.lr_warmup_steps=8 optim.lr_scheduler_type=cosine
  trainer.total_training_steps=200
rl: >
  data.train_batch_size=8 actor_rollout_ref.rollout.n=8 actor_rollout_ref.actor.optim.lr=1e-5
  algorithm.filter_groups={enable:true,metric:accuracy,max_num_gen_batches:2}
  trainer.total_training_steps=24 trainer.test_freq=12 best_by=accuracy
