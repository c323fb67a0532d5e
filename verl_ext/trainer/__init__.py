"""Subclasses of veRL's RL and SFT trainers, workers and engines."""
