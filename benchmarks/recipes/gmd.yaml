extends: symcat
data: symptoms --data_path {raw}/gmd --prompts {recipes}/short_symptoms
sft+: data.train_batch_size=24 trainer.total_training_steps=700
rl+: trainer.total_training_steps=20
