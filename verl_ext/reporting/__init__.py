"""The console and the run's folder."""
