"""Build conversations with rubrics from HealthBench's layout, users' tables and the sample."""
