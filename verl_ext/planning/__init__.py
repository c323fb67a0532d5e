"""This package turns overrides into a checked plan for training, SFT or evaluation. `build.py` lists the steps."""
