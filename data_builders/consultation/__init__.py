"""The sources of consultation cases."""
