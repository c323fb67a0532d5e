# @package _global_
defaults:
  - override /env: qa

experiment: qa

data:
  max_prompt_length: 4096  # A note of MedCalc-Bench can have 3,000 tokens.
  max_response_length: 2048
