# @package _global_
env:
  name: qa
  # Or always, or never. Outside training the data set's order gives comparable scores, and `always` shows whether a
  # model has learned letters. A group shares one order, and custom rewards get the shuffled case. "None of the above" keeps
  # its place, and an option that names letters keeps all in theirs.
  shuffle_options: training
  short_answers: match  # Or judge: the judge is asked about a short answer that does not match.
  synonyms: []  # For short answers: a table with the columns name and synonym, or groups of names.
  hide_images: false  # Shows what a model scores from the question alone.
  image_sample: false  # Makes the built-in sample questions about phantoms.
  # A folder of templates that replace those in envs/qa/prompts. Their variables: question.jinja (context, question,
  # options, form). There are also abstain.jinja (wrong_cost) and judge.jinja.
  prompts: null
  abstain:  # See docs/abstaining.md.
    allowed: false  # Tells the model that it may abstain, which earns 0. A right answer earns 1, and env.rewards do not apply.
    wrong_cost: 1.0  # What a wrong or unreadable answer then costs. Answering pays above a chance of cost / (1 + cost).
    below_log_prob: null  # In eval and predict, withholds a less likely answer. A number, or the folder of this model's evaluation with split=val.
  rewards:
    right: 1.0
    wrong: 0.0
    unreadable: 0.0  # For no answer, or several. Above `wrong`, a refusal can beat a guess.

roles:
  solver:
    kind: policy
    max_tokens: 512
  judge:
    kind: null  # Nobody. With short_answers=judge, set it to served or api.
    model: null
    max_tokens: 256
    temperature: 0.0
