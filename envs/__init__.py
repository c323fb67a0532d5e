"""Environments define what happens in an episode. They see text, never tokens, and import no torch, Ray or veRL."""
