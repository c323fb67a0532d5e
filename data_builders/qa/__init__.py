"""Build questions with one right answer from public data sets, users' tables and the sample."""
