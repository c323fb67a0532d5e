"""Build data sets for comparative classification."""
