# @package _global_
defaults:
  - override /env: sql

experiment: sql

data:
  max_prompt_length: 2560  # The prompt shows the schema. EHRSQL's takes about 2,000 tokens.
  max_response_length: 2048
