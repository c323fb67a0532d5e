"""The rollout back end `vllm`."""
