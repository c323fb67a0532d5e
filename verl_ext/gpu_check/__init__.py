"""Check this machine's GPU with no network, no vLLM and no data: `python -m verl_ext.gpu_check`."""
