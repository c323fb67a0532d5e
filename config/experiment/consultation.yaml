# @package _global_
defaults:
  - override /env: consultation

experiment: consultation
