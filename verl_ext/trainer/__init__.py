"""veRL's RL and SFT trainers, extended."""
