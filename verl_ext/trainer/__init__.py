"""This package extends veRL's RL and SFT trainers."""
