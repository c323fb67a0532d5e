"""Comparative classification: the policy names the class of one image, or picks the image of one class."""
