"""This package presents results: console output, summaries, intervals, comparisons, audits and the HTML report."""
