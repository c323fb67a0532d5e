# @package _global_
defaults:
  - override /env: rubric

experiment: rubric

data:
  max_prompt_length: 4096
  max_response_length: 2048

roles:
  responder:
    max_tokens: ${by_hardware:${hardware},256,1024}
