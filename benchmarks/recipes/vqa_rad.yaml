metric: accuracy
baseline: question_only
model: HuggingFaceTB/SmolVLM-256M-Instruct
data: qa --data_path {raw}/vqa_rad --allow_overlap --prompts {recipes}/short_question
task: experiment=vqa env.prompts={recipes}/short_question roles.solver.max_tokens=24
sft: >
  data.mm_processor_kwargs={max_image_size:{longest_edge:256}} data.train_batch_size=16 optim.lr=1e-4
  optim.lr_warmup_steps=8
  trainer.total_training_steps=172
rl: >
  data.train_batch_size=16 rollout.n_agent=8 actor_rollout_ref.actor.optim={lr:5e-6,lr_warmup_steps:0}
  trainer.total_training_steps=30 trainer.test_freq=15
control: trainer={total_training_steps:243,save_freq:81}
