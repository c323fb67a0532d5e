"""These builders make data for the symptoms task."""
