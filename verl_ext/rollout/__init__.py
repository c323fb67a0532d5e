"""Playing episodes with models: the agent loop, token bookkeeping and the servers of roles."""
