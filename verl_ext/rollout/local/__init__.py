"""The local engine: a veRL rollout back end on transformers."""
