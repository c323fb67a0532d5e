"""Symptom checking: a doctor asks about one symptom a turn, and then names a disease from a list."""
