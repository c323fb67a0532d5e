"""Text to SQL: the policy answers a question about a SQLite database with a query, or abstains."""
