"""Results for people: summaries, comparisons, audits, console output and the HTML report."""
