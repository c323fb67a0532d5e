"""The HTML report. `build.py` writes the page from what `run.py` gathers about each run."""
