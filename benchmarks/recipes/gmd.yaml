extends: symcat
data: symptoms --data_path {raw}/gmd --prompts {recipes}/short_symptoms
