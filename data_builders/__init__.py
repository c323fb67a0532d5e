"""From users' files to veRL parquet: one module a source, one reader, one writer."""
