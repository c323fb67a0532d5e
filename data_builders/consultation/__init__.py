"""Build data sets for the consultation task."""
