"""The rollout back end `local`: an inference engine on transformers, with a prefix cache."""
