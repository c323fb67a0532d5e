# @package _global_
# The verdict earns the judge's grades. The judge shares the patient's model unless roles.judge names another.
defaults:
  - doctor_agent_dynamic

experiment: doctor_agent_rm_dynamic

env:
  rewards:
    overlap: judge

roles:
  judge:
    kind: served
