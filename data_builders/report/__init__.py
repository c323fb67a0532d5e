"""Studies with their reports."""
