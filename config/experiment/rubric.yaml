# @package _global_
defaults:
  - override /env: rubric

experiment: rubric

data:
  max_prompt_length: 4096  # A served judge has room for twice these two, also beside a policy behind an API.
  max_response_length: 2048
