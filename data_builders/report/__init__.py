"""Build data sets for the report task from imaging studies and their reports."""
