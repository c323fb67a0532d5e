# @package _global_
# The judge's grades, with a budget of 10 turns for every case.
defaults:
  - doctor_agent_rm_dynamic

experiment: doctor_agent_rm

env:
  max_turns: 10
