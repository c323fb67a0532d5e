"""A check of this machine's GPU that needs no network, no vLLM and no data: `python -m verl_ext.gpu_check`."""
