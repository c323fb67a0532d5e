"""Comparative classification: name the class of one image, or pick the image of one class."""
