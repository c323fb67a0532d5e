"""The rollout back end `vllm`: veRL's vLLM servers in training, and an engine without Ray otherwise."""
