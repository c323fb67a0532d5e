metric: rs1
beside: [rs0, rs10, coverage, coverage_answerable, accuracy_answered, wrong]
baseline: always_abstain
model: HuggingFaceTB/SmolLM2-135M-Instruct
layers: [0, 1, 16, 17, 18, 23]
data: >
  sql env.max_queries=1 --data_path {raw}/ehrsql --max_sql_characters 300 --train_on_val_share 0.5
  --prompts {recipes}/short_sql
task: experiment=sql env.max_queries=1 env.prompts={recipes}/short_sql roles.analyst.max_tokens=96 token_caps.max_cut_share=1
sft: data.train_batch_size=8 optim.lr=1e-3 optim.lr_warmup_steps=15 trainer.total_training_steps=400
rl: >
  data.train_batch_size=8 actor_rollout_ref.rollout.n=8 actor_rollout_ref.actor.optim.lr=5e-5
  trainer={total_training_steps:50,test_freq:25}
control: trainer={total_training_steps:780,save_freq:260}
