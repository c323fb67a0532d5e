"""This package reads and writes a run's folder: its config, logs, episodes and checkpoints."""
