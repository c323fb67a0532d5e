"""Composing and checking the config, without importing veRL."""
