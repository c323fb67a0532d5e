"""Decode images, store them during a build, and read them back from a built file."""
