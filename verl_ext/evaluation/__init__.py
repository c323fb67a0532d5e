"""Summaries of episodes."""
