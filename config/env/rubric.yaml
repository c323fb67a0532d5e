# @package _global_
env:
  name: rubric
  prompts: null  # A folder with a judge.jinja that replaces the built-in one.
  rewards:
    rubric: 1.0  # Times the score: the points met over the positive points.
    length_cost: 0.0  # For each 1,000 characters of the reply beyond free_characters. It does not change the score.
    free_characters: 1000  # Reasoning is not counted.

roles:
  responder:
    kind: policy
    max_tokens: 1024
  judge:
    kind: scripted  # It matches words, which serves the sample and the audit. Else set it to served or api, with its model.
    model: null
    max_tokens: 512
    temperature: 0.0
    concurrency: 64  # Requests to an API at once, one for each criterion. Time in the queue counts towards env.deadline.
    reuse_replies: true  # Equal replies are judged once, at any temperature, within a process's last 4,096 requests.
