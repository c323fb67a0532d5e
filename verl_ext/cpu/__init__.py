"""This package lets veRL train on a CPU."""
