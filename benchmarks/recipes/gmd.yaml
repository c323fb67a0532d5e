extends: symcat
data: symptoms --data_path {raw}/gmd --teacher best_questions --prompts {recipes}/short_symptoms
