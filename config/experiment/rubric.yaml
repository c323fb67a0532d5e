# @package _global_
defaults:
  - override /env: rubric

experiment: rubric

data:
  max_response_length: 2048
