# @package _global_
defaults:
  - override /env: qa

experiment: qa

data:
  max_response_length: 2048
