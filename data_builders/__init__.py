"""Convert users' files to veRL parquet. Each source has its own module, and all share one reader and one writer."""
