"""This package extracts findings from chest X-ray reports, and scores one report against another."""
