"""Sources of grounding cases."""
