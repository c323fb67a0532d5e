"""Sources of comparative classification cases."""
