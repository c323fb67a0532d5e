"""The CPU platform for veRL."""
