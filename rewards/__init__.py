"""Scores and metrics: pure functions of text. Internal; docs/architecture.md lists what is public."""
