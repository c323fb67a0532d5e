# @package _global_
env:
  name: symptoms
  max_questions: 5  # After these the doctor must name a disease. It may do so sooner.
  # A folder of templates that replace those in envs/symptoms/prompts. Their variables: doctor.jinja (diseases,
  # symptoms, max_questions), complaint.jinja (present, absent), turn.jinja (heard, fault, questions_left).
  prompts: null
  rewards:
    diagnosis: 1.0  # For the right disease.
    question: 0.0  # For each reply before the diagnosis. Below 0, a weak doctor stops asking.
    found_symptom: 0.0  # For each recorded symptom that a question draws out.
    invalid: -0.1  # For a malformed reply, a repeated question, and an ending without a listed disease.

roles:
  doctor:
    kind: policy
    max_tokens: 32
