"""Conversion of users' files to veRL parquet. Each task has its sources, and all share one reader and one writer."""
