"""Rollouts: the episode runner, the players of roles, and the inference back ends."""
