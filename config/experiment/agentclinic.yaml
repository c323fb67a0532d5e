# @package _global_
# AgentClinic's protocol: 20 turns, and results from the record. Unlike there, a test that it lacks is not called normal.
defaults:
  - consultation

experiment: agentclinic

env:
  max_turns: 20
  tests:
    enable: true

data:
  max_response_length: 6144

actor_rollout_ref:
  actor:
    ppo_max_token_len_per_gpu: 8192
