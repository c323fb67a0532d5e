"""Grounding: given an image and a phrase, answer with boxes."""
