# @package _global_
env:
  name: consultation
  max_turns: -1  # The doctor's replies. -1 draws 2 to 10, once a group so as not to affect advantages; outside training, 10.
  repeat_similarity: 0.8  # A question this alike an earlier one (Jaccard of content words) is a repeat.
  withhold_diagnosis: true  # A patient's reply that gives the diagnosis away becomes "I don't know.", and no result names it.
  # A folder of templates that replace those in envs/consultation/prompts. Their variables: doctor.jinja (budget,
  # wants_recommendation, tests), patient.jinja (complaint, facts, does_not_know), judge.jinja (subject), turn.jinja
  # (heard, fault, turns_left), results.jinja (missing, and tests, each with name, findings, specific and absent). SFT
  # files hold rendered prompts, so give `medrl data` the folder too, as --prompts.
  prompts: null
  synonyms: []  # A table with the columns name and synonym, or groups of names such as [[CKD,chronic kidney disease]].
  tests:
    enable: false  # The doctor may order examinations and tests, whose results the patient then does not know.
    cost: 0.25  # For each one that an order names, found or not. Orders are split at commas and "and".
    missing: unavailable  # What the doctor is told of one that the record lacks; or normal, for a common test of which it has no trace.
  rewards:
    malformed: -2.0  # For a reply in another form, or without a recommendation that the case asks for.
    not_one_question: -2.0  # For a question without exactly one question mark.
    repeated_question: -2.0
    unanswered: 0.0  # For "I don't know." Below 0, a weak doctor learns to stop asking before it learns what to ask.
    answered: 0.0  # For any answer. Above 0, stalling is rewarded.
    new_fact: 1.0  # For an answer that tells a fact of the case for the first time.
    max_paid_facts: 2  # Only so many are paid, so that asking is worth less than being right.
    out_of_turns: -5.0  # For no diagnosis within max_turns or data.max_response_length.
    diagnosis: 5.0  # Times the share of the reference that the doctor has right.
    recommendation: 5.0
    # How that share is measured. meaning: by the graders of docs/graders.md. judge: its grade over 5. content_f1: F1 of
    # content words. concise_f1: the same, cut where the answer is longer than the reference. published_f1: as in
    # DoctorAgent-RL, where a wrong disease in the right phrasing scores nearly 1. The F1s work in any script, but pay a
    # denial and no synonym, and so fail the audit.
    overlap: meaning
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
    kind: served  # Or api. Or scripted: the fact that shares most words with the question, or "I don't know."
    model: null  # In training, the policy's model as it was before MedRL trained it. Otherwise default_models.text.
    max_tokens: 48  # A longer answer is marked "[cut off]". If it had not begun, the episode fails.
    temperature: 0.0
  judge:
    kind: null  # Nobody. Set it to served or api for the grades. scripted grades by shared words, for trying things out.
    model: null  # If served, the patient's. The small default models are too weak to judge.
    max_tokens: 256
    temperature: 0.0
