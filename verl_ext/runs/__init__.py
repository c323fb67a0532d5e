"""A run's folder: its config, logs, episodes and checkpoints, and how the run resumes."""
