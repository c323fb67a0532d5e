# @package _global_
# The same settings, from the instruction-tuned model with no warm start.
defaults:
  - doctor_agent_dynamic

experiment: doctor_agent_dynamic_wo_sft
