"""Build data sets for the grounding task."""
