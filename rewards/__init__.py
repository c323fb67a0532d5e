"""Scores and metrics as pure functions. docs/architecture.md lists what is public."""
