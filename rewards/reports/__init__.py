"""The extraction of findings from chest X-ray reports, and the scores of one report against another."""
