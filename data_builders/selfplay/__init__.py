"""Build data sets of clinical notes for the self-play task."""
