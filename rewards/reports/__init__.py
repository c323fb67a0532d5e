"""Reading chest X-ray reports, and scoring one against another."""
