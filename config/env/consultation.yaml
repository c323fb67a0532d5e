# @package _global_
env:
  name: consultation
  max_turns: -1  # The doctor's replies; -1 draws 2 to 10 for each group, and allows 10 outside training.
  repeat_similarity: 0.8  # A question this alike an earlier one (Jaccard of content words) is a repeat.
  withhold_diagnosis: true  # A patient's reply that gives the diagnosis away becomes "I don't know.", and no result names it.
  prompts: null  # A folder of templates that replace the built-in ones.
  synonyms: []  # A table with the columns name and synonym, or groups of names such as [[CKD,chronic kidney disease]].
  tests:
    enable: false  # The doctor may order examinations and tests, whose results the patient then does not know.
    cost: 0.25  # For each one that an order names.
    missing: unavailable  # What the doctor is told of one that the record lacks; or normal, for a common test of which it has no trace.
  rewards:
    malformed: -2.0
    not_one_question: -2.0
    repeated_question: -2.0
    unanswered: 0.0  # Below 0, a weak doctor learns to stop asking before it learns what to ask.
    answered: 0.0  # For any answer. Above 0, stalling is rewarded.
    new_fact: 1.0  # For an answer that tells a fact of the case for the first time,
    max_paid_facts: 2  # up to this many, so that asking is worth less than being right.
    out_of_turns: -5.0
    diagnosis: 5.0  # Times the share of the reference that the doctor has right.
    recommendation: 5.0
    overlap: meaning  # Or judge: its grade over 5. Or by shared words: concise_f1, content_f1 or published_f1.
    relevance: 0.0  # Times the judge's grade for the questions, over 5.
  scorers:
    entailment:  # For references that are sentences, under overlap=meaning.
      enable: null  # By default, wherever the data has such references. The built-in sample does without.
      model: cross-encoder/nli-deberta-v3-xsmall  # Or its folder.
    gpu: false
    placement: shared  # With gpu=true: on a GPU of the policy's, or on its own.
    replicas: 1  # In training.
    gpu_memory_utilization: null
    batch_size: 64

roles:
  doctor:
    kind: policy
    max_tokens: 256
  patient:
    kind: served
    model: null  # In training, the policy's model as it was before MedRL trained it. Otherwise default_models.text.
    max_tokens: 48
    temperature: 0.0
  judge:
    kind: null  # Nobody. Set it to served or api for the grades.
    model: null
    max_tokens: 256
    temperature: 0.0
