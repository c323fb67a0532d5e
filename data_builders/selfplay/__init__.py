"""Sources of clinical notes."""
